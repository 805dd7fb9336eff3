"""A folder's place in MLflow: a parent run, and a child for each of its parts.

Only the driver writes. The folder is the record, so a failure here is a warning, and running the
command again fills in what is missing.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from pcmil.cluster.mlflow_setup import (
    configure_mlflow,
    database_file,
    experiment_name,
    tracking_uri,
)
from pcmil.cluster.session import loading_libraries
from pcmil.errors import StorageError, reason_for
from pcmil.reports.console import warn
from pcmil.storage import fingerprint, staged, stamp, write_bytes

MAX_NOTE_CHARACTERS = 8000
RUNS_A_PAGE = 100  # each comes with all its metrics
_NOTE = ".mirrored"

Point = tuple[str, float, int]  # a metric, its value and its step


def is_known_mirrored(folder: Path, state: str) -> bool:
    """Whether a database on a disk is as it was when it got `state`. MLflow is slow to import."""
    with suppress(OSError):
        return (folder / _NOTE).read_bytes().decode() == _mirrored(folder, state)
    return False


def note_mirrored(folder: Path, state: str) -> None:
    with suppress(OSError, StorageError):
        if mark := _mirrored(folder, state):
            write_bytes(folder / _NOTE, mark.encode(), durable=False)


def _mirrored(folder: Path, state: str) -> str | None:
    database = database_file()
    places = str(folder), str(database), experiment_name()
    return fingerprint(places, stamp([database]), state) if database else None


class Tracker:
    def __init__(self, folder: Path, title: str, data: str) -> None:
        """Other `data` in the same folder is another run, whose children are not to be compared."""
        self._path, self.is_up = folder, True
        self.logged: set[str] = set()
        with self.attempt():
            self._connect()
            self._find_runs(title, fingerprint(str(folder), data))

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.is_up = False
            warn(
                f"MLflow could not be written to ({reason_for(error)[:200]}). Results are safe in "
                f"{self._path}; run this command again to mirror them."
            )

    def log_child(
        self,
        child: str,
        name: str,
        tags: Mapping[str, str],
        points: list[Point],
        params: Mapping[str, object],
    ) -> None:
        run = self._create(name, {"mlflow.parentRunId": self.parent, "pcmil.trial": child, **tags})
        self.log(run, points, params)
        self.client.set_terminated(run)
        self.logged.add(child)

    def has_state(self, state: str) -> bool:
        return self.client.get_run(self.parent).data.tags.get("pcmil.state") == state

    def conclude(self, state: str, note: str, is_whole: bool) -> None:
        client, run = self.client, self.parent
        client.log_text(run, note, "table.md")
        client.set_tag(run, "mlflow.note.content", note[:MAX_NOTE_CHARACTERS])
        client.set_terminated(run, "FINISHED" if is_whole else "FAILED")
        client.set_tag(run, "pcmil.state", state)

    def log_file(self, name: str) -> None:
        """Under the same path as in the folder."""
        with staged([self._path / name], wait=False) as copy:
            self.client.log_artifact(self.parent, str(copy), name.rpartition("/")[0] or None)

    def log(self, run: str, points: list[Point], params: Mapping[str, object]) -> None:
        from mlflow.entities import Metric, Param

        now = round(time.time() * 1000)
        self.client.log_batch(
            run,
            metrics=[Metric(name, value, now, step) for name, value, step in points],
            params=[Param(key, str(value)) for key, value in params.items()],
        )

    @loading_libraries()
    def _connect(self) -> None:
        configure_mlflow()
        from mlflow import MlflowClient

        if database := database_file():
            with FileLock(f"{database}.lock"):  # MLflow creates its tables without one
                self.client = MlflowClient(f"sqlite:///{database}")
                self._experiment = self._find_experiment((database.parent / "mlartifacts").as_uri())
        else:
            self.client = MlflowClient(tracking_uri())
            self._experiment = self._find_experiment(None)

    def _find_runs(self, title: str, key: str) -> None:
        parent = next(self._search(f"tags.`pcmil.run` = '{key}'"), None)
        tags = {"pcmil.run": key, "pcmil.folder": str(self._path)}
        self.parent: str = parent.info.run_id if parent else self._create(title, tags)
        cut_short = []
        for child in self._search(f"tags.`mlflow.parentRunId` = '{self.parent}'"):
            if child.info.status == "FINISHED":
                self.logged.add(child.data.tags.get("pcmil.trial"))
            elif "pcmil.trial" in child.data.tags:  # we were killed while logging it
                cut_short.append(child.info.run_id)
        for run in cut_short:  # only now, or the later pages would shift
            self.client.delete_run(run)

    def _find_experiment(self, artifacts: str | None) -> str:
        name = experiment_name()
        if found := self.client.get_experiment_by_name(name):
            return found.experiment_id
        # Tells MLflow's UI that these are training runs, and no language model's traces.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        return self.client.create_experiment(name, artifacts, tags)

    def _search(self, condition: str) -> Iterator[Any]:
        token = None
        while True:
            page = self.client.search_runs(
                [self._experiment], condition, max_results=RUNS_A_PAGE, page_token=token
            )
            yield from page
            if not (token := page.token):
                return

    def _create(self, name: str, tags: Mapping[str, str]) -> str:
        return self.client.create_run(self._experiment, tags=dict(tags), run_name=name).info.run_id
