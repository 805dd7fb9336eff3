"""Several classes in no order, such as subtypes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from pcmil.cohort.entry import Slide
from pcmil.cohort.labels import class_name, missing_labels
from pcmil.cohort.problems import refuse_errors
from pcmil.errors import CohortError, listing
from pcmil.evaluation.calibration import Calibration
from pcmil.evaluation.metrics import Sampled
from pcmil.evaluation.multiclass import class_metrics, log_softmax
from pcmil.mil.tasks.base import Readout, Task

if TYPE_CHECKING:
    import torch

    from pcmil.mil.settings import TrainSettings

MAX_CLASSES = 200


class Classes(Task):
    """A softmax over `classes`."""

    calibrated = ("ece", "calibrated_ece", "brier", "calibrated_brier")
    needs = "two classes"

    @staticmethod
    def spelt(label: str) -> str:
        return class_name(label)

    @classmethod
    def names_in(cls, slides: Sequence[Slide]) -> list[str]:
        refuse_errors(missing_labels(slides))
        names = sorted(set(map(cls.spelt, {str(slide.label) for slide in slides})))
        if not 2 <= len(names) <= MAX_CLASSES:
            raise CohortError(
                f"The labels are {listing(names)}, and there must be 2 to {MAX_CLASSES} kinds. "
                "Check the `label` column; for a measurement, set task=regression."
            )
        return names

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def label(self, slide: Slide) -> float:
        name = self.spelt(str(slide.label))
        if name not in self.classes:
            raise CohortError(
                f"its label {name[:80]!r} is none of {listing(self.classes, 20)}. Correct it, or "
                "leave the slide out."
            )
        return self.classes.index(name)

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return np.eye(self.outputs)[labels.astype(int)]

    def loss(self, logits: "torch.Tensor", target: "torch.Tensor") -> "torch.Tensor":
        return -(logits.log_softmax(dim=-1) * target).sum()

    def sampled(self, labels: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> Sampled:
        return class_metrics(labels, logits, weights)

    def readout(self, logits: np.ndarray, calibration: Calibration) -> Readout:
        return {
            f"p_{c}": p for c, p in zip(self.classes, calibration.chances(logits).T, strict=True)
        }

    def decided(self, readout: Readout) -> Readout:
        likeliest = np.argmax([readout[f"p_{name}"] for name in self.classes], axis=0)
        return {"decision": np.array(self.classes)[likeliest]} | readout


class Multiclass(Classes):
    headlines = ("macro_f1", "auc", "loss")
    metrics = ("macro_f1", "balanced_accuracy", "auc", "loss")

    name: Literal["multiclass"] = "multiclass"

    @classmethod
    def of(cls, slides: Sequence[Slide], settings: "TrainSettings") -> Self:
        return cls(classes=tuple(cls.names_in(slides)))

    def patient(self, labels: np.ndarray, logits: np.ndarray) -> tuple[float, np.ndarray] | None:
        """The mean probabilities. A patient whose slides differ in class has no one label."""
        pooled = np.logaddexp.reduce(log_softmax(logits), axis=0)
        return None if np.ptp(labels) else (labels[0], pooled)
