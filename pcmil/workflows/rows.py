"""The rows of a report, and what each is compared with. No score on test has a say."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from pcmil.mil.alpha import SLIDE_ONLY
from pcmil.mil.settings import TrainSettings
from pcmil.workflows.results import Results
from pcmil.workflows.run_folder import Trial

# The metric of a recalibrated row, and the one that it is read from.
AT_HALF, RECALIBRATED = "balanced_accuracy", "calibrated_balanced_accuracy"
_PATHS = ("features", "backbone_weights")


@dataclass(frozen=True)
class Row:
    label: str
    trials: tuple[Trial, ...]  # its seeds and folds
    baseline: "Row | None" = None
    is_recalibrated: bool = False

    @property
    def settings(self) -> TrainSettings:
        return self.trials[0].settings.without_repeats

    @property
    def folds(self) -> list[int | None]:
        return list(dict.fromkeys(trial.settings.fold for trial in self.trials))

    def in_fold(self, fold: int | None) -> "Row":
        trials = tuple(trial for trial in self.trials if trial.settings.fold == fold)
        return replace(self, trials=trials, baseline=self.baseline and self.baseline.in_fold(fold))


class Rows:
    def __init__(self, results: Results) -> None:
        self._results = results
        bare = [Row(self.label(group[0]), tuple(group)) for group in results.groups]
        if len({row.settings for row in bare}) < len(bare):  # failures left only single trials
            bare = [replace(row, label=row.label + _repeat(row.trials[0])) for row in bare]
        self.reference = min(bare, key=self._unusualness)
        self._slide_only = {row.settings: row for row in bare if row.settings.is_slide_only}
        self.trained = [replace(row, baseline=self._baseline_of(row)) for row in bare]
        self._by_trial = {trial: row for row in self.trained for trial in row.trials}
        self.winner = self._chosen_within_folds()
        self.recalibrated = [
            Row(f"{row.label}, recalibrated", row.trials, row, is_recalibrated=True)
            for row in self._slide_only.values()
            if self._is_worth_recalibrating(row)
        ]

    @property
    def shown(self) -> list[Row]:
        """Each recalibrated row follows its model's."""
        rows = []
        for row in self.trained:
            rows += [row, *(each for each in self.recalibrated if each.trials == row.trials)]
        return rows if self.winner in rows else [*rows, self.winner]

    @property
    def pair(self) -> list[Row]:
        """The winner, and its baseline if it has one."""
        return [row for row in (self.winner, self.winner.baseline) if row]

    @property
    def absent(self) -> dict[str, str]:
        """Why a planned row has no scores, by its label."""
        scored = {row.settings for row in self.trained}
        planned = {t.settings.without_repeats: t for t in self._results.run.compared}
        unfinished = [self.label(trial) for key, trial in planned.items() if key not in scored]
        not_run = dict.fromkeys(self._results.run.not_run, "not run")
        return not_run | dict.fromkeys(unfinished, "not finished")

    def label(self, trial: Trial) -> str:
        """Its name or mix, and whatever else tells it from its namesakes."""
        settings = trial.settings
        alike = [each.settings for each in self._results.run.compared if each.name == trial.name]
        keys = [
            key
            for key in self._results.run.varied
            if key not in ("seed", "fold")
            and getattr(settings, key) is not None
            and len({getattr(each, key) for each in alike}) > 1
        ]
        mix = "slide-only" if settings.is_slide_only else f"α {settings.alpha}"
        words = [trial.name] if trial.name else []
        words += [mix] if "alpha" in keys or not trial.name else []
        words += [f"{key}={self.setting(settings, key)}" for key in keys if key != "alpha"]
        return ", ".join(words)

    def setting(self, settings: TrainSettings, key: str) -> object:
        """A path loses the folders that all share, which would only say where the run was made."""
        value = getattr(settings, key)
        if key not in _PATHS or not (value and Path(value).is_absolute()):
            return value
        paths = [Path(getattr(t.settings, key) or "") for t in self._results.run.trials]
        shared = os.path.commonpath([path.parent for path in paths if path.is_absolute()])
        return Path(value).relative_to(shared).as_posix()

    def _unusualness(self, row: Row) -> tuple[bool, bool, int]:
        """The reference is slide-only, then ABMIL, then the nearest to the defaults, then first."""
        own, usual = row.settings, TrainSettings()
        changed = sum(getattr(own, key) != getattr(usual, key) for key in self._results.run.varied)
        if self._results.run.search:  # whose baseline is listed first
            return not own.is_slide_only, False, 0
        return not own.is_slide_only, own.backbone != usual.backbone, changed

    def _baseline_of(self, row: Row) -> Row | None:
        twin = self._slide_only.get(row.settings.model_copy(update={"alpha": SLIDE_ONLY}))
        baseline = twin if twin and not row.settings.is_slide_only else self.reference
        is_comparable = baseline.settings != row.settings and baseline.folds == row.folds
        return baseline if is_comparable else None

    def _chosen_within_folds(self) -> Row:
        """A choice that pooled the folds would have seen every test patient."""
        results = self._results
        is_split = len({trial.settings.fold for trial in results.winners}) > 1
        trials = results.winners_within_folds if is_split else results.winners
        chosen = {trial.settings.fold: self._by_trial[trial] for trial in trials}
        if len(set(chosen.values())) == 1:
            return self._by_trial[trials[0]]
        baselines = [(row.baseline or row).in_fold(fold) for fold, row in chosen.items()]
        labels = {row.label for row in baselines}
        label = labels.pop() if len(labels) == 1 else "each fold's baseline"
        return Row("each fold's choice", tuple(trials), Row(label, _trials_of(baselines)))

    def _is_worth_recalibrating(self, row: Row) -> bool:
        """It is the reference, or regional supervision is measured against it."""
        rivals = [each for each in self.trained if not each.settings.is_slide_only]
        if RECALIBRATED not in self._results.task.calibrated:
            return False
        validation = [self._results.records[trial].scores["val"] for trial in row.trials]
        return (row == self.reference or any(each.baseline == row for each in rivals)) and any(
            scores[context][RECALIBRATED] is not None
            for scores in validation
            for context in self._results.task.contexts[1:]
        )


def _trials_of(rows: Iterable[Row]) -> tuple[Trial, ...]:
    return tuple(trial for row in rows for trial in row.trials)


def _repeat(trial: Trial) -> str:
    fold = "" if trial.settings.fold is None else f", fold={trial.settings.fold}"
    return f", seed={trial.settings.seed}{fold}"
