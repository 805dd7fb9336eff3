"""The 5x logits between which a region has to be seen at 20x."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pcmil.errors import CohortError
from pcmil.settings import Settings

NO_LIMIT = 1e9
SLIVER_TILES = 26  # the least that the paper labels a region by


class Band(Settings):
    low: float
    high: float

    def triage(self, logits: np.ndarray, tiles: np.ndarray) -> "Triage":
        """Of a slide's regions, given how many 20x tiles each holds.

        A sliver at the tissue's edge is mostly glass at 5x, so it is never called unseen.
        """
        is_sliver = tiles < SLIVER_TILES
        called = (logits > self.high) & ~is_sliver
        doubted = (logits >= self.low) & ~called
        top = int(np.where(is_sliver, -np.inf, logits).argmax())
        # Slivers alone are too few tiles for the 20x model to judge a slide by.
        if called.any() or (0 < tiles[doubted].sum() < SLIVER_TILES and not is_sliver.all()):
            doubted[top], called[top] = True, False
        return Triage(doubted, called, top)


class Triage(NamedTuple):
    doubted: np.ndarray
    called: np.ndarray  # cancer, unseen: but only if 20x agrees about the `top` one
    top: int


class Scouted(NamedTuple):
    """One validation slide, with an entry of each array for each region but slivers."""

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
    benign = [each.logits for each in slides if not (each.is_called or each.has_cancer)]
    tops = [own.max() for own in found], [-own.max() for own in benign if len(own)]
    lows = _floor(np.concatenate(found), sensitivity), _safe_floor(tops[0], sensitivity)
    highs = -_floor(-np.concatenate(cleared), sensitivity), -_safe_floor(tops[1], sensitivity)
    # Where the two kinds do not overlap, the gap between them is what is not known.
    edges = min(lows), max(highs), threshold
    return Band(low=min(edges), high=max(edges))


def _rank(count: int, share: float) -> int:
    return math.floor((count + 1) * (1 - share) + 1e-9)


def _floor(values: Sequence[float] | np.ndarray, share: float) -> float:
    """A value that a new one reaches with that chance; the least, if there are too few for that."""
    return float(np.sort(values)[max(_rank(len(values), share), 1) - 1])


def _safe_floor(values: Sequence[float], share: float) -> float:
    """A lost slide matters most, and slides are few. So too few get Student's bound as well."""
    from scipy.stats import t

    if (count := len(values)) < 2:
        return -NO_LIMIT
    reach = t.ppf(share, count - 1) * np.std(values, ddof=1) * math.sqrt(1 + 1 / count)
    bound = NO_LIMIT if _rank(count, share) else float(np.mean(values) - reach)
    return min(_floor(values, share), bound)
