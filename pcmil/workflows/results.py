"""What a run folder's finished trials add up to: tables, and a winner chosen on validation."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import pandas as pd

from pcmil.errors import StoreError
from pcmil.evaluation.metrics import METRICS
from pcmil.evaluation.selection import rank, scorable
from pcmil.grid import CONTEXTS
from pcmil.mil.model_files import RECORD_FILE, WEIGHTS_FILE
from pcmil.reports.spreadsheets import write_csv
from pcmil.reports.tables import MISSING, as_markdown, as_text, context_tables, inert
from pcmil.storage import write_bytes
from pcmil.workflows.run_folder import RunFolder, StoredScores, Trial, from_stored


class Results:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.run = folder, folder.record()
        records = {trial: folder.finished(trial) for trial in self.run.trials}
        self.records = {trial: record for trial, record in records.items() if record}
        if not self.records:
            raise StoreError(f"No trial in {folder.path} has finished. Run its command again.")
        self._keys = list(dict.fromkeys(["alpha", "backbone", "seed", *self.run.varied]))
        self._is_named = any(trial.name for trial in self.run.trials)

    @cached_property
    def table(self) -> pd.DataFrame:
        """results.csv."""
        return pd.DataFrame(
            self._columns(trial) | {"split": split} | row
            for trial, record in self.records.items()
            for split, scores in record.scores.items()
            for row in _rows(scores)
        ).astype({"value": float})

    @cached_property
    def winner(self) -> Trial:
        """The best setting over its seeds, then that setting's best seed."""
        groups = defaultdict(list)
        for trial in self.run.trials:
            groups[trial.settings.model_copy(update={"seed": 0})].append(trial)
        # A setting that lost a seed to a failure is not compared with complete ones.
        complete = [group for group in groups.values() if all(t in self.records for t in group)]
        candidates = complete or [[trial] for trial in self.records]
        return max(max(candidates, key=self._rank), key=lambda trial: self._rank([trial]))

    def save(self) -> None:
        path = self.folder.path
        write_csv(path / "results.csv", self.table)
        write_csv(path / "bags.csv", self._mixes())
        by_dataset = self._by_dataset()
        if len(by_dataset):
            write_csv(path / "results_by_dataset.csv", by_dataset)
        for name in (WEIGHTS_FILE, RECORD_FILE):
            source = self.folder.trials / self.winner.id / name
            write_bytes(self.folder.best / name, source.read_bytes())

    def text(self, split: str = "test") -> str:
        tables = context_tables(self.table, split) | {"Realised mix": self._realised()}
        return as_text(tables) + "\n\n" + "\n".join(self._notes(split))

    def markdown(self) -> str:
        notes = [*self._notes("test"), *(f"Warning: {each}" for each in self.run.warnings)]
        return "\n\n".join([as_markdown(context_tables(self.table, "test")), *map(inert, notes)])

    @cached_property
    def _chosen_on(self) -> list[str]:
        """All trials are scored on the same bags, so any one of them tells."""
        record = next(iter(self.records.values()))
        return scorable(from_stored(record.scores["val"]), CONTEXTS, "balanced_accuracy")

    def _rank(self, trials: list[Trial]) -> tuple[float, float]:
        return rank([from_stored(self.records[t].scores["val"]) for t in trials], self._chosen_on)

    def _notes(self, split: str) -> Iterator[str]:
        if len(self.records) < len(self.run.trials):
            yield f"Only {len(self.records)} of {len(self.run.trials)} trials have finished."
        scores = self.records[self.winner].scores[split]
        yield (
            f"Bags in {split}: "
            + ", ".join(f"{c} {scores[c]['bags']:,.0f}" for c in CONTEXTS)
            + "."
        )
        seeds = {trial.settings.seed for trial in self.records}
        if len(seeds) > 1:
            yield f"Cells are mean ± SD over {len(seeds)} seeds."
        if any(value is None for row in scores.values() for value in row.values()):
            yield f"{MISSING}: a class is absent, so the metric and any mean are undefined."
        yield (
            f"Best on validation (balanced accuracy over {', '.join(self._chosen_on)}, then loss): "
            f"{self.run.label(self.winner)}, epoch {self.records[self.winner].best_epoch}."
        )

    def _columns(self, trial: Trial) -> dict[str, Any]:
        settings = {key: getattr(trial.settings, key) for key in self._keys}
        return {"trial": trial.id} | settings | ({"name": trial.name} if self._is_named else {})

    def _mixes(self) -> pd.DataFrame:
        return pd.DataFrame(
            self._columns(trial) | {"context": context} | counts
            for trial, record in self.records.items()
            for context, counts in record.mix.items()
        )

    def _realised(self) -> pd.DataFrame:
        mixes = self._mixes().eval("bags = non_cancer_bags + cancer_bags")
        means = mixes.groupby(["alpha", "context"], sort=False)[["slides", "bags"]].mean()
        joined = means.groupby("alpha", sort=False).agg(lambda n: "/".join(f"{v:.0f}" for v in n))
        return joined.reset_index().set_axis(["alpha", "training slides", "their bags"], axis=1)

    def _by_dataset(self) -> pd.DataFrame:
        return pd.DataFrame(
            self._columns(trial) | {"split": split, "dataset": dataset} | row
            for trial, record in self.records.items()
            for split, datasets in record.scores_by_dataset.items()
            for dataset, scores in datasets.items()
            for row in _rows(scores)
        )


def _rows(scores: StoredScores) -> Iterator[dict[str, Any]]:
    for context, row in scores.items():
        for metric in METRICS:
            bags = int(row["bags"] or 0)
            yield {"context": context, "metric": metric, "value": row[metric], "bags": bags}
