"""Shards, decoded once into one memory map that every epoch and every trial shares."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pcmil.errors import StoreError
from pcmil.features.store import Store
from pcmil.storage import writing


@dataclass(frozen=True)
class FeatureBank:
    path: Path
    width: int
    spans: dict[str, slice]
    sums: dict[str, np.ndarray]  # of each slide's features, with the sum of all squares last

    @classmethod
    def build(cls, store: Store, slide_ids: Sequence[str], path: Path) -> "FeatureBank":
        width, spans, sums, rows = store.recipe.width, {}, {}, 0
        size = 2 * width * sum(store.info(name).tiles for name in slide_ids)
        path.parent.mkdir(parents=True, exist_ok=True)
        if size > shutil.disk_usage(path.parent).free:
            raise StoreError(
                f"Training needs {size / 1e9:,.1f} GB of scratch space in {path.parent}. Free "
                "some, or put that folder on a larger disk: it is in the run folder, or with S3 "
                "or a cluster in PCMIL_SCRATCH."
            )
        with writing(path, durable=False) as file:
            for slide_id in slide_ids:
                features = store.read(slide_id).features
                file.write(features.data)
                spans[slide_id], sums[slide_id] = slice(rows, rows + len(features)), _sums(features)
                rows += len(features)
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
        return {key: value for key, value in vars(self).items() if key != "_rows"}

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
