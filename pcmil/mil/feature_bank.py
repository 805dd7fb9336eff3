"""Shards, decoded once into one memory map that every epoch and every trial shares."""

import os
import shutil
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pcmil.errors import StoreError
from pcmil.features.store import Store
from pcmil.storage import writing

DECODERS = 8  # each holds a slide; more would only wait to write


@dataclass(frozen=True)
class FeatureBank:
    path: Path
    width: int
    spans: dict[str, slice]
    sums: dict[str, np.ndarray]  # of each slide's features, with the sum of all squares last
    token: str = field(default_factory=lambda: uuid.uuid4().hex)  # a path may be used again
    is_original: bool = True

    @classmethod
    def build(cls, store: Store, slide_ids: Sequence[str], path: Path) -> "FeatureBank":
        width = store.recipe.width
        ends = [0, *accumulate(store.info(name).tiles for name in slide_ids)]
        spans = {name: slice(*pair) for name, pair in zip(slide_ids, pairwise(ends), strict=True)}
        size, writer = 2 * width * ends[-1], threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        if size > shutil.disk_usage(path.parent).free:
            raise StoreError(
                f"Training needs {size / 1e9:,.1f} GB of scratch space in {path.parent}. Free "
                "some, or put that folder on a larger disk: it is in the run folder, or with S3 "
                "or a cluster in PCMIL_SCRATCH."
            )

        def decode(slide_id: str) -> np.ndarray:
            features = store.read(slide_id).features
            with writer:
                file.seek(2 * width * spans[slide_id].start)
                file.write(features.data)
            return _sums(features)

        decoders = min(DECODERS, os.cpu_count() or 1)
        with writing(path, durable=False) as file, ThreadPoolExecutor(decoders) as threads:
            sums = dict(zip(slide_ids, threads.map(decode, slide_ids), strict=True))
        return cls(path, width, spans, sums)

    def statistics(self, slide_ids: Sequence[str]) -> tuple[np.ndarray, float]:
        """These slides' mean tile, and their tiles' SD about it over all dimensions."""
        tiles = sum(self.spans[name].stop - self.spans[name].start for name in slide_ids)
        means = np.sum([self.sums[name] for name in slide_ids], axis=0) / tiles
        variance = means[-1] / self.width - np.square(means[:-1]).mean()
        return means[:-1].astype(np.float32), float(max(variance, 1e-12) ** 0.5)

    def __getitem__(self, slide_id: str) -> np.ndarray:
        return self._rows[self.spans[slide_id]]

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets the path and maps the file itself."""
        state = {key: value for key, value in vars(self).items() if key != "_rows"}
        return state | {"is_original": False}

    @cached_property
    def _rows(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, np.float16, "r")).reshape(-1, self.width)


def _sums(features: np.ndarray) -> np.ndarray:
    sums = np.zeros(features.shape[1] + 1)
    for piece in torch.tensor(features).split(1024):
        values = piece.double()
        sums[:-1] += values.sum(dim=0).numpy()
        sums[-1] += values.square_().sum(dim=1).numpy().sum()
    return sums
