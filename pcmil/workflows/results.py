"""What a run folder's finished trials add up to: tables, and a winner chosen on validation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import pandas as pd

from pcmil.errors import StoreError
from pcmil.evaluation.metrics import Scores
from pcmil.evaluation.objective import Objective, Standing
from pcmil.evaluation.selection import scorable
from pcmil.mil.model_files import (
    RECORD_FILE,
    WEIGHTS_FILE,
    calibration_of,
    read_model_record,
    task_of,
)
from pcmil.mil.predictions import Predictions
from pcmil.reports.spreadsheets import write_csv
from pcmil.storage import readable, write_bytes
from pcmil.workflows.run_folder import PREDICTIONS_FILE, RunFolder, StoredScores, Trial, from_stored


class Results:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.run = folder, folder.record()
        records = {trial: folder.finished(trial) for trial in self.run.trials}
        self.records = {trial: record for trial, record in records.items() if record}
        self.tested = [trial for trial in self.run.compared if trial in self.records]
        if not self.tested:
            what = "The search in {} has not" if self.run.search else "No trial in {} has"
            raise StoreError(f"{what.format(folder.path)} finished. Run its command again.")
        self.task, self.is_whole = self.run.task, len(self.records) == len(self.run.trials)
        self._keys = list(dict.fromkeys(["alpha", "backbone", "seed", *self.run.varied]))
        self._is_named = any(trial.name for trial in self.run.trials)

    @cached_property
    def table(self) -> pd.DataFrame:
        """results.csv."""
        return self._long([*self.task.contexts, "mean"])

    @cached_property
    def by_patient(self) -> pd.DataFrame | None:
        """results_by_patient.csv. None where it would repeat results.csv."""
        scores = [each for record in self.records.values() for each in record.scores.values()]
        is_new = any("slide" in s and s["slide"]["bags"] != s["patient"]["bags"] for s in scores)
        return self._long(["patient"]) if is_new else None

    @cached_property
    def by_dataset(self) -> pd.DataFrame | None:
        rows = [
            self.columns(trial) | {"split": split, "dataset": dataset} | row
            for trial, record in self.records.items()
            for split, datasets in record.scores_by_dataset.items()
            for dataset, scores in datasets.items()
            for row in self._rows(scores, scores)
        ]
        return pd.DataFrame(rows).astype({"value": float}) if rows else None

    @cached_property
    def mixes(self) -> pd.DataFrame:
        """bags.csv."""
        return pd.DataFrame(
            self.columns(trial) | {"context": context} | counts
            for trial, record in self.records.items()
            for context, counts in record.mix.items()
        )

    @cached_property
    def groups(self) -> list[list[Trial]]:
        """The seeds and folds of each setting. One that lost any to a failure is left out."""
        groups = defaultdict(list)
        for trial in self.run.compared:
            groups[trial.settings.without_repeats].append(trial)
        complete = [group for group in groups.values() if all(t in self.records for t in group)]
        return complete or [[trial] for trial in self.tested]

    @cached_property
    def winners(self) -> list[Trial]:
        """The best setting over its seeds and folds."""
        groups = [group for group in self.groups if group[0].stage != "baseline"] or self.groups
        best, search = max(groups, key=self.rank), self.run.search
        if not (search and search.objective == "pareto"):
            return best
        enough = self.rank(best)[1] - search.margin
        near = sorted((g for g in groups if self.rank(g)[1] >= enough), key=self.rank, reverse=True)
        return min(near, key=lambda group: self.records[group[0]].annotated)

    @cached_property
    def winner(self) -> Trial:
        return max(self.winners, key=lambda trial: self.rank([trial]))

    @cached_property
    def winners_within_folds(self) -> list[Trial]:
        """One fold's validation patients are another's test patients, so each chooses alone."""
        chosen = []
        for fold in dict.fromkeys(trial.settings.fold for trial in self.winners):
            own = ([t for t in group if t.settings.fold == fold] for group in self.groups)
            chosen += max((trials for trials in own if trials), key=self.rank)
        return chosen

    @cached_property
    def objective(self) -> Objective:
        task, first = self.task, self.tested[0].settings
        contexts = scorable(self.scores(self.tested, "val"), task.contexts, task.metrics[0])
        if self.run.search:  # whose first finalists are the slide-only baseline's
            baseline = [
                t for t in self.tested if t.settings.without_repeats == first.without_repeats
            ]
            return self.run.search.objective_for(first, contexts, self.scores(baseline, "val"))
        agree = all(trial.settings.metric == first.metric for trial in self.run.trials)
        return Objective(first.metric if agree else task.metrics[0], contexts)

    def predictions(self, trial: Trial) -> Predictions:
        """Of its validation and test bags, with the calibration that was fitted on the first."""
        folder = self.folder.trials / trial.id
        model, table = (
            read_model_record(folder),
            pd.read_parquet(readable(folder / PREDICTIONS_FILE)),
        )
        return Predictions(task_of(model), table, calibration_of(model))

    def scores(self, trials: Iterable[Trial], split: str) -> list[dict[str, Scores]]:
        return [from_stored(self.records[trial].scores[split]) for trial in trials]

    def columns(self, trial: Trial) -> dict[str, Any]:
        """What a table says of a trial."""
        columns = {"trial": trial.id} | {key: getattr(trial.settings, key) for key in self._keys}
        if self.run.held_out:
            columns["held_out"] = ", ".join(self.run.held_out[trial.settings.fold or 0])
        if self.run.search:
            columns |= {"stage": trial.stage, "pruned": self.records[trial].pruned}
        return columns | ({"name": trial.name} if self._is_named else {})

    def save(self) -> None:
        for name, table in {
            "results.csv": self.table,
            "results_by_patient.csv": self.by_patient,
            "results_by_dataset.csv": self.by_dataset,
            "bags.csv": self.mixes,
        }.items():
            if table is not None:
                write_csv(self.folder.path / name, table)
        for name in (WEIGHTS_FILE, RECORD_FILE):
            source = self.folder.trials / self.winner.id / name
            write_bytes(self.folder.best / name, source.read_bytes())

    def rank(self, trials: Sequence[Trial]) -> Standing:
        return self.objective.standing(self.scores(trials, "val"))

    def _long(self, contexts: Sequence[str]) -> pd.DataFrame:
        return pd.DataFrame(
            self.columns(trial) | {"split": split} | row
            for trial, record in self.records.items()
            for split, scores in record.scores.items()
            for row in self._rows(scores, contexts)
        ).astype({"value": float})

    def _rows(self, scores: StoredScores, contexts: Iterable[str]) -> Iterator[dict[str, Any]]:
        for context in contexts:
            bags = int(scores[context]["bags"] or 0)
            for metric in self.task.metrics + self.task.calibrated:
                value = scores[context][metric]
                yield {"context": context, "metric": metric, "value": value, "bags": bags}
