"""How validation scores rank an epoch or a trial."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from pcmil.evaluation.metrics import METRICS, Scores

ByContext = Mapping[str, Scores]


def scorable(runs: Sequence[ByContext], contexts: Sequence[str], metric: str) -> list[str]:
    """Those of `contexts` where every run has `metric`, which depends on the labels alone."""
    return [c for c in contexts if not any(math.isnan(run[c][metric]) for run in runs)]


def mean_score(runs: Sequence[ByContext], contexts: Sequence[str], metric: str) -> float:
    """Over runs and contexts, signed so that larger is better. -inf if it is nowhere defined."""
    values = [run[context][metric] for context in scorable(runs, contexts, metric) for run in runs]
    sign = 1 if METRICS[metric].higher_is_better else -1
    return sign * fmean(values) if values else -math.inf


def rank(runs: Sequence[ByContext], contexts: Sequence[str], metric: str) -> tuple[float, float]:
    """Larger is better: the mean of `metric`, then the lower loss.

    The first is rounded so that the order of a sum cannot break a tie.
    """
    return round(mean_score(runs, contexts, metric), 9), mean_score(runs, contexts, "loss")
