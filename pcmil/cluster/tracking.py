"""Mirror a run folder in MLflow: a parent run, and a child for each trial.

Only the driver writes. The folder is the record, so a failure here is a warning, and running the
command again fills in what is missing.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from pcmil.cluster.mlflow_setup import configure_mlflow, experiment_name, tracking_uri
from pcmil.errors import PcmilError, reason_for
from pcmil.reports.console import warn
from pcmil.storage import fingerprint, staged
from pcmil.workflows import summary
from pcmil.workflows.results import Results
from pcmil.workflows.run_folder import (
    EXPORTS,
    TABLES,
    ReportRecord,
    RunFolder,
    RunRecord,
    StoredScores,
    Trial,
    TrialRecord,
)

MAX_NOTE_CHARACTERS = 8000
RUNS_A_PAGE = 100  # each comes with all its metrics


class Mirror:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._run, self._is_up = folder, folder.record(), True
        with self._attempt():
            self._connect()

    @property
    def run_id(self) -> str:
        if not self._is_up:
            raise PcmilError("MLflow cannot be written to, for the reason above.")
        return self._parent

    def log_trial(self, run: RunRecord, trial: Trial) -> None:
        self._run = run
        is_wanted = self._is_up and trial.id not in self._logged
        if is_wanted and (record := self._folder.finished(trial)):
            with self._attempt():
                self._log_trial(trial, record)

    @contextmanager
    def in_background(self) -> Iterator[Callable[[RunRecord, Trial], object]]:
        """Yield a `log_trial` that keeps no worker waiting. `log_results` does what it has not."""
        thread = ThreadPoolExecutor(1)
        try:
            yield lambda run, trial: thread.submit(self.log_trial, run, trial)
        finally:
            thread.shutdown(cancel_futures=True)

    def log_results(self, results: Results, report: ReportRecord) -> None:
        for trial in results.records:
            self.log_trial(results.run, trial)
        if self._is_up:
            with self._attempt():
                self._log_results(results, report)

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._is_up = False
            warn(
                f"MLflow could not be written to ({reason_for(error)[:200]}). Results are safe in "
                f"{self._folder.path}; run this command again to mirror them."
            )

    def _connect(self) -> None:
        configure_mlflow()
        from mlflow import MlflowClient

        uri = tracking_uri()
        if uri.startswith("sqlite:///"):
            database = Path(uri.removeprefix("sqlite:///")).resolve()
            with FileLock(f"{database}.lock"):  # MLflow creates its tables without one
                self._client = MlflowClient(f"sqlite:///{database}")
                self._experiment = self._find_experiment((database.parent / "mlartifacts").as_uri())
        else:
            self._client = MlflowClient(uri)
            self._experiment = self._find_experiment(None)
        # Other data in the same folder is another run, whose trials are not to be compared.
        key = fingerprint(str(self._folder.path), self._run.data)
        parent = next(self._search(f"tags.`pcmil.run` = '{key}'"), None)
        tags = {"pcmil.run": key, "pcmil.folder": str(self._folder.path)}
        self._parent = parent.info.run_id if parent else self._create(self._run.title, tags)
        self._logged, cut_short = set(), []
        for child in self._search(f"tags.`mlflow.parentRunId` = '{self._parent}'"):
            if child.info.status == "FINISHED":
                self._logged.add(child.data.tags.get("pcmil.trial"))
            elif "pcmil.trial" in child.data.tags:  # we were killed while logging it
                cut_short.append(child.info.run_id)
        for run in cut_short:  # only now, or the later pages would shift
            self._client.delete_run(run)

    def _find_experiment(self, artifacts: str | None) -> str:
        name = experiment_name()
        if found := self._client.get_experiment_by_name(name):
            return found.experiment_id
        # Tells MLflow's UI that these are training runs, and no language model's traces.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        return self._client.create_experiment(name, artifacts, tags)

    def _search(self, condition: str) -> Iterator[Any]:
        token = None
        while True:
            page = self._client.search_runs(
                [self._experiment], condition, max_results=RUNS_A_PAGE, page_token=token
            )
            yield from page
            if not (token := page.token):
                return

    def _create(self, name: str, tags: Mapping[str, str]) -> str:
        return self._client.create_run(self._experiment, tags=dict(tags), run_name=name).info.run_id

    def _log_trial(self, trial: Trial, record: TrialRecord) -> None:
        tags = {"mlflow.parentRunId": self._parent, "pcmil.trial": trial.id}
        tags |= {"stage": trial.stage, "pruned": str(record.pruned).lower()}
        run = self._create(self._run.label(trial), tags)
        points = [("best_epoch", float(record.best_epoch), 0), *_final_points(record)]
        for number, epoch in enumerate(record.epochs, start=1):
            points.append(("epoch/train_loss", epoch.train_loss, number))
            points += [(name, value, number) for name, value in _named("epoch/val", epoch.val)]
        for context, counts in record.mix.items():
            points += [(f"train/{context}/{name}", count, 0) for name, count in counts.items()]
        self._log(run, points, trial.settings.model_dump() | self._encoder_of(trial))
        self._client.set_terminated(run)
        self._logged.add(trial.id)

    def _log_results(self, results: Results, report: ReportRecord) -> None:
        client, run, note = self._client, self._parent, summary.markdown(results, report)
        state = fingerprint(report.source, report.files, note)
        if client.get_run(run).data.tags.get("pcmil.state") == state:
            return
        points = _final_points(results.records[results.winner])
        self._log(run, points, {})
        client.set_tag(run, "encoder", self._encoder_of(results.winner)["encoder"])
        for path in sorted(self._folder.path.glob("*")):
            if path.name in ("run.json", *TABLES):
                self._log_file(run, path)
        for name in report.files:
            within = EXPORTS if name.startswith(EXPORTS) else None
            self._log_file(run, self._folder.path / name, within)
        for path in self._folder.best.glob("*"):
            self._log_file(run, path, "best")
        client.log_text(run, note, "table.md")
        client.set_tag(run, "mlflow.note.content", note[:MAX_NOTE_CHARACTERS])
        client.set_tag(run, "best", self._run.label(results.winner))
        client.set_terminated(run, "FINISHED" if results.is_whole else "FAILED")
        client.set_tag(run, "pcmil.state", state)

    def _log_file(self, run: str, path: Path, within: str | None = None) -> None:
        with staged([path], wait=False) as copy:
            self._client.log_artifact(run, str(copy), within)

    def _encoder_of(self, trial: Trial) -> dict[str, str]:
        return {"encoder": self._run.encoders[trial.settings.store_key or ""]}

    def _log(
        self, run: str, points: list[tuple[str, float, int]], params: Mapping[str, object]
    ) -> None:
        from mlflow.entities import Metric, Param

        now = round(time.time() * 1000)
        self._client.log_batch(
            run,
            metrics=[Metric(name, value, now, step) for name, value, step in points],
            params=[Param(key, str(value)) for key, value in params.items()],
        )


def _final_points(record: TrialRecord) -> list[tuple[str, float, int]]:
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
