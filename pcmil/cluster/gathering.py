"""The features that a model needs of some slides: lent by a store, or else embedded."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pcmil.cluster.extract_job import update_store
from pcmil.cluster.session import local_device
from pcmil.cohort.entry import Slide
from pcmil.distillation.alignment import GRID, NATIVE
from pcmil.errors import IncompleteError, SettingsError, StoreError, listing, reason_for
from pcmil.features.freshness import fresh_shards
from pcmil.features.recipe import Recipe
from pcmil.features.store import Store
from pcmil.grid import as_runs
from pcmil.mil.model_files import predictors_of_model
from pcmil.reports.console import complain, say
from pcmil.workflows.deriving import Derived, Source, fill
from pcmil.workflows.model_choice import Chosen
from pcmil.workflows.prediction import Request
from pcmil.workflows.prediction_inputs import Inputs
from pcmil.workflows.scouting import Scout

Failures = dict[str, str]  # the reason, by slide


@dataclass(frozen=True)
class Embedding:
    """How to embed the slides that no given store holds."""

    store: Store
    weights: Path | None
    trust_remote_code: bool

    def beside(self, name: str) -> "Embedding":
        return replace(self, store=Store(self.store.path.parent / name))


def gather_features(
    chosen: Chosen, inputs: Inputs, embedding: Embedding, session: ExitStack
) -> tuple[list[Request], Failures]:
    """The slides that have features, and why each of the others has none."""
    for store in inputs.all_stores:
        chosen.require_recipe(store.recipe, store.path)
    found, own = inputs.stored(), embedding.store
    lacking = [slide for slide in inputs.slides if slide.slide_id not in found]
    if lacking:
        _require_embeddable(chosen.recipe, lacking)
    # An earlier slide's features may be there under this id, so the file has to be too.
    failures = {s.slide_id: reason for s in lacking if (reason := _why_not_embedded(s))}
    for slide_id, reason in failures.items():
        complain(f"{slide_id} failed: {reason}")
    if lacking := [slide for slide in lacking if slide.slide_id not in failures]:
        failures |= _embed(chosen, lacking, embedding, session)
        found |= {name: (own, info) for name, info in fresh_shards(lacking, own).items()}
    requests = [
        Request(slide, store, info, chosen.seen(slide, info.identity))
        for slide in inputs.slides
        if slide.slide_id in found
        for store, info in [found[slide.slide_id]]
    ]
    return requests, failures


def gather_for_zooming(
    chosen: Chosen, scout: Scout, inputs: Inputs, embedding: Embedding, session: ExitStack
) -> tuple[list[Request], Failures]:
    """Every slide at 5x, and then at 20x the regions that the scout doubts."""
    if inputs.homes:
        raise SettingsError("--fast saves embedding, and these are features already. Leave it out.")
    lenders = [store for store in inputs.stores if store.recipe == scout.chosen.recipe]
    requests, failures = gather_features(
        scout.chosen, replace(inputs, stores=lenders), embedding.beside("predicted-5x"), session
    )
    cascade = scout.cascade(chosen.folders, local_device())
    others = [store for store in inputs.stores if store not in lenders]
    found = {
        each.slide.slide_id: replace(
            each, seen=chosen.seen(each.slide, each.info.identity) or each.seen
        )
        for each in requests
    }
    names = list(found)
    for folder, what in ((".zoomed", "regions"), (".zoomed-again", "more")):
        wanted = []
        for name in names:
            try:
                shards = [each.read() for each in (found[name], *found[name].zoomed)]
                if len(regions := cascade.to_zoom(*shards)):
                    wanted.append(replace(found[name].slide, zoomed=as_runs(regions)))
            except Exception as error:  # whatever it was, the other slides are still wanted
                failures[name] = reason_for(error)
                complain(f"{name} failed: {failures[name]}")
        say(f"{len(wanted):,} of {len(found):,} slides have {what} to see at 20x.")
        zoomed, failed = gather_features(
            chosen, Inputs(wanted, others, {}), embedding.beside(folder), session
        )
        names, failures = [each.slide.slide_id for each in zoomed], failures | failed
        for name, each in zip(names, zoomed, strict=True):
            found[name] = replace(found[name], zoomed=(*found[name].zoomed, each))
    return [each for name, each in found.items() if name not in failures], failures


def _embed(
    chosen: Chosen, slides: Sequence[Slide], embedding: Embedding, session: ExitStack
) -> Failures:
    recipe, own = chosen.recipe, embedding.store
    failures: Failures = {}
    weights = embedding.weights or chosen.encoder_weights
    sources = {NATIVE: Source(own, recipe, weights)}
    if recipe.derived:
        sources = {
            role: Source(
                Store(own.path / "sources" / role),
                each,
                weights if role in (NATIVE, GRID) else None,
            )
            for role, each in recipe.derived.sources.items()
        }
    for each in sources.values():
        try:
            update_store(
                *(slides, each.store, each.recipe, each.weights),
                *(session, lambda _: None, embedding.trust_remote_code),
                one_slide_here=True,
            )
        except IncompleteError as error:
            failures |= error.reasons
            slides = [slide for slide in slides if slide.slide_id not in failures]
    if recipe.derived:
        seen = chosen.records[0]["seen"]["distillation"]
        predictors = partial(predictors_of_model, chosen.folders[0])
        fill([Derived(own, recipe, sources, predictors, seen)], slides, local_device)
    return failures


def _require_embeddable(recipe: Recipe, slides: Sequence[Slide]) -> None:
    if recipe.imported_from:
        raise StoreError(
            f"This model learnt from features of {recipe.imported_from}, so pcmil cannot embed "
            f"{listing(s.slide_id for s in slides)}. Run `pcmil import`, and give its store."
        )
    if recipe.derived and recipe.derived.tissue != "all":
        raise StoreError(
            "This model sees only complete 5x tiles, which suits a comparison, and would overlook "
            "the rest of a new slide. Train one with tissue=all."
        )


def _why_not_embedded(slide: Slide) -> str:
    if slide.path is None:
        return "No given store has its features whole, and it has no `path`."
    return "" if slide.path.exists() else f"{slide.path} does not exist. Correct its `path`."
