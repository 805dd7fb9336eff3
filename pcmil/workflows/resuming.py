"""Where a long trial stands, so that it can go on after a kill. docs/formats.md has the format."""

import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import safetensors.torch
import torch

from pcmil.errors import DiskFullError
from pcmil.mil.training import Progress
from pcmil.storage import write_bytes
from pcmil.workflows.run_folder import EpochRecord

FORMAT = 1
SECONDS_AT_STAKE = 5.0  # less work than this is not worth a file
MOST_TIME_SAVING = 0.05  # as a share of the work, however slow the storage is
_GROUPS = ("weights", "best_weights", "moments")
_DIGEST_BYTES = hashlib.sha256().digest_size


class ResumePoint:
    """The file is named after its trial's id, which changes with the settings and the data."""

    def __init__(self, path: Path, device: str) -> None:
        self._path, self._device = path, device
        self._due = time.monotonic() + SECONDS_AT_STAKE

    def load(self) -> tuple[Progress | None, list[EpochRecord]]:
        """Nothing if it is damaged or of another origin, since starting again is always right."""
        try:
            content = self._path.read_bytes()
        except FileNotFoundError:
            return None, []
        digest, body = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest != self._digest(body):
            return None, []
        tensors = safetensors.torch.load(body)
        record = json.loads(tensors.pop("record").numpy().tobytes())
        groups: dict[str, dict[str, torch.Tensor]] = {group: {} for group in _GROUPS}
        for key, tensor in tensors.items():
            group, _, name = key.partition("/")
            groups[group][name] = tensor
        curves = [EpochRecord.model_validate(each) for each in record.pop("curves")]
        return Progress(**record | groups), curves

    def save_if_due(self, progress: Progress, curves: Sequence[EpochRecord]) -> None:
        if (start := time.monotonic()) < self._due:
            return
        record = {key: value for key, value in vars(progress).items() if key not in _GROUPS}
        text = json.dumps(record | {"curves": [each.model_dump() for each in curves]})
        tensors = {
            f"{group}/{name}": tensor.to("cpu", copy=True).contiguous()
            for group in _GROUPS
            for name, tensor in getattr(progress, group).items()
        }
        tensors["record"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        body = safetensors.torch.save(tensors)
        with suppress(DiskFullError):  # the model is a quarter of this, and may still fit
            write_bytes(self._path, self._digest(body) + body)
        now = time.monotonic()
        self._due = now + max(SECONDS_AT_STAKE, (now - start) / MOST_TIME_SAVING)

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    def _digest(self, body: bytes) -> bytes:
        """It covers all that would make the later epochs differ from an unbroken run's."""
        origin = [FORMAT, self._path.name, self._device, version("pcmil"), torch.__version__]
        digest = hashlib.sha256(json.dumps(origin).encode())
        digest.update(body)
        return digest.digest()
