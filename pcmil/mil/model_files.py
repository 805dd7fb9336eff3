"""A model's folder, as far as it can be read without torch."""

from pathlib import Path
from typing import Any

import safetensors.numpy

from pcmil.cohort.entry import Slide
from pcmil.errors import StoreError
from pcmil.evaluation.calibration import Calibration
from pcmil.mil.tasks.base import Task
from pcmil.mil.tasks.registry import TASKS
from pcmil.storage import fingerprint, read_versioned, sha256_of

FORMAT = 1
WEIGHTS_FILE, RECORD_FILE = "model.safetensors", "model.json"
PREDICTORS = "predictors/"  # starts the names of the weights that derive its features


def read_model_record(folder: Path) -> dict[str, Any]:
    """The record, once the weights beside it are known to be the ones that it describes."""
    if not ((folder / RECORD_FILE).is_file() and (folder / WEIGHTS_FILE).is_file()):
        raise StoreError(f"{folder} holds no model. Give a finished run's folder.")
    record = read_versioned(folder / RECORD_FILE, FORMAT)
    if sha256_of([folder / WEIGHTS_FILE]) != record["weights_sha256"]:
        raise StoreError(
            f"{folder / WEIGHTS_FILE} is not the file that {RECORD_FILE} describes. Copy the "
            "model again, or repeat the command that made it."
        )
    return record


def predictors_of_model(folder: Path) -> bytes:
    tensors = safetensors.numpy.load((folder / WEIGHTS_FILE).read_bytes())
    return safetensors.numpy.save({k: v for k, v in tensors.items() if k.startswith(PREDICTORS)})


def task_of(record: dict[str, Any]) -> Task:
    return TASKS[record["task"]["name"]].model_validate(record["task"])


def calibration_of(record: dict[str, Any]) -> dict[str, Calibration]:
    return {context: Calibration(**values) for context, values in record["calibration"].items()}


def marks_of(slide: Slide, identity: str) -> tuple[str, str]:
    """How a model remembers a patient and a slide file without holding their names."""
    return fingerprint("patient", slide.patient), fingerprint("file", identity)
