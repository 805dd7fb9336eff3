"""Classes in order. Regions have a grade too, where annotations name Gleason patterns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from pcmil.cohort import grades
from pcmil.cohort.entry import Slide
from pcmil.cohort.labels import binary_label
from pcmil.errors import CohortError, listing
from pcmil.evaluation.multiclass import log_softmax
from pcmil.grid import CONTEXTS
from pcmil.mil.regions import Bags
from pcmil.mil.tasks.base import Readout
from pcmil.mil.tasks.multiclass import Classes

if TYPE_CHECKING:
    from pcmil.mil.settings import TrainSettings

MIN_GRADED_SHARE = 0.5  # of a region's tumour


class Grading(Classes):
    headlines = ("quadratic_kappa", "macro_f1", "auc", "loss")
    metrics = ("quadratic_kappa", "macro_f1", "balanced_accuracy", "auc", "loss")
    has_regions = True

    name: Literal["grading"] = "grading"
    scale: grades.GradeScale | None = None  # without one, regions have no label

    @staticmethod
    def spelt(label: str) -> str:
        return grades.grade_name(label)

    @classmethod
    def of(cls, slides: Sequence[Slide], settings: "TrainSettings") -> Self:
        names = cls.names_in(slides)
        classes = list(dict.fromkeys(map(cls.spelt, settings.grades))) or grades.in_order(names)
        if not classes:
            raise CohortError(
                f"The labels are {listing(names, 20)}, and their order is not obvious. List them "
                "from lowest to highest, as in grades=benign,low,high."
            )
        return cls(classes=tuple(classes), scale=settings.grade_scale or grades.scale_of(classes))

    @property
    def contexts(self) -> tuple[str, ...]:
        return CONTEXTS if self.scale else CONTEXTS[:1]

    def graded(self, bags: Bags, tumor: np.ndarray, patterns: np.ndarray) -> Bags:
        """Cancer-or-not regions, given grades from each tile's shares of tumour and patterns."""
        areas = np.zeros((len(bags) + 1, 1 + patterns.shape[1]))  # the last row is for no bag
        np.add.at(areas, bags.member, np.column_stack([tumor, patterns]))
        ranks = [grade and grade[1] for grade in map(grades.parse_grade, self.classes)]

        def label(is_cancer: int, area: np.ndarray) -> int | str:
            if is_cancer and area[1:].sum() < MIN_GRADED_SHARE * area[0]:
                return "ungraded tumour"
            rank = grades.region_rank(area[1:], str(self.scale)) if is_cancer else grades.BENIGN
            return ranks.index(rank) if rank in ranks else "a grade that no slide has"

        return bags.relabelled(list(map(label, bags.labels.tolist(), areas)))

    def patient(self, labels: np.ndarray, logits: np.ndarray) -> tuple[float, np.ndarray]:
        """The highest grade, and the slide whose expected grade is highest."""
        expected = np.exp(log_softmax(logits)) @ np.arange(self.outputs)
        return labels.max(), logits[expected.argmax()]

    def decided(self, readout: Readout) -> Readout:
        decided, lowest = super().decided(readout), self.classes[0]
        if binary_label(lowest) != 0 or not self.scale:  # a grade of 0 need not mean no cancer
            return decided
        cancer = {
            "probability": 1 - readout[f"p_{lowest}"],
            "called": decided["decision"] != lowest,
        }
        return decided | cancer
