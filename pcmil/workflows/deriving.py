"""Find the stores that some `inputs` come from, and compute theirs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import safetensors.numpy

from pcmil.cohort.entry import Slide
from pcmil.distillation.alignment import GRID, NATIVE, SECOND, TEACHER, Aligned
from pcmil.distillation.derived import Predict, derive, derived_recipe, is_predicted, roles_of
from pcmil.errors import StoreError
from pcmil.features import encoder
from pcmil.features.adapted import ADAPTED, ADAPTED_HEAD, WEIGHTS_FILE
from pcmil.features.freshness import fresh_shards, share_hashes
from pcmil.features.inputs import CONTROLS, terms_of
from pcmil.features.recipe import Derivation, Recipe, Tissue
from pcmil.features.shard import Shard, ShardInfo
from pcmil.features.store import Store
from pcmil.features.weights import encoder_of, weights_of
from pcmil.grid import COARSE_MPP, TILE_MPP, TILE_PX
from pcmil.mil.model_files import PREDICTORS
from pcmil.reports.console import progress
from pcmil.storage import exclusive, fingerprint, write_bytes
from pcmil.workflows.distillation_folder import DistillationFolder, DistillationRecord
from pcmil.workflows.recipes import ExtractOptions, resolve_recipe


@dataclass(frozen=True)
class Source:
    """A store that an encoder fills."""

    store: Store
    recipe: Recipe
    weights: Path | None


@dataclass(frozen=True)
class Derived:
    store: Store
    recipe: Recipe
    sources: Mapping[str, Source]  # by role
    predictors: Callable[[], bytes]  # what `Store.predictors_path` is to hold
    seen: Sequence[str]

    @property
    def derivation(self) -> Derivation:
        assert self.recipe.derived
        return self.recipe.derived


def coarse_source(fine: Recipe, weights: Path | None, store: Store) -> Source:
    """The same encoder, at 5x."""
    if fine.imported_from or fine.derived or fine.mpp != TILE_MPP:
        raise StoreError(
            "5x features need 20x ones that `pcmil extract` made at its default of 0.5 µm/px, and "
            "these were imported, derived or made at another. Extract a new store."
        )
    recipe = fine.model_copy(update={"mpp": COARSE_MPP})
    if store.slide_ids and store.recipe != recipe:
        raise StoreError(
            f"{store.path} was not made as the 20x features were "
            f"({store.recipe.differences(recipe)}). Name another folder."
        )
    return Source(store, recipe, weights)


class Catalogue:
    """The stores of a distillation folder, whether or not they have been filled."""

    def __init__(
        self, folder: DistillationFolder, record: DistillationRecord, trust_remote_code: bool
    ) -> None:
        self._folder, self._record, self._trust = folder, record, trust_remote_code
        self.source = cache(self._source)

    def derived(self, inputs: str, tissue: Tissue, seed: int) -> Derived:
        record, terms = self._record, terms_of(inputs)
        students = {t.name: record.student(t.name, seed) for t in terms if t.is_student}
        records = {name: self._folder.finished(each) for name, each in students.items()}
        finished = {name: each for name, each in records.items() if each}
        for name in records.keys() - finished.keys():
            raise StoreError(f"{students[name].label} has not finished. Run `pcmil distill` again.")
        sources = {
            role: self.source(role, seed if role.partition(".")[0] in students else 0)
            for role in roles_of(terms, tissue, bool(record.setup.second_encoder))
        }
        predicted = {term.name for term in terms if is_predicted(term)}
        guesses = [finished[t.name] for t in terms if t.part == "head" or t.stem in predicted]
        derivation = Derivation(
            inputs=inputs,
            tissue=tissue,
            cap=record.setup.cap if tissue == "complete" else None,
            seed=seed if any(term.name in CONTROLS for term in terms) else None,
            sources={role: source.recipe for role, source in sources.items()},
            predictors={name: finished[name].weights_sha256 for name in sorted(predicted)},
            mse=guesses[0].mean("mse", guesses[0].judged_on) if len(guesses) == 1 else None,
        )
        recipe = derived_recipe(derivation)
        homes = {name: self._folder.home(students[name]) for name in predicted}
        seen = sorted({mark for each in finished.values() for mark in each.seen})
        store = Store(self._folder.derived(inputs, recipe.fingerprint))
        return Derived(store, recipe, sources, partial(_joined, homes), seen)

    def _source(self, role: str, seed: int = 0) -> Source:
        folder, record = self._folder, self._record
        if role == TEACHER:
            store = Store(record.teacher)
            if not store.exists or store.recipe != record.recipe:
                raise StoreError(
                    f"{folder.path} was distilled from {store.path}, which has gone or changed. "
                    "Run `pcmil distill` again, with the store as it is now."
                )
            return Source(store, store.recipe, store.weights_path)
        if role == NATIVE:
            store = Store(record.coarse or folder.embedded("5x"))
            return coarse_source(record.recipe, store.weights_path, store)
        native = self.source(NATIVE, 0)
        if role == GRID:
            return self._grid(native)
        name, _, head = role.partition(".")
        if role == SECOND:
            named = record.setup.second_encoder
            store = Store(folder.embedded(f"second-{fingerprint(named)}"))
        else:
            student = record.student(name, seed)
            named = f"{ADAPTED_HEAD if head else ADAPTED}{folder.home(student)}"
            store = Store(folder.embedded(student.id + "_head" * bool(head)))
        options = ExtractOptions(encoder=named, mpp=COARSE_MPP, min_tissue=native.recipe.min_tissue)
        return Source(store, *resolve_recipe(options, store, self._trust))

    def _grid(self, native: Source) -> Source:
        store = Store(self._folder.embedded(f"grid-{native.recipe.fingerprint}"))
        if store.exists:
            return Source(store, store.recipe, native.weights)
        import numpy as np

        from pcmil.features.checkpoints import load_network
        from pcmil.features.embedding import Embedder

        own = encoder_of(native.recipe)
        network = load_network(own, weights_of(native.recipe, native.weights), self._trust)
        update = {"pooling": encoder.GRID, "input_px": native.recipe.input_px}
        embed = Embedder(own.model_copy(update=update), network, native.recipe.input_px or 0, "cpu")
        width = embed(np.zeros((1, TILE_PX, TILE_PX, 3), np.uint8)).shape[1]
        recipe = native.recipe.model_copy(update=update | {"width": width})
        return Source(store, recipe, native.weights)


def fill(wanted: Sequence[Derived], slides: Sequence[Slide], device: Callable[[], str]) -> None:
    """Compute the shards that are missing or stale. The sources must hold these slides."""
    wanted = list({each.store.path: each for each in wanted}.values())
    infos = cache(lambda path: fresh_shards(slides, Store(path)))
    todo = [(each, stale) for each in wanted if (stale := _stale(each, slides, infos))]
    with ExitStack() as locks:
        for each, _ in todo:
            locks.enter_context(exclusive(each.store.path))
            if each.derivation.predictors:
                write_bytes(each.store.predictors_path, each.predictors())
            seen = {*each.seen, *(mark for s in each.sources.values() for mark in s.store.seen)}
            each.store.adopt(each.recipe, each.sources[NATIVE].weights, sorted(seen))
        loaded: dict[str, Predict] = {}
        predictors = [_predictors(each, loaded, device) for each, _ in todo]
        with progress("Deriving", sum(len(stale) for _, stale in todo), "shards") as advance:
            for slide in slides:
                name = slide.slide_id
                read = cache(lambda path, name=name: Store(path).read(name))
                aligned: dict[str, Aligned] = {}
                for (each, stale), own in zip(todo, predictors, strict=True):
                    if name in stale:
                        shard = derive(each.recipe, _aligned(each, read, aligned), own)
                        info = shard.info.model_copy(update={"made_from": stale[name]})
                        share_hashes(slide, each.sources[NATIVE].store, each.store)
                        each.store.write(replace(shard, info=info))
                        advance(1)


def _stale(
    derived: Derived, slides: Sequence[Slide], infos: Callable[[Path], Mapping[str, ShardInfo]]
) -> dict[str, str]:
    """By slide, what each shard that has to be computed is to be made from."""
    store, sources = derived.store, [infos(each.store.path) for each in derived.sources.values()]
    is_same = store.exists and store.recipe == derived.recipe
    fresh, stale = fresh_shards(slides, store) if is_same else {}, {}
    for name in (slide.slide_id for slide in slides):
        own = [(each[name].content_sha256, each[name].slide.model_dump()) for each in sources]
        made_from = fingerprint(own)
        if name not in fresh or fresh[name].made_from != made_from:
            stale[name] = made_from
    return stale


def _aligned(derived: Derived, read: Callable[[Path], Shard], made: dict[str, Aligned]) -> Aligned:
    """Stores of the same sources and tissue share one."""
    derivation = derived.derivation
    paths = {role: source.store.path for role, source in derived.sources.items()}
    key = fingerprint(str(paths), derivation.tissue, derivation.cap)
    if key not in made:
        made[key] = Aligned(lambda role: read(paths[role]), derivation.tissue, derivation.cap)
    return made[key]


def _joined(homes: Mapping[str, Path]) -> bytes:
    return safetensors.numpy.save(
        {
            f"{PREDICTORS}{name}/{key}": values
            for name, home in homes.items()
            for key, values in safetensors.numpy.load((home / WEIGHTS_FILE).read_bytes()).items()
        }
    )


def _predictors(
    derived: Derived, loaded: dict[str, Predict], device: Callable[[], str]
) -> dict[str, Predict]:
    """By name. `loaded` shares them among stores, by their hash."""
    derivation = derived.derivation
    for name, sha256 in derivation.predictors.items():
        if sha256 not in loaded:
            from safetensors.torch import load

            from pcmil.distillation.predictor import Predictor

            every, prefix = load(derived.store.predictors_path.read_bytes()), f"{PREDICTORS}{name}/"
            own = {k.removeprefix(prefix): v for k, v in every.items() if k.startswith(prefix)}
            predictor = Predictor.load(name, derivation.sources[NATIVE].width, own)
            loaded[sha256] = predictor.to(device()).predict
    return {name: loaded[sha256] for name, sha256 in derivation.predictors.items()}
