"""What one model, or the mean of several, says about a slide that has no label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pcmil.errors import SlideError
from pcmil.features.shard import Shard
from pcmil.grid import Lattice
from pcmil.mil.model import Model
from pcmil.mil.tasks.base import Readout

AREA_CONTEXT = "1mm"


@dataclass(frozen=True)
class RegionReadout:
    cells: np.ndarray  # (regions, 2): column and row
    tiles: np.ndarray  # how many each holds
    values: Readout


@dataclass(frozen=True)
class SlidePrediction:
    values: dict[str, Any]  # the cells of its row in predictions.csv
    regions: dict[str, RegionReadout]
    attention: np.ndarray


def cancer_mm2(regions: Mapping[str, RegionReadout], lattice: Lattice) -> dict[str, float]:
    """The column of that name, for a model that calls regions."""
    if not ((finest := regions.get(AREA_CONTEXT)) and "called" in finest.values):
        return {}
    tiles = int(finest.tiles[finest.values["called"]].sum())
    return {"cancer_mm2": tiles * lattice.area_um2 / 1e6}


class Ensemble:
    """Means are of calibrated probabilities and of thresholds, so one model is as it was scored."""

    def __init__(self, folders: Sequence[Path], device: str) -> None:
        self._folders, self._device = folders, device

    @cached_property
    def models(self) -> list[Model]:
        models = [Model.load(folder) for folder in self._folders]
        for model in models:
            model.network.to(self._device)
        return models

    def predict(self, shard: Shard) -> SlidePrediction:
        if not shard.info.tiles:
            return SlidePrediction({"decision": "no tissue"}, {}, np.empty(0))
        with torch.inference_mode():
            outputs = [model.network.eval()(shard.features) for model in self.models]
        logits = [each[None].double().cpu().numpy() for each, _ in outputs]
        values = {name: each.item() for name, each in self._mean(logits, "slide").items()}
        contexts = [c for c in self.models[0].task.contexts[1:] if self._all_score(c)]
        scored = [model.regions(shard, contexts) for model in self.models]
        regions = {
            c: RegionReadout(r.cells, r.tiles, self._mean([each[c].logits for each in scored], c))
            for c, r in scored[0].items()
        }
        values |= cancer_mm2(regions, shard.info.lattice)
        values.pop("called", None)
        attention = torch.stack([each for _, each in outputs]).float().mean(dim=0).cpu().numpy()
        return SlidePrediction(values, regions, attention)

    def _all_score(self, context: str) -> bool:
        return all(context in model.task.contexts for model in self.models)

    def _mean(self, logits: Sequence[np.ndarray], context: str) -> Readout:
        if not all(np.isfinite(each).all() for each in logits):
            raise SlideError("The model's output is not finite. Check this slide's features.")
        readouts = [
            model.task.readout(own, model.calibration_of(context))
            for model, own in zip(self.models, logits, strict=True)
        ]
        # Folds of a survival model have their own intervals, and then share only the risk.
        shared = [name for name in readouts[0] if all(name in each for each in readouts)]
        means = {name: np.mean([each[name] for each in readouts], axis=0) for name in shared}
        return self.models[0].task.decided(means)
