"""Cancer or not, with one logit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from pcmil.cohort.entry import Slide
from pcmil.cohort.labels import binary_label, label_problems
from pcmil.cohort.problems import Problem
from pcmil.evaluation.binary import binary_metrics
from pcmil.evaluation.calibration import Calibration
from pcmil.evaluation.metrics import Sampled
from pcmil.grid import CONTEXTS
from pcmil.mil.tasks.base import Readout, Task

if TYPE_CHECKING:
    import torch


class Binary(Task):
    headlines = ("balanced_accuracy", "specificity_at_98", "auc")
    metrics = (*headlines, "macro_f1", "sensitivity", "specificity", "loss")
    calibrated = (
        *("calibrated_balanced_accuracy", "specificity_at_val_98", "sensitivity_at_val_98"),
        *("ece", "calibrated_ece", "brier", "calibrated_brier"),
    )
    needs = "both classes"
    has_regions = True

    name: Literal["binary"] = "binary"
    classes: tuple[str, ...] = ("non-cancer", "cancer")

    @property
    def contexts(self) -> tuple[str, ...]:
        return CONTEXTS

    def label(self, slide: Slide) -> float:
        return int(binary_label(slide.label) == 1)

    def problems(self, slides: Sequence[Slide]) -> list[Problem]:
        return label_problems(slides)

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, None]

    def loss(self, logits: "torch.Tensor", target: "torch.Tensor") -> "torch.Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(logits, target)

    def sampled(self, labels: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> Sampled:
        return binary_metrics(labels, logits[:, 0], weights)

    def patient(self, labels: np.ndarray, logits: np.ndarray) -> tuple[float, np.ndarray]:
        """Cancer on any slide is cancer."""
        return labels.max(), logits.max(axis=0)

    def readout(self, logits: np.ndarray, calibration: Calibration) -> Readout:
        return {
            "probability": calibration.chances(logits)[:, 1],
            "threshold": calibration.chances(np.full_like(logits, calibration.threshold))[:, 1],
            "logit": logits[:, 0],
        }

    def decided(self, readout: Readout) -> Readout:
        called = readout["probability"] >= readout["threshold"]
        return readout | {"decision": np.where(called, "cancer", "benign"), "called": called}
