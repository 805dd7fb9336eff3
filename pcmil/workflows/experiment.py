"""All that a sweep's trials share: the task, the bags of each store, and the splits."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pcmil.cohort.cohort import Cohort
from pcmil.cohort.labels import confounding
from pcmil.cohort.problems import Problem, refuse_errors
from pcmil.errors import PcmilError, SettingsError, listing
from pcmil.features.recipe import Recipe
from pcmil.features.store import Store
from pcmil.mil.backbones.registry import FEATHER, backbone_class, is_only_ours
from pcmil.mil.bags import SlideBags, make_bags, read_tiles, require_shards, with_or_without_regions
from pcmil.mil.model_files import marks_of
from pcmil.mil.sampling import TrainingBags
from pcmil.mil.settings import TrainSettings
from pcmil.mil.tasks.registry import TASKS, AnyTask
from pcmil.storage import fingerprint, location, sha256_of
from pcmil.workflows.run_folder import RunFolder, RunRecord, Stage, Trial
from pcmil.workflows.splitting import Folds, fold_problems, in_fold, locked_patients, plan_folds
from pcmil.workflows.sweep_file import PlannedTrial

Stores = Mapping[str | None, Store]  # by the settings' `store_key`


@dataclass(frozen=True)
class FeatureSet:
    recipe: Recipe
    slides: list[SlideBags]
    identities: dict[str, str]
    digest: str
    encoder_weights: str | None
    distilled_from: list[str] = field(default_factory=list)  # marks of patients and files
    predictors_path: Path | None = None

    def predictors(self) -> dict[str, Any]:
        """A model keeps them, so that it can derive the features of a new slide."""
        from safetensors.torch import load

        return load(self.predictors_path.read_bytes()) if self.predictors_path else {}


@dataclass(frozen=True)
class Experiment:
    folder: RunFolder
    task: AnyTask
    features: dict[str | None, FeatureSet]
    folds: Folds
    warnings: list[str]

    def split(self, settings: TrainSettings, name: str) -> list[SlideBags]:
        slides = in_fold(self.features[settings.store_key].slides, self.folds[settings.fold])
        return [each for each in slides if each.slide.split == name]

    def training_bags(self, settings: TrainSettings) -> TrainingBags:
        return TrainingBags.allocate(self.split(settings, "train"), self.task, settings)

    def pretrained(self, settings: TrainSettings) -> Path | None:
        if settings.backbone != FEATHER:
            return None
        from pcmil.mil.backbones.feather import find_feather

        recipe, given = self.features[settings.store_key].recipe, settings.backbone_weights
        return find_feather(recipe.encoder, recipe.width, location(given) if given else None)

    def identify(
        self,
        settings: TrainSettings,
        name: str | None = None,
        stage: Stage = "grid",
        rules: str = "",
    ) -> Trial:
        """A trial's id changes with anything that could change its result, `rules` too."""
        weights = self.pretrained(settings)
        values = settings.model_dump() | {"backbone_weights": weights and sha256_of([weights])}
        mark = fingerprint(
            values, self.features[settings.store_key].digest, self._splits_digest, rules
        )
        fold = "" if settings.fold is None else f"_fold{settings.fold}"
        start = f"{settings.alpha.replace('/', '-')}_seed{settings.seed}{fold}"
        return Trial(id=f"{start}_{mark[:12]}", name=name, settings=settings, stage=stage)

    def record(self, planned: Sequence[PlannedTrial]) -> RunRecord:
        """The plan, with a trial for each fold, and without those that lack their weights."""
        trials, not_run = [], {}
        for each in planned:
            label = each.name or each.settings.backbone
            own = each.settings.inputs or each.settings.features
            label += f" on {own}" if len(self.features) > 1 else ""
            _require_usable(each.settings, self.task, self.folds)
            try:
                if label not in not_run:
                    trials += [self.identify(s, each.name) for s in self.by_fold(each.settings)]
            except PcmilError as error:
                if each.settings.backbone_weights:
                    raise
                not_run[label] = str(error)
        if planned and not trials:
            raise SettingsError("\n".join(not_run.values()))
        return RunRecord(
            title=self.folder.path.name,
            data=fingerprint([each.digest for each in self.features.values()], self._splits_digest),
            task=self.task,
            encoders={key or "": each.recipe.encoder for key, each in self.features.items()},
            mse={
                key or "": derived.mse
                for key, each in self.features.items()
                if (derived := each.recipe.derived) and derived.mse is not None
            },
            held_out=[fold.held_out for fold in self.folds.values() if fold.held_out],
            trials=trials,
            not_run=not_run,
            warnings=[*self.warnings, *self._mix_warnings(trials)],
        )

    def by_fold(self, settings: TrainSettings) -> list[TrainSettings]:
        wanted = self.folds if settings.fold is None else [settings.fold]
        return [settings.model_copy(update={"fold": fold}) for fold in wanted]

    @cached_property
    def _splits_digest(self) -> str:
        return fingerprint(self.task.model_dump(), [fold.splits for fold in self.folds.values()])

    def _mix_warnings(self, trials: Sequence[Trial]) -> Iterator[str]:
        short, one_class = {}, {}
        for settings in (trial.settings for trial in trials if self.task.classes):
            bags = self.training_bags(settings)
            if bags.falls_short(settings.alpha):
                short[settings.alpha] = True
            if any(counts["classes"] == 1 for counts in bags.mix(settings.alpha).values()):
                one_class[settings.alpha] = True
        for what, mixes in (
            ("Too few training slides have regional bags, so more stay at slide level", short),
            ("In some trials a context holds one class, and is left unbalanced", one_class),
        ):
            if mixes:
                yield f"{what}: α {listing(mixes)}. bags.csv has the counts."


def prepare(
    settings: TrainSettings, cohort: Cohort, stores: Stores, folder: RunFolder
) -> Experiment:
    """Make the bags and the splits, and refuse what cannot be trained on."""
    task, notes = TASKS[settings.task].of(cohort.slides, settings), list(cohort.warnings)
    infos = {key: require_shards(cohort.slides, store) for key, store in stores.items()}
    tiles = {}
    for key, store in stores.items():
        if _tiling(store) not in tiles:
            tiles[_tiling(store)], found = read_tiles(
                cohort.slides, store, infos[key], task, folder.cache
            )
            notes += found
    # Stores are compared on the same slides, even if one found no tissue in some.
    shared = set.intersection(*({t.slide.slide_id for t in each} for each in tiles.values()))
    tiles = {key: [t for t in each if t.slide.slide_id in shared] for key, each in tiles.items()}
    first = next(iter(tiles.values()))
    slides = [each.slide for each in first]
    problems = confounding(slides) if task.classes else []
    task = with_or_without_regions(task, first, problems)
    folds = plan_folds(slides, task, settings, folder.earlier_splits())
    if settings.is_cross_validated and (locked := locked_patients(slides)):
        notes.append(
            f"The {len(locked):,} patients of the cohort's test split are in no fold, so "
            "`Model.evaluate` can still test on them. To include them, remove the `split` column."
        )
    features, made = (
        {},
        {k: [make_bags(t, settings, task) for t in own] for k, own in tiles.items()},
    )
    for key, store in stores.items():
        bags, derived = made[_tiling(store)], store.recipe.derived
        identities = {slide_id: info.identity for slide_id, info in infos[key].items()}
        shards = [infos[key][slide.slide_id].content_sha256 for slide in slides]
        digest = fingerprint(store.recipe.fingerprint, shards, _digest(bags))
        weights = str(store.weights_path) if store.weights_path else None
        predictors = store.predictors_path if derived and derived.predictors else None
        features[key] = FeatureSet(
            store.recipe, bags, identities, digest, weights, store.seen, predictors
        )
        problems += fold_problems(bags, task, folds, identities)
        problems += _taught_and_tested(features[key], folds)
    notes += refuse_errors(dict.fromkeys(problems))
    if len({_regions(each.slides) for each in features.values()}) > 1:
        notes.append(
            "The stores' tiles differ, and so do their regions. Only the slide context compares "
            "them on the same bags."
        )
    return Experiment(folder, task, features, folds, list(dict.fromkeys(notes)))


def _tiling(store: Store) -> tuple[object, ...]:
    """Equal for stores that hold the same tiles, as the many of one distillation do."""
    if not (derived := store.recipe.derived):
        return (store.path,)
    native = derived.sources["x"].fingerprint
    return store.path.parent, native, store.recipe.mpp, derived.tissue, derived.cap


def _taught_and_tested(features: FeatureSet, folds: Folds) -> Iterator[Problem]:
    seen = set(features.distilled_from)
    tested = {name for fold in folds.values() for name, s in fold.splits.items() if s == "test"}
    slides = (each.slide for each in features.slides if seen and each.slide.slide_id in tested)
    if leaked := [
        s.slide_id
        for s in slides
        if seen.intersection(marks_of(s, features.identities[s.slide_id]))
    ]:
        yield Problem(
            None,
            f"The features were distilled from {listing(leaked)}, or from the same patients, so "
            "those cannot be tested on. Keep the splits that `distill` had, or distil with "
            "`leave_out` and test on that dataset.",
        )


def _require_usable(settings: TrainSettings, task: AnyTask, folds: Folds) -> None:
    if len(task.contexts) == 1 and not settings.is_slide_only:
        raise SettingsError(
            f"α {settings.alpha} needs regions with a grade, and so annotations that name Gleason "
            "patterns, and labels on a known `grade_scale`. Add those, or set alpha=slide-only."
        )
    if settings.fold is not None and settings.fold not in folds:
        raise SettingsError(f"`fold` is {settings.fold}. The folds are 0 to {len(folds) - 1}.")
    # Loading a class loads torch, which a rerun with nothing to do is spared.
    is_in_doubt = not task.classes or not is_only_ours(settings.backbone)
    if is_in_doubt and backbone_class(settings.backbone).needs_classes and not task.classes:
        raise SettingsError(
            f"{settings.backbone} learns from classes, which task={task.name} lacks. Choose "
            "another backbone."
        )


def _regions(slides: Sequence[SlideBags]) -> bytes:
    return b"".join(
        b.regions.tobytes() + b.labels.tobytes() for s in slides for b in s.bags.values()
    )


def _digest(slides: Sequence[SlideBags]) -> str:
    """Of the bags themselves, so that an edit which changes no bag repeats no trial."""
    digest = hashlib.sha256()
    for each in slides:
        slide = each.slide
        digest.update(fingerprint(slide.slide_id, slide.patient, slide.dataset).encode())
        for bags in each.bags.values():
            digest.update(bags.member.tobytes() + bags.labels.astype(float).tobytes())
    return digest.hexdigest()
