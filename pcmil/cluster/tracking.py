"""Mirror a run folder in MLflow, with a child run for each trial."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property

from pcmil.cluster.tracker import Point, Tracker, is_known_mirrored, note_mirrored
from pcmil.errors import PcmilError
from pcmil.storage import fingerprint
from pcmil.workflows import summary
from pcmil.workflows.results import Results
from pcmil.workflows.run_folder import (
    TABLES,
    ReportRecord,
    RunFolder,
    RunRecord,
    StoredScores,
    Trial,
    TrialRecord,
)


class Mirror:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._run = folder, folder.record()

    @cached_property
    def _tracker(self) -> Tracker:
        return Tracker(self._folder.path, self._run.title, self._run.data)

    @property
    def run_id(self) -> str:
        if not self._tracker.is_up:
            raise PcmilError("MLflow cannot be written to, for the reason above.")
        return self._tracker.parent

    def log_trial(self, run: RunRecord, trial: Trial) -> None:
        self._run = run
        is_wanted = self._tracker.is_up and trial.id not in self._tracker.logged
        if is_wanted and (record := self._folder.finished(trial)):
            with self._tracker.attempt():
                self._log_trial(trial, record)

    @contextmanager
    def in_background(self) -> Iterator[Callable[[RunRecord, Trial], object]]:
        """Yield a `log_trial` that keeps no worker waiting. `log_results` does what it has not."""
        _ = self._tracker  # now, so that the run shows from its start, and on this thread
        thread = ThreadPoolExecutor(1)
        try:
            yield lambda run, trial: thread.submit(self.log_trial, run, trial)
        finally:
            thread.shutdown(cancel_futures=True)

    def log_results(self, results: Results, report: ReportRecord) -> None:
        note = summary.markdown(results, report)
        state = fingerprint(report.source, report.files, note)
        if is_known_mirrored(self._folder.path, state):
            return
        for trial in results.records:
            self.log_trial(results.run, trial)
        if self._tracker.is_up:
            with self._tracker.attempt():
                if not self._tracker.has_state(state):
                    self._log_results(results, report)
                    self._tracker.conclude(state, note, results.is_whole)
                note_mirrored(self._folder.path, state)

    def _log_trial(self, trial: Trial, record: TrialRecord) -> None:
        tags = {"stage": trial.stage, "pruned": str(record.pruned).lower()}
        points = [("best_epoch", float(record.best_epoch), 0), *_final_points(record)]
        for number, epoch in enumerate(record.epochs, start=1):
            points.append(("epoch/train_loss", epoch.train_loss, number))
            points += [(name, value, number) for name, value in _named("epoch/val", epoch.val)]
        for context, counts in record.mix.items():
            points += [(f"train/{context}/{name}", count, 0) for name, count in counts.items()]
        params = trial.settings.model_dump() | {"encoder": self._encoder_of(trial)}
        self._tracker.log_child(trial.id, self._run.label(trial), tags, points, params)

    def _log_results(self, results: Results, report: ReportRecord) -> None:
        tracker = self._tracker
        tracker.log(tracker.parent, _final_points(results.records[results.winner]), {})
        tracker.client.set_tag(tracker.parent, "encoder", self._encoder_of(results.winner))
        tracker.client.set_tag(tracker.parent, "best", self._run.label(results.winner))
        tables = [name for name in TABLES if (self._folder.path / name).exists()]
        best = [f"best/{path.name}" for path in self._folder.best.glob("*")]
        for name in ("run.json", *tables, *report.files, *best):
            tracker.log_file(name)

    def _encoder_of(self, trial: Trial) -> str:
        return self._run.encoders[trial.settings.store_key or ""]


def _final_points(record: TrialRecord) -> list[Point]:
    return [
        (name, value, 0)
        for split, scores in record.scores.items()
        for name, value in _named(split, scores, with_bags=True)
    ]


def _named(prefix: str, scores: StoredScores, with_bags: bool = False) -> list[tuple[str, float]]:
    """Undefined metrics are left out, since MLflow would store them as zero."""
    return [
        (f"{prefix}/{context}/{metric}", value)
        for context, row in scores.items()
        for metric, value in row.items()
        if value is not None and (with_bags or metric != "bags")
    ]
