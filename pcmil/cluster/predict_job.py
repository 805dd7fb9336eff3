"""Predict slides: embed those that have no features, then score and draw those that are stale."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from pcmil.cluster.extract_job import update_store
from pcmil.cluster.session import local_device, ray_session
from pcmil.cluster.visibility import files_of, require_shared
from pcmil.cohort.entry import Slide
from pcmil.errors import IncompleteError, StoreError, listing, reason_for
from pcmil.features.freshness import fresh_shards
from pcmil.features.store import Store
from pcmil.mil.model_files import RECORD_FILE
from pcmil.reports.console import complain, progress, say, warn
from pcmil.reports.maps.slide_map import MapSettings
from pcmil.storage import exclusive
from pcmil.workflows.model_choice import Chosen
from pcmil.workflows.prediction import Predictor, Request
from pcmil.workflows.prediction_folder import PredictionFolder, Row, as_table, failed_row
from pcmil.workflows.prediction_inputs import Inputs

# Slides that have their features. Up to this many take less time than starting Ray does.
SLIDES_WITHOUT_RAY = 24


@dataclass(frozen=True)
class Embedding:
    """How to embed the slides that no given store holds."""

    store: Store
    weights: Path | None
    trust_remote_code: bool


def gather_features(
    chosen: Chosen, inputs: Inputs, embedding: Embedding, session: ExitStack
) -> tuple[list[Request], dict[str, str]]:
    """The slides that have features, and why each of the others has none."""
    for store in inputs.all_stores:
        chosen.require_recipe(store.recipe, store.path)
    found, own = inputs.stored(), embedding.store
    lacking = [slide for slide in inputs.slides if slide.slide_id not in found]
    if lacking and chosen.recipe.imported_from:
        raise StoreError(
            f"This model learnt from features of {chosen.recipe.imported_from}, so pcmil cannot "
            f"embed {listing(s.slide_id for s in lacking)}. Run `pcmil import`, and give its store."
        )
    # An earlier slide's features may be there under this id, so the file has to be too.
    failures = {s.slide_id: reason for s in lacking if (reason := _why_not_embedded(s))}
    for slide_id, reason in failures.items():
        complain(f"{slide_id} failed: {reason}")
    if lacking := [slide for slide in lacking if slide.slide_id not in failures]:
        try:
            update_store(
                *(lacking, own, chosen.recipe, embedding.weights or chosen.encoder_weights),
                *(session, lambda _: None, embedding.trust_remote_code),
                one_slide_here=True,
            )
        except IncompleteError as error:
            failures |= error.reasons
        found |= {name: (own, info) for name, info in fresh_shards(lacking, own).items()}
    requests = [
        Request(slide, store, info, chosen.seen(slide, info.identity))
        for slide in inputs.slides
        if slide.slide_id in found
        for store, info in [found[slide.slide_id]]
    ]
    return requests, failures


def predict_slides(
    chosen: Chosen,
    inputs: Inputs,
    folder: PredictionFolder,
    embedding: Embedding,
    maps: MapSettings | None,
) -> pd.DataFrame:
    predictor = Predictor(folder, chosen.fingerprint, chosen.caption, maps)
    with exclusive(folder.path), ExitStack() as session:
        folder.require_ours(inputs.slides, bool(maps))
        requests, failures = gather_features(chosen, inputs, embedding, session)
        if contexts := chosen.uncalibrated:
            warn(
                f"Validation lacked a class at {listing(contexts)}, so there nothing is calibrated."
            )
        rows = {r.slide.slide_id: row for r in requests if (row := predictor.finished(r))}
        todo = [request for request in requests if request.slide.slide_id not in rows]
        say(f"{len(todo):,} slides to predict with {chosen.caption}; {len(rows):,} are up to date.")
        with progress("Predicting", len(todo), "slides") as advance:
            for slide_id, row, failure in _predict(predictor, chosen, todo, session):
                if failure:
                    failures[slide_id] = failure
                    complain(f"{slide_id} failed: {failure}")
                rows[slide_id] = row
                advance(1)
        for slide in (slide for slide in inputs.slides if slide.slide_id in failures):
            folder.fail(slide, predictor.model, failures[slide.slide_id])
            rows[slide.slide_id] = failed_row(slide.slide_id, failures[slide.slide_id])
        if others := folder.summarise(predictor.model, chosen.caption, bool(maps)):
            warn(f"{folder.path} keeps {others:,} slides of other models, which are not listed.")
    table = as_table(rows[slide.slide_id] for slide in inputs.slides)
    if failures:
        error = IncompleteError.of_slides(failures, len(inputs.slides))
        error.table = table
        raise error
    return table


def _predict(
    predictor: Predictor, chosen: Chosen, requests: Sequence[Request], session: ExitStack
) -> Iterator[tuple[str, Row, str]]:
    if len(requests) > SLIDES_WITHOUT_RAY:
        shards = [each.store.shard_path(each.slide.slide_id) for each in requests]
        drawn = files_of([each.slide for each in requests]) if predictor.maps else []
        models = [folder / RECORD_FILE for folder in chosen.folders]
        for files in (models, shards, drawn):
            require_shared(session, [predictor.folder.path], files, for_gpus=False)
        session.enter_context(ray_session())
        from pcmil.cluster.prediction import predict_on_ray

        yield from predict_on_ray(predictor, chosen.folders, requests)
    elif requests:
        from pcmil.mil.ensemble import Ensemble

        ensemble = Ensemble(chosen.folders, local_device())
        for request in requests:
            try:
                yield request.slide.slide_id, predictor.run(request, ensemble), ""
            except Exception as error:  # whatever it was, the other slides are still wanted
                yield request.slide.slide_id, {}, reason_for(error)


def _why_not_embedded(slide: Slide) -> str:
    if slide.path is None:
        return "No given store has its features whole, and it has no `path`."
    return "" if slide.path.exists() else f"{slide.path} does not exist. Correct its `path`."
