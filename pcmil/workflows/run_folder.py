"""A run folder: the record of a sweep or of one training run. docs/formats.md describes it."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import StringConstraints

from pcmil.cohort.entry import Slide, parse_split
from pcmil.cohort.folds import Fold
from pcmil.cohort.tables import read_table
from pcmil.errors import PcmilError, StoreError
from pcmil.evaluation.metrics import Scores
from pcmil.mil.model_files import read_model_record
from pcmil.mil.settings import TrainSettings
from pcmil.mil.tasks.registry import AnyTask
from pcmil.reports.spreadsheets import unquoted, write_csv
from pcmil.settings import Settings
from pcmil.storage import (
    PathLike,
    fingerprint,
    is_remote,
    location,
    node_folder,
    read_versioned,
    remove_tree,
    write_bytes,
    write_json,
)
from pcmil.workflows.search_settings import SearchSettings

FORMAT = 1
CURVE_FILE, NEXT_FILE = "annotation_curve.csv", "annotate_next.csv"
TABLES = (
    "results.csv",
    "results_by_patient.csv",
    "results_by_dataset.csv",
    "bags.csv",
    CURVE_FILE,
    NEXT_FILE,
)
FOLDS_FILE = "folds.csv"
REPORT_FILE, REPORT_RECORD, EXPORTS = "report.html", "report.json", "tables"
PREDICTIONS_FILE = "predictions.parquet"

# A search's finalists are confirmed beside slide-only, a mere baseline if it is out of bounds.
Stage = Literal["grid", "search", "final", "baseline"]
StoredScores = dict[str, dict[str, float | None]]  # by context, then metric; None is undefined


class Trial(Settings):
    id: str
    name: str | None
    settings: TrainSettings
    stage: Stage = "grid"


class RunRecord(Settings):
    format: int = FORMAT
    title: str
    data: str  # a fingerprint of the features, labels, splits and annotations
    task: AnyTask
    encoders: dict[str, str]  # by the settings' `store_key`, or "" for the command's STORE
    mse: dict[str, float] = {}  # by the same, of inputs that predict the teacher's mean
    held_out: list[list[str]]  # for each fold, if they hold out datasets or sites
    trials: list[Trial]
    not_run: dict[str, str]  # the reason, by name
    warnings: list[str]
    search: SearchSettings | None = None

    @property
    def compared(self) -> list[Trial]:
        """Those that are tested."""
        return [trial for trial in self.trials if trial.stage != "search"]

    @cached_property
    def varied(self) -> list[str]:
        if self.search:
            return list(self.search.settings)
        settings = [vars(trial.settings) for trial in self.trials]
        values = {key: {each[key] for each in settings} for key in TrainSettings.model_fields}
        values["backbone_weights"].discard(None)  # only one backbone has any
        return [key for key in values if len(values[key]) > 1]

    def label(self, trial: Trial) -> str:
        """What tells a trial from the others."""
        keys = dict.fromkeys(["alpha", *self.varied, "seed"])
        values = [f"{key}={getattr(trial.settings, key)}" for key in keys]
        return " ".join([trial.name, *values] if trial.name else values)


class EpochRecord(Settings):
    train_loss: float
    val: StoredScores
    best: int  # the best epoch so far


class TrialRecord(Settings):
    format: int = FORMAT
    pruned: bool
    mix: dict[str, dict[str, int]]
    scores: dict[str, StoredScores]  # by split
    scores_by_dataset: dict[str, dict[str, StoredScores]]  # by split, then dataset
    epochs: list[EpochRecord]

    @property
    def best_epoch(self) -> int:
        return self.epochs[-1].best

    @property
    def annotated(self) -> int:
        """The training slides whose annotations were learnt from."""
        return sum(counts["slides"] for context, counts in self.mix.items() if context != "slide")

    def best_by(self, epoch: int) -> dict[str, Scores]:
        """The validation scores of the model that stopping after `epoch` would have kept."""
        return from_stored(self.epochs[self.epochs[:epoch][-1].best - 1].val)


# What report.json lists gets deleted, so it can name nothing but a report's files.
_ReportPath = Annotated[str, StringConstraints(pattern=rf"^({REPORT_FILE}|{EXPORTS}/\w+\.\w+)$")]


class ReportRecord(Settings):
    format: int = FORMAT
    source: str  # a fingerprint of what it was made from
    verdict: list[str]
    files: dict[_ReportPath, str]  # the SHA-256 of each


def to_stored(scores: dict[str, Scores]) -> StoredScores:
    return {
        c: {m: None if math.isnan(v) else v for m, v in row.items()} for c, row in scores.items()
    }


def from_stored(scores: StoredScores) -> dict[str, Scores]:
    return {
        c: {m: math.nan if v is None else v for m, v in row.items()} for c, row in scores.items()
    }


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = location(path)
        self.record_path = self.path / "run.json"
        self.split_path = self.path / "split.csv"
        self.trials = self.path / "trials"
        self.best = self.path / "best"
        self.interrupted = self.path / ".interrupted"
        self.cache = self.path / ".mask-coverage"

    @property
    def scratch(self) -> Path:
        """Always on a disk."""
        return self.node_scratch if is_remote(self.path) else self.path / ".scratch"

    @property
    def node_scratch(self) -> Path:
        """On the own disk of whichever machine asks."""
        return node_folder("runs") / fingerprint(str(self.path))

    def require_ours(self) -> None:
        """Never write over results that something else made."""
        if self.record_path.exists():
            self.record()
            return
        report = (REPORT_FILE, REPORT_RECORD, EXPORTS)
        for name in (*TABLES, *report, FOLDS_FILE, self.split_path.name, self.best.name):
            if (self.path / name).exists():
                raise StoreError(
                    f"{self.path} holds {name} but is no pcmil run folder. Choose another folder."
                )

    def record(self) -> RunRecord:
        if not self.record_path.is_file():
            raise StoreError(f"{self.path} is no run folder. Give the OUT of `sweep` or `train`.")
        return RunRecord.parse(read_versioned(self.record_path, FORMAT), str(self.record_path))

    def plan(self, record: RunRecord) -> None:
        if self.record_path.exists() and self.record().trials != record.trials:
            # They would pass for this plan's until it ends. Their trials can give them again.
            remove_tree(self.best)
            for name in TABLES:
                (self.path / name).unlink(missing_ok=True)
            self._remove_report()
        write_json(self.record_path, record.model_dump())

    def report(self) -> ReportRecord | None:
        try:
            return ReportRecord.model_validate(read_versioned(self.path / REPORT_RECORD, FORMAT))
        except (PcmilError, ValueError, OSError):
            return None

    def replace_report(
        self, source: str, verdict: list[str], files: Mapping[str, bytes]
    ) -> ReportRecord:
        self._remove_report()
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        record = ReportRecord(source=source, verdict=verdict, files=hashes)
        # First, so that a kill leaves no file that is not listed.
        write_json(self.path / REPORT_RECORD, record.model_dump())
        for name, content in files.items():
            write_bytes(self.path / name, content)
        return record

    def write_splits(self, slides: Sequence[Slide], folds: Mapping[int | None, Fold]) -> None:
        (self.path / FOLDS_FILE).unlink(missing_ok=True)
        patients = {slide.slide_id: slide.patient_id for slide in slides}
        if None not in folds:
            listed = [
                (i, patients[i], n, split) for n in folds for i, split in folds[n].splits.items()
            ]
            columns = ["slide_id", "patient_id", "fold", "split"]
            write_csv(self.path / FOLDS_FILE, pd.DataFrame(sorted(listed), columns=columns))
            return
        # Slides that have left the cohort stay listed, to keep their split if they return.
        rows = self._split_rows() | {i: (patients[i], s) for i, s in folds[None].splits.items()}
        table = [(slide_id, *rest) for slide_id, rest in sorted(rows.items())]
        write_csv(self.split_path, pd.DataFrame(table, columns=["slide_id", "patient_id", "split"]))

    def earlier_splits(self) -> dict[str, str]:
        """By patient."""
        return {
            patient.casefold(): split for patient, split in self._split_rows().values() if split
        }

    def splits(self) -> dict[str, str]:
        """By slide. Empty if this is no run folder."""
        rows = self._split_rows() if self.record_path.exists() else {}
        return {slide_id: split for slide_id, (_, split) in rows.items()}

    def finished(self, trial: Trial) -> TrialRecord | None:
        folder = self.trials / trial.id
        try:
            read_model_record(folder)
            return TrialRecord.model_validate(read_versioned(folder / "trial.json", FORMAT))
        except (StoreError, ValueError, OSError):
            return None

    def finish(self, trial: Trial, record: TrialRecord) -> None:
        """A trial's last write, which marks it as done."""
        write_json(self.trials / trial.id / "trial.json", record.model_dump())

    def resume_path(self, trial: Trial) -> Path:
        return self.interrupted / trial.id

    def forget_interruptions(self, finished: Iterable[Trial]) -> None:
        """A trial removes its own file, unless it is killed just before."""
        for path in set(self.interrupted.glob("*")) & set(map(self.resume_path, finished)):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self.interrupted.rmdir()

    def _remove_report(self) -> None:
        """Files that the user put among the tables stay."""
        record = self.report()
        for name in (REPORT_FILE, *(record.files if record else ()), REPORT_RECORD):
            (self.path / name).unlink(missing_ok=True)

    def _split_rows(self) -> dict[str, tuple[str, Any]]:
        if not self.split_path.exists():
            return {}
        table = read_table(self.split_path, ["slide_id"])
        if not {"patient_id", "split"} <= set(table.columns):
            raise StoreError(f"{self.split_path} lacks `patient_id` or `split`. Restore them.")
        return {
            unquoted(row["slide_id"]): (unquoted(row["patient_id"]), parse_split(row["split"]))
            for _, row in table.rows
        }
