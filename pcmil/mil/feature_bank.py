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
    mean: np.ndarray  # of the training tiles
    sd: float  # of the training tiles about that mean, over all dimensions

    @classmethod
    def build(
        cls, store: Store, training: Sequence[str], others: Sequence[str], path: Path
    ) -> "FeatureBank":
        width, spans, rows = store.recipe.width, {}, 0
        size = 2 * width * sum(store.info(name).tiles for name in (*training, *others))
        path.parent.mkdir(parents=True, exist_ok=True)
        if size > shutil.disk_usage(path.parent).free:
            raise StoreError(
                f"Training needs {size / 1e9:,.1f} GB of scratch space in {path.parent}. Free "
                "some, or give a run folder on a larger disk."
            )
        total, squares, counted = torch.zeros(width, dtype=torch.float64), 0.0, 0
        with writing(path, durable=False) as file:
            for position, slide_id in enumerate([*training, *others]):
                features = store.read(slide_id).features
                file.write(features.data)
                spans[slide_id] = slice(rows, rows + len(features))
                rows += len(features)
                if position < len(training):
                    for piece in torch.tensor(features).split(1024):
                        values = piece.double()
                        total += values.sum(dim=0)
                        squares += float(values.square_().sum(dim=1).numpy().sum())
                    counted = rows
        mean = total.numpy() / counted
        variance = squares / (counted * width) - float(np.square(mean).mean())
        return cls(path, width, spans, mean.astype(np.float32), max(variance, 1e-12) ** 0.5)

    def __getitem__(self, slide_id: str) -> np.ndarray:
        return self._rows[self.spans[slide_id]]

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets the path and maps the file itself."""
        return {key: value for key, value in vars(self).items() if key != "_rows"}

    @cached_property
    def _rows(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, np.float16, "r")).reshape(-1, self.width)
