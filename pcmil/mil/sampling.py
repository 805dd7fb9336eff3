"""Which bags a run trains on: one context a slide, and balanced classes in each epoch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pcmil.grid import CONTEXTS
from pcmil.mil.alpha import allocate, quotas
from pcmil.mil.bags import SlideBags
from pcmil.mil.settings import TrainSettings


@dataclass(frozen=True)
class TrainingBags:
    """One entry of each array for each bag."""

    slides: Sequence[SlideBags]
    slide_contexts: list[str]
    slide: np.ndarray
    bag: np.ndarray
    context: np.ndarray
    label: np.ndarray

    @classmethod
    def allocate(cls, slides: Sequence[SlideBags], settings: TrainSettings) -> "TrainingBags":
        eligible = [[context for context in CONTEXTS if len(s.bags[context])] for s in slides]
        contexts = allocate([s.label for s in slides], eligible, settings.alpha, settings.seed)
        entries = [
            (index, bag, CONTEXTS.index(context), label)
            for index, context in enumerate(contexts)
            for bag, label in enumerate(slides[index].bags[context].labels.tolist())
        ]
        return cls(slides, contexts, *np.array(entries).T)

    @property
    def contexts(self) -> list[str]:
        return [context for context in CONTEXTS if context in self.slide_contexts]

    def draw(self, balance: str, rng: np.random.Generator) -> np.ndarray:
        """One epoch's bags, shuffled, with a fresh undersample of the larger class."""
        groups = self.context if balance == "context" else np.zeros_like(self.context)
        drawn = []
        for group in np.unique(groups):
            classes = [np.flatnonzero((groups == group) & (self.label == y)) for y in (0, 1)]
            # A group that holds one class keeps all of its bags.
            most = min(map(len, classes)) if balance != "none" else 0
            drawn += [rng.permutation(members)[: most or None] for members in classes]
        return rng.permutation(np.concatenate(drawn))

    def falls_short(self, alpha: str) -> bool:
        """Whether slides that α wanted for a regional context had to stay at slide level."""
        return self.slide_contexts.count("slide") > quotas(alpha, len(self.slides))["slide"]

    def mix(self, alpha: str) -> dict[str, dict[str, int]]:
        """For each context, the slides that α asked for and got, and their bags of each class."""
        asked, got = quotas(alpha, len(self.slides)), Counter(self.slide_contexts)
        return {
            context: {
                "slides_requested": asked[context],
                "slides": got[context],
                "non_cancer_bags": int(((self.context == index) & (self.label == 0)).sum()),
                "cancer_bags": int(((self.context == index) & (self.label == 1)).sum()),
            }
            for index, context in enumerate(CONTEXTS)
        }
