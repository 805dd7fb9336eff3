"""Run one trial, and save it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch

from pcmil.errors import PcmilError
from pcmil.mil.bags import SlideBags
from pcmil.mil.feature_bank import FeatureBank
from pcmil.mil.gpu import features_off_the_gpu, features_on
from pcmil.mil.model import Model
from pcmil.mil.model_files import marks_of
from pcmil.mil.scoring import score
from pcmil.mil.training import Epoch, train_epochs
from pcmil.storage import remove_unfinished, writing
from pcmil.workflows.experiment import Experiment, Stores
from pcmil.workflows.job import Job
from pcmil.workflows.resuming import ResumePoint
from pcmil.workflows.run_folder import PREDICTIONS_FILE, EpochRecord, TrialRecord, to_stored

Banks = Mapping[str | None, FeatureBank]  # by the settings' `store_key`


def build_banks(experiment: Experiment, stores: Stores, folder: Path | None = None) -> Banks:
    folder = folder or experiment.folder.scratch
    used = {slide_id for fold in experiment.folds.values() for slide_id in fold.splits}
    return {
        key: FeatureBank.build(store, sorted(used), folder / f"{number}.f16")
        for number, (key, store) in enumerate(stores.items())
    }


def run_trial(experiment: Experiment, banks: Banks, job: Job, device: str) -> Iterator[Epoch]:
    """Yield each epoch. After the last, score the best one's model and save the trial.

    It goes on from where an earlier attempt was saved, so the first epoch need not be number 1.
    """
    with suppress(torch.OutOfMemoryError):
        yield from _attempt(experiment, banks, job, device)
        return
    try:
        with features_off_the_gpu(banks[job.trial.settings.store_key]):
            yield from _attempt(experiment, banks, job, device)
    except torch.OutOfMemoryError:
        raise PcmilError(
            f"The GPU ran out of memory for {job.trial.settings.backbone}, even with no features "
            "kept on it. If trials share the card, raise --gpus-per-trial. Otherwise choose a "
            "lighter backbone or a larger card."
        ) from None


def _attempt(experiment: Experiment, banks: Banks, job: Job, device: str) -> Iterator[Epoch]:
    trial, settings = job.trial, job.trial.settings
    bank, features = banks[settings.store_key], experiment.features[settings.store_key]
    bags, validation = experiment.training_bags(settings), experiment.split(settings, "val")
    pretrained = job.pretrained or experiment.pretrained(settings)
    point = ResumePoint(experiment.folder.resume_path(trial), device)
    resumed, curves = point.load()
    for epoch in train_epochs(bags, validation, bank, settings, device, pretrained, resumed):
        scores = to_stored(epoch.validation)
        del curves[epoch.number - 1 :]  # if training would not take up what was saved
        curves.append(EpochRecord(train_loss=epoch.train_loss, val=scores, best=epoch.best.number))
        pruned = job.gives_up(epoch)
        if epoch.progress and not pruned:
            point.save_if_due(epoch.progress, curves)
        yield epoch
        if pruned:
            break
    best, folder = epoch.best, experiment.folder.trials / trial.id
    predictions = {"val": best.validation}
    if trial.stage != "search":  # of a search, only the finalists see the test split
        test = experiment.split(settings, "test")
        predictions["test"] = score(best.network, bags.task, test, features_on(device, bank))
    calibration = best.validation.fit_calibration()
    predictions = {split: replace(p, calibration=calibration) for split, p in predictions.items()}
    seen = {
        "distillation": features.distilled_from,
        "train": _marks(bags.slides, features.identities),
        "val": _marks(validation, features.identities),
    }
    origin = features.recipe, best.number, seen, features.encoder_weights, features.predictors()
    remove_unfinished(folder)  # of a worker that was lost while it saved
    Model(best.network, settings, bags.task, calibration, *origin).save(folder)
    with writing(folder / PREDICTIONS_FILE) as file:
        tables = [each.table for each in predictions.values() if len(each.table)]
        pd.concat(tables).to_parquet(file, index=False)
    record = TrialRecord(
        pruned=pruned,
        mix=bags.mix(settings.alpha),
        scores={split: to_stored(each.scores()) for split, each in predictions.items()},
        scores_by_dataset={
            split: {
                dataset: to_stored(each.where("dataset", dataset).scores(patients=False))
                for dataset in each.datasets
            }
            for split, each in predictions.items()
        },
        epochs=curves,
    )
    experiment.folder.finish(trial, record)
    point.remove()


def _marks(slides: Sequence[SlideBags], identities: Mapping[str, str]) -> list[str]:
    return sorted({m for s in slides for m in marks_of(s.slide, identities[s.slide.slide_id])})
