"""Which bags a run trains on: one context a slide, and balanced classes in each epoch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from pcmil.grid import CONTEXTS
from pcmil.mil.alpha import allocate, quotas
from pcmil.mil.bags import SlideBags
from pcmil.mil.settings import TrainSettings
from pcmil.mil.tasks.base import Task
from pcmil.mil.tasks.binary import Binary


@dataclass(frozen=True)
class TrainingBags:
    """One entry of each array for each bag."""

    task: Task  # fitted to these slides
    slides: Sequence[SlideBags]
    slide_contexts: list[str]
    slide: np.ndarray
    bag: np.ndarray
    context: np.ndarray
    label: np.ndarray

    @classmethod
    def allocate(
        cls, slides: Sequence[SlideBags], task: Task, settings: TrainSettings
    ) -> "TrainingBags":
        eligible = [[context for context, bags in s.bags.items() if len(bags)] for s in slides]
        labels = np.array([each.label for each in slides])
        contexts = allocate(task.strata(labels).tolist(), eligible, settings.alpha, settings.seed)
        entries = [
            (index, bag, CONTEXTS.index(context), label)
            for index, context in enumerate(contexts)
            for bag, label in enumerate(slides[index].bags[context].labels.tolist())
        ]
        return cls(
            task.fitted(labels), slides, contexts, *map(np.array, zip(*entries, strict=True))
        )

    @property
    def contexts(self) -> list[str]:
        """Those of the task that are trained on."""
        return [c for c in self.task.contexts if c in self.slide_contexts or c == "patient"]

    @property
    def annotated(self) -> int:
        """The slides whose annotations are learnt from."""
        return len(self.slides) - self.slide_contexts.count("slide")

    def draw(self, balance: str, rng: np.random.Generator) -> np.ndarray:
        """One epoch's bags, shuffled, with as many of each class as of any other."""
        if balance == "none" or not self.task.classes:
            return rng.permutation(len(self.label))
        groups = self.context if balance == "context" else np.zeros_like(self.context)
        drawn = []
        for group in np.unique(groups):
            own = groups == group
            classes = [np.flatnonzero(own & (self.label == y)) for y in np.unique(self.label[own])]
            sizes = list(map(len, classes))
            # The paper undersamples. Among many classes, one rare class would leave too few bags.
            size = min(sizes) if len(self.task.classes) == 2 else round(fmean(sizes))
            drawn += [np.resize(rng.permutation(members), size) for members in classes]
        return rng.permutation(np.concatenate(drawn))

    def falls_short(self, alpha: str) -> bool:
        """Whether slides that α wanted for a regional context had to stay at slide level."""
        return self.slide_contexts.count("slide") > quotas(alpha, len(self.slides))["slide"]

    def mix(self, alpha: str) -> dict[str, dict[str, int]]:
        """For each context, the slides that α asked for and got, and the bags they gave."""
        asked, got = quotas(alpha, len(self.slides)), Counter(self.slide_contexts)
        return {
            context: {
                "slides_requested": asked[context],
                "slides": got[context],
                "bags": len(labels),
                "classes": len(set(labels.tolist())) if self.task.classes else 0,
            }
            | ({"cancer_bags": int(labels.sum())} if isinstance(self.task, Binary) else {})
            for index, context in enumerate(self.slides[0].bags)
            for labels in [self.label[self.context == index]]
        }
