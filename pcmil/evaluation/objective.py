"""What "best" means, to a sweep's winner and to a search. It reads validation scores only."""

from collections.abc import Sequence
from dataclasses import dataclass

from pcmil.evaluation.selection import ByContext, mean_score, rank

Standing = tuple[float, ...]


@dataclass(frozen=True)
class Objective:
    metric: str
    contexts: Sequence[str]
    slide_floor: float | None = None  # the least that the slide context may score

    def standing(self, runs: Sequence[ByContext]) -> Standing:
        """Larger is better: how far short of the floor, then the score, then the lower loss."""
        short = 0.0
        if self.slide_floor is not None:
            short = min(round(mean_score(runs, ["slide"], self.metric) - self.slide_floor, 9), 0)
        return short, *rank(runs, self.contexts, self.metric)

    def score(self, runs: Sequence[ByContext]) -> float:
        """Signed, so that larger is better."""
        return rank(runs, self.contexts, self.metric)[0]


def pareto_front(scores: Sequence[Standing], costs: Sequence[float]) -> list[int]:
    """The indices, cheapest first, of those that beat everything as cheap."""
    front: list[int] = []
    for index in sorted(range(len(costs)), key=lambda i: (costs[i], [-s for s in scores[i]])):
        if not front or scores[index][:2] > scores[front[-1]][:2]:
            front.append(index)
    return front
