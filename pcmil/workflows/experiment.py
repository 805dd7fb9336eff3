"""All that a sweep's trials share, and the running of one of them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from pcmil.cohort.cohort import Cohort
from pcmil.cohort.labels import confounding
from pcmil.cohort.problems import refuse_errors
from pcmil.cohort.splits import assign_splits, split_problems
from pcmil.errors import listing
from pcmil.features.recipe import Recipe
from pcmil.features.store import Store
from pcmil.mil.bags import SlideBags, make_bags, read_tiles, require_shards
from pcmil.mil.feature_bank import FeatureBank
from pcmil.mil.model import Model, marks_of
from pcmil.mil.sampling import TrainingBags
from pcmil.mil.scoring import score
from pcmil.mil.training import Epoch, train_epochs
from pcmil.storage import fingerprint, writing
from pcmil.workflows.bag_counts import count_bags, count_problems
from pcmil.workflows.run_folder import (
    EpochRecord,
    RunFolder,
    RunRecord,
    Trial,
    TrialRecord,
    to_stored,
)
from pcmil.workflows.sweep_file import PlannedTrial


@dataclass(frozen=True)
class Experiment:
    folder: RunFolder
    record: RunRecord
    recipe: Recipe
    slides: list[SlideBags]
    seen: dict[str, list[str]]

    def split(self, name: str) -> list[SlideBags]:
        return [each for each in self.slides if each.slide.split == name]

    def bank(self, store: Store) -> FeatureBank:
        train, val, test = (
            [each.slide.slide_id for each in self.split(name)] for name in ("train", "val", "test")
        )
        return FeatureBank.build(store, train, val + test, self.folder.scratch / "features.f16")


def prepare(
    planned: Sequence[PlannedTrial], cohort: Cohort, store: Store, folder: RunFolder
) -> Experiment:
    """Split, make the bags, refuse what cannot be trained on, and record the plan."""
    infos = require_shards(cohort.slides, store)
    tiles, warnings = read_tiles(cohort.slides, store, infos, folder.cache)
    slides = assign_splits([each.slide for each in tiles], folder.earlier_splits())
    tiles = [replace(each, slide=slide) for each, slide in zip(tiles, slides, strict=True)]
    bags = [make_bags(each, planned[0].settings.rule) for each in tiles]
    identities = {slide_id: info.identity for slide_id, info in infos.items()}
    problems = [*split_problems(slides, identities), *confounding(slides)]
    warnings += refuse_errors([*problems, *count_problems(count_bags(bags))])

    shards = [infos[slide.slide_id].content_sha256 for slide in slides]
    data = fingerprint(store.recipe.fingerprint, shards, _digest(bags))
    trials = [_identified(trial, data) for trial in planned]
    record = RunRecord(
        title=folder.path.name,
        data=data,
        store=str(store.path),
        encoder=store.recipe.encoder,
        trials=trials,
        warnings=[*cohort.warnings, *warnings, *_mix_warnings(trials, bags)],
    )
    folder.begin(record, slides)
    seen = {
        name: sorted(
            {m for s in slides if s.split == name for m in marks_of(s, identities[s.slide_id])}
        )
        for name in ("train", "val")
    }
    return Experiment(folder, record, store.recipe, bags, seen)


def run_trial(
    experiment: Experiment, bank: FeatureBank, trial: Trial, device: str
) -> Iterator[Epoch]:
    """Yield each epoch. After the last, score the best one's model and save the trial."""
    settings = trial.settings
    bags = TrainingBags.allocate(experiment.split("train"), settings)
    curves = []
    for epoch in train_epochs(bags, experiment.split("val"), bank, settings, device):
        curves.append(EpochRecord(train_loss=epoch.train_loss, val=to_stored(epoch.validation)))
        yield epoch
    scored = {
        name: score(epoch.best, experiment.split(name), bank.__getitem__)
        for name in ("val", "test")
    }
    folder = experiment.folder.trials / trial.id
    Model(epoch.best, settings, experiment.recipe, epoch.best_number, experiment.seen).save(folder)
    with writing(folder / "predictions.parquet") as file:
        tables = [each.predictions() for each in scored.values() if each.slides]
        pd.concat(tables).to_parquet(file, index=False)
    record = TrialRecord(
        best_epoch=epoch.best_number,
        mix=bags.mix(settings.alpha),
        scores={name: to_stored(each.metrics()) for name, each in scored.items()},
        scores_by_dataset={
            name: {
                dataset: to_stored(part.metrics()) for dataset, part in each.by_dataset().items()
            }
            for name, each in scored.items()
        },
        epochs=curves,
    )
    experiment.folder.finish(trial, record)


def _digest(slides: Sequence[SlideBags]) -> str:
    """Of the bags themselves, so that an edit which changes no bag repeats no trial."""
    digest = hashlib.sha256()
    for each in slides:
        slide = each.slide
        digest.update(
            fingerprint(slide.slide_id, slide.patient, slide.split, slide.dataset).encode()
        )
        for bags in each.bags.values():
            digest.update(bags.member.tobytes() + bags.labels.astype("u1").tobytes())
    return digest.hexdigest()


def _identified(trial: PlannedTrial, data: str) -> Trial:
    settings = trial.settings
    mark = fingerprint(settings.model_dump(), data)[:12]
    name = f"{settings.alpha.replace('/', '-')}_seed{settings.seed}_{mark}"
    return Trial(id=name, name=trial.name, settings=settings)


def _mix_warnings(trials: Sequence[Trial], slides: list[SlideBags]) -> list[str]:
    short, one_class = [], []
    training = [each for each in slides if each.slide.split == "train"]
    for settings in (trial.settings for trial in trials):
        bags = TrainingBags.allocate(training, settings)
        mix = bags.mix(settings.alpha)
        if bags.falls_short(settings.alpha):
            short.append(settings.alpha)
        if any(
            m["slides"] and not (m["cancer_bags"] and m["non_cancer_bags"]) for m in mix.values()
        ):
            one_class.append(settings.alpha)
    found = {
        "Too few training slides have regional bags, so more stay at slide level": short,
        "In some trials a context holds one class, and is left unbalanced": one_class,
    }
    return [
        f"{what}: α {listing(dict.fromkeys(mixes))}. bags.csv has the counts."
        for what, mixes in found.items()
        if mixes
    ]
