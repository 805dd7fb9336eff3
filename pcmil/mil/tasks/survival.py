"""Time to an event, as one hazard for each interval. A censored time's label is negative."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from pcmil.cohort.entry import Slide
from pcmil.cohort.follow_up import follow_up
from pcmil.cohort.problems import Problem
from pcmil.errors import listing
from pcmil.evaluation.calibration import Calibration
from pcmil.evaluation.metrics import Sampled, average
from pcmil.evaluation.survival import c_index
from pcmil.mil.tasks.base import Readout, Task

if TYPE_CHECKING:
    import torch

    from pcmil.mil.settings import TrainSettings


class Survival(Task):
    headlines = metrics = ("c_index", "loss")
    needs = "an event that someone outlives"

    name: Literal["survival"] = "survival"
    bins: int = 4
    edges: tuple[float, ...] = ()  # between the intervals, each of which includes its end

    @classmethod
    def of(cls, slides: Sequence[Slide], settings: "TrainSettings") -> Self:
        return cls(bins=settings.survival_bins)

    def fitted(self, labels: np.ndarray) -> Self:
        edges = np.quantile(labels[labels > 0], np.arange(1, self.bins) / self.bins)
        return self.model_copy(update={"edges": tuple(edges.tolist())})

    @property
    def outputs(self) -> int:
        return self.bins

    @property
    def contexts(self) -> tuple[str, ...]:
        return ("patient",)

    def label(self, slide: Slide) -> float:
        time, had_event = follow_up(slide)
        return time if had_event else -time

    def problems(self, slides: Sequence[Slide]) -> list[Problem]:
        if problems := list(self._unreadable(slides)):
            return problems
        if len(units := sorted({f"{s.time_unit}s" for s in slides if s.time_unit})) > 1:
            return [Problem(None, f"Times are in {' and '.join(units)}. Convert them to one.")]
        outcomes = defaultdict(set)
        for slide in slides:
            outcomes[slide.patient].add(self.label(slide))
        torn = dict.fromkeys(s.patient_id for s in slides if len(outcomes[s.patient]) > 1)
        message = f"The slides of {listing(torn)} differ in `time` or `event`. Give a patient one."
        return [Problem(None, message)] if torn else []

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return (labels > 0).astype(int)

    def tally(self, labels: np.ndarray) -> dict[str, int]:
        return {"censored": int((labels < 0).sum()), "events": int((labels > 0).sum())}

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """(bags, 2, bins): the interval of the event, and the intervals at risk."""
        last, bins = np.searchsorted(self.edges, np.abs(labels))[:, None], np.arange(self.bins)
        return np.stack([(bins == last) & (labels > 0)[:, None], bins <= last], axis=1)

    def loss(self, logits: "torch.Tensor", target: "torch.Tensor") -> "torch.Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(logits, target[0], target[1], reduction="sum")

    def sampled(self, labels: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> Sampled:
        happened, at_risk = self.targets(labels).swapaxes(0, 1)
        losses = (np.logaddexp(0, np.where(happened, -logits, logits)) * at_risk).sum(axis=1)
        return {
            "c_index": c_index(np.abs(labels), labels > 0, _risk(logits), weights),
            "loss": average(losses, weights),
        }

    def patient(self, labels: np.ndarray, logits: np.ndarray) -> tuple[float, np.ndarray]:
        """The hazards of the slides' mean survival curve, whose risk is their mean risk."""
        survived = _log_survival(logits)
        ended = np.logaddexp.reduce(survived + logits, axis=0)
        return labels[0], ended - np.logaddexp.reduce(survived, axis=0)

    def readout(self, logits: np.ndarray, calibration: Calibration) -> Readout:
        curve = zip(self.edges, np.exp(_log_survival(logits)).T, strict=False)
        return {"risk": _risk(logits)} | {f"survival_past_{time:g}": p for time, p in curve}


def _log_survival(logits: np.ndarray) -> np.ndarray:
    return -np.logaddexp(0, logits).cumsum(axis=-1)


def _risk(logits: np.ndarray) -> np.ndarray:
    return -np.exp(_log_survival(logits)).sum(axis=-1)
