"""The 5x logits between which a region has to be seen at 20x."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pcmil.errors import CohortError
from pcmil.settings import Settings

NO_LIMIT = 1e9


class Band(Settings):
    low: float
    high: float

    def holds(self, logits: np.ndarray) -> np.ndarray:
        return (self.low <= logits) & (logits <= self.high)


class Scouted(NamedTuple):
    """One validation slide, with an entry of each array for each of its regions."""

    logits: np.ndarray  # at 5x
    called: np.ndarray  # cancer, at 20x
    has_cancer: bool  # by its label
    is_called: bool  # as a whole, at 20x


def fit_band(slides: Sequence[Scouted], sensitivity: float, threshold: float) -> Band:
    """Outside it, 5x differs from 20x on at most 1 - `sensitivity` of regions, and of slides.

    It includes the 5x model's own `threshold`, so that all above it is called and all below is not.
    """
    found = [each.logits[each.called] for each in slides if each.has_cancer and each.called.any()]
    cleared = [each.logits[~each.called] for each in slides if not each.called.all()]
    if not (found and cleared):
        raise CohortError(
            "The band needs validation regions that the 20x model calls cancer, on cancer slides, "
            "and others that it does not. Add validation slides, or train on regions too."
        )
    benign = [each.logits.max() for each in slides if not (each.is_called or each.has_cancer)]
    lows = [
        _floor(np.concatenate(found), sensitivity),
        _floor([f.max() for f in found], sensitivity),
    ]
    highs = [-_floor(np.negative(each), sensitivity) for each in (np.concatenate(cleared), benign)]
    # Where the two kinds do not overlap, the gap between them is what is not known.
    edges = min(lows), max(highs), threshold
    return Band(low=min(edges), high=max(edges))


def _floor(values: Sequence[float] | np.ndarray, share: float) -> float:
    """A value that a new one reaches with that chance.

    Too few values have no such rank, and then get Student's bound, or their least if that is lower.
    """
    from scipy.stats import t

    count = len(values)
    if rank := math.floor((count + 1) * (1 - share) + 1e-9):
        return float(np.sort(values)[rank - 1])
    if count < 2:
        return -NO_LIMIT
    reach = t.ppf(share, count - 1) * np.std(values, ddof=1) * math.sqrt(1 + 1 / count)
    return float(min(np.min(values), np.mean(values) - reach))
