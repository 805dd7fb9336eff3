"""Metrics of a predicted number, in the label's own units."""

import numpy as np

from pcmil.evaluation.metrics import Sampled, average, ratio, weight_below


def regression_metrics(labels: np.ndarray, values: np.ndarray, weights: np.ndarray) -> Sampled:
    squared = average((values - labels) ** 2, weights)
    everyone = np.arange(len(labels))
    ranks = [weight_below(each, weights, everyone, each) for each in (labels, values)]
    return {
        "r2": 1 - ratio(squared, _covariance(labels, labels, weights)),
        "pearson": _correlation(labels, values, weights),
        "spearman": _correlation(ranks[0], ranks[1], weights),
        "mae": average(np.abs(values - labels), weights),
        "rmse": np.sqrt(squared),
    }


def _correlation(a: np.ndarray, b: np.ndarray, weights: np.ndarray) -> np.ndarray:
    spread = np.sqrt(_covariance(a, a, weights) * _covariance(b, b, weights))
    return ratio(_covariance(a, b, weights), spread)


def _covariance(a: np.ndarray, b: np.ndarray, weights: np.ndarray) -> np.ndarray:
    def mean(values: np.ndarray) -> np.ndarray:
        return ratio(np.vecdot(weights, values), weights.sum(axis=1))

    def centred(values: np.ndarray) -> np.ndarray:
        """Exactly 0 where all are equal, so that rounding cannot pass for variation."""
        offsets = values - mean(values)[:, None]
        return np.where(np.abs(offsets) > 1e-12 * np.abs(values), offsets, 0)

    return mean(centred(a) * centred(b))
