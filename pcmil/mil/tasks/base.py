"""What every task provides. A bag's label is one number, and its logits are a row."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from pcmil.cohort.entry import Slide
from pcmil.cohort.labels import missing_labels
from pcmil.cohort.problems import Problem
from pcmil.errors import CohortError
from pcmil.evaluation.calibration import Calibration
from pcmil.evaluation.metrics import Sampled, Scores
from pcmil.settings import Settings

if TYPE_CHECKING:
    import torch

    from pcmil.mil.settings import TrainSettings

Readout = dict[str, np.ndarray]  # columns, with a row a bag


class Task(Settings):
    metrics: ClassVar[tuple[str, ...]]  # the first chooses epochs and winners, unless `select_on`
    calibrated: ClassVar[tuple[str, ...]] = ()  # further metrics, of a finished model
    headlines: ClassVar[tuple[str, ...]]  # those that are printed
    needs: ClassVar[str]  # what a split must have to be scored
    has_regions: ClassVar[bool] = False

    name: str
    classes: tuple[str, ...] = ()  # empty where a label is no class

    @classmethod
    def of(cls, slides: Sequence[Slide], settings: "TrainSettings") -> Self:
        """The task that these slides' labels pose."""
        return cls.model_validate({})

    def fitted(self, labels: np.ndarray) -> Self:
        """With whatever it takes from the training slides' labels."""
        return self

    @property
    def outputs(self) -> int:
        return 1

    @property
    def contexts(self) -> tuple[str, ...]:
        """Those that are scored, and that `mean` is over."""
        return ("slide",)

    def label(self, slide: Slide) -> float:
        raise NotImplementedError

    def problems(self, slides: Sequence[Slide]) -> list[Problem]:
        """What stops `label` from being read."""
        return missing_labels(slides) or list(self._unreadable(slides))

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """The groups that every split should have its share of."""
        return labels.astype(int)

    def tally(self, labels: np.ndarray) -> dict[str, int]:
        """How many bags there are of each kind."""
        counts = np.bincount(labels.astype(int), minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """For each label, what `loss` takes."""
        raise NotImplementedError

    def loss(self, logits: "torch.Tensor", target: "torch.Tensor") -> "torch.Tensor":
        raise NotImplementedError

    def sampled(self, labels: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> Sampled:
        """Each of `metrics`, for each row of `weights`."""
        raise NotImplementedError

    def scores(self, labels: np.ndarray, logits: np.ndarray) -> Scores:
        sampled = self.sampled(labels, logits, np.ones((1, len(labels))))
        return {name: float(sampled[name][0]) for name in self.metrics}

    def patient(self, labels: np.ndarray, logits: np.ndarray) -> tuple[float, np.ndarray] | None:
        """One label and one row of logits from a patient's slides, if there can be one."""
        raise NotImplementedError

    def readout(self, logits: np.ndarray, calibration: Calibration) -> Readout:
        """What is said of unlabelled bags, as numbers that can be averaged over models."""
        raise NotImplementedError

    def decided(self, readout: Readout) -> Readout:
        """With each bag's `decision`, and for cancer its `probability` and if it is `called`."""
        return readout

    def _unreadable(self, slides: Sequence[Slide]) -> Iterator[Problem]:
        for slide in slides:
            try:
                self.label(slide)
            except CohortError as error:
                yield Problem(slide.slide_id, str(error))
