"""95% intervals from bootstrap draws. benchmarks/coverage.py measures how often they are right.

Percentiles of the draws are too narrow with few patients or a high score. So an interval is
Student's, from the draws' spread, on a scale that stretches the metric's range to the whole line.
"""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtri, stdtrit

from pcmil.evaluation.bootstrap import Draws
from pcmil.evaluation.metrics import METRICS

UPPER_TAIL = 0.975
FEWEST_DEGREES_OF_FREEDOM = 2
_ROUNDING = 1e-10
_RANGES = {
    **dict.fromkeys(("quadratic_kappa", "pearson", "spearman"), (-1, 1)),
    **dict.fromkeys(("ece", "calibrated_ece"), (0, 1)),
    "r2": (-math.inf, 1),
}


class Interval(NamedTuple):
    value: float
    low: float = math.nan  # NaN where there are too few patients for any
    high: float = math.nan
    is_flat: bool = False  # no resample moved it, so the limits come from the count of patients

    @property
    def excludes_zero(self) -> bool:
        return bool(self.low > 0 or self.high < 0)


def interval(draws: Draws, metric: str) -> Interval:
    value, freedom = draws.value, draws.patients - draws.folds
    if math.isnan(value) or freedom < FEWEST_DEGREES_OF_FREEDOM - _ROUNDING:
        return Interval(value)
    least, most = _RANGES.get(metric, (0, 1 if METRICS[metric].is_share else math.inf))
    # Random weights understate a mean's variance by (n - 1) / (n + 1), within each fold.
    error = _spread(draws.values) * math.sqrt((draws.patients + draws.folds) / freedom)
    if error:
        freedom = min(freedom, _freedom_from_skew(draws.values[1:]))
    reach, span = float(stdtrit(freedom, UPPER_TAIL)) * error, most - least
    if math.isinf(span):
        end = least if math.isinf(most) else most
        if not reach or value == end:
            return Interval(value)
        factors = np.exp(np.array([-reach, reach]) / abs(value - end))
        low, high = sorted(end + (value - end) * factors)
        return Interval(value, low, high)
    share = min(max((value - least) / span, 0), 1)
    if is_flat := not reach or share in (0, 1):
        low, high = _wilson(share, draws.patients)
    else:
        step = reach / span / (share * (1 - share))
        low, high = expit(logit(share) - step), expit(logit(share) + step)
        if METRICS[metric].higher_is_better:
            # Nearly perfect is no surer than perfect would be, even on independent bags.
            low = min(low, _wilson(1, draws.bags)[0])
    return Interval(value, least + span * low, least + span * high, is_flat)


def difference(own: Draws, other: Draws, metric: str) -> Interval:
    """Zou and Donner's MOVER: the two intervals, joined by the correlation of their draws."""
    a, b = interval(own, metric), interval(other, metric)
    spreads, apart = (_spread(own.values), _spread(other.values)), own.values - other.values
    # Models that agree on every patient here need not on the next, so that earns no narrowing.
    is_flat, correlation = not all([*spreads, _spread(apart)]), 0.0
    if not is_flat:
        covariance = (spreads[0] ** 2 + spreads[1] ** 2 - _spread(apart) ** 2) / 2
        correlation = covariance / math.prod(spreads)

    def joined(x: float, y: float) -> float:
        return math.sqrt(abs(x * x + y * y - 2 * correlation * x * y))

    value = a.value - b.value
    below = joined(a.value - a.low, b.high - b.value)
    above = joined(a.high - a.value, b.value - b.low)
    return Interval(value, value - below, value + above, is_flat)


def seeds_agree(differences: Sequence[float]) -> bool:
    """Whether all have one sign, and their own Student's interval excludes zero."""
    if len(differences) < 2 or not (min(differences) > 0 or max(differences) < 0):
        return False
    error = stdev(differences) / math.sqrt(len(differences))
    return bool(abs(fmean(differences)) > stdtrit(len(differences) - 1, UPPER_TAIL) * error)


def _spread(values: np.ndarray) -> float:
    """The resamples' SD, and exactly 0 where it is only rounding."""
    spread = float(values[1:].std())
    return spread if spread > _ROUNDING * max(abs(values[0]), 1e-3) else 0.0


def _freedom_from_skew(resamples: np.ndarray) -> float:
    """Satterthwaite's, for a spread that a few hard patients make.

    If k of them make it all, the draws' skewness is 2 / √k, and it is known as well as with 2k.
    """
    offsets = resamples - resamples.mean()
    skew_squared = np.mean(offsets**3) ** 2 / np.mean(offsets**2) ** 3
    return max(8 / max(skew_squared, _ROUNDING), FEWEST_DEGREES_OF_FREEDOM)


def _wilson(share: float, count: float) -> tuple[float, float]:
    pull = float(ndtri(UPPER_TAIL)) ** 2 / count
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = ((share + pull / 2 + side * reach) / (1 + pull) for side in (-1, 1))
    return max(min(low, share), 0), min(max(high, share), 1)
