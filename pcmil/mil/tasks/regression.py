"""A measurement. The model's output is in standard deviations of the training labels."""

from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from pcmil.cohort.entry import Slide
from pcmil.cohort.labels import number
from pcmil.evaluation.calibration import Calibration
from pcmil.evaluation.metrics import Sampled
from pcmil.evaluation.regression import regression_metrics
from pcmil.mil.tasks.base import Readout, Task

if TYPE_CHECKING:
    import torch


class Regression(Task):
    headlines = ("r2", "spearman", "mae")
    metrics = ("r2", "pearson", "spearman", "mae", "rmse", "loss")
    needs = "two different labels"

    name: Literal["regression"] = "regression"
    centre: float = 0.0
    spread: float = 1.0

    def fitted(self, labels: np.ndarray) -> Self:
        update = {"centre": float(labels.mean()), "spread": float(labels.std())}
        return self.model_copy(update=update)

    def label(self, slide: Slide) -> float:
        return number(str(slide.label), "label")

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.quantile(labels, [0.25, 0.5, 0.75]), labels)

    def tally(self, labels: np.ndarray) -> dict[str, int]:
        return {"slides": len(labels)}

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return (labels[:, None] - self.centre) / self.spread

    def loss(self, logits: "torch.Tensor", target: "torch.Tensor") -> "torch.Tensor":
        return (logits - target).square().sum()

    def sampled(self, labels: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> Sampled:
        scores = regression_metrics(labels, self.centre + self.spread * logits[:, 0], weights)
        return scores | {"loss": (scores["rmse"] / self.spread) ** 2}

    def patient(self, labels: np.ndarray, logits: np.ndarray) -> tuple[float, np.ndarray]:
        return labels.mean(), logits.mean(axis=0)

    def readout(self, logits: np.ndarray, calibration: Calibration) -> Readout:
        return {"value": self.centre + self.spread * logits[:, 0]}
