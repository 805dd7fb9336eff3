"""How validation scores rank an epoch or a trial."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from pcmil.evaluation.metrics import Scores


def scorable(by_context: Mapping[str, Scores], contexts: Sequence[str], metric: str) -> list[str]:
    """Those of `contexts` where `metric` is defined, which depends on the labels alone."""
    return [context for context in contexts if not math.isnan(by_context[context][metric])]


def rank(runs: Sequence[Mapping[str, Scores]], contexts: Sequence[str]) -> tuple[float, float]:
    """Larger is better: mean balanced accuracy over runs and contexts, then the lower loss.

    Accuracy is rounded so that the order of a sum cannot break a tie.
    """

    def mean(metric: str) -> float:
        defined = [scorable(run, contexts, metric) for run in runs]
        shared = [context for context in contexts if all(context in each for each in defined)]
        return fmean(run[context][metric] for run in runs for context in shared) if shared else 0

    return round(mean("balanced_accuracy"), 9), -mean("loss")
