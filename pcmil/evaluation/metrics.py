"""What every metric has in common. An undefined metric is NaN, never zero.

Each task's metrics take `weights` of shape (samples, bags) and give one value a sample, so that a
plain score (one row of ones) and a bootstrap (a row of counts a resample) are the same code.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Scores = dict[str, float]
Sampled = dict[str, np.ndarray]


@dataclass(frozen=True)
class Metric:
    title: str
    is_share: bool = True  # shown in percent
    higher_is_better: bool = True


METRICS = {
    "balanced_accuracy": Metric("Balanced accuracy"),
    "specificity_at_98": Metric("Specificity at 98% sensitivity"),
    "auc": Metric("AUC"),
    "macro_f1": Metric("Macro F1"),
    "sensitivity": Metric("Sensitivity"),
    "specificity": Metric("Specificity"),
    "calibrated_balanced_accuracy": Metric("Balanced accuracy at validation's threshold"),
    "specificity_at_val_98": Metric("Specificity at validation's 98% threshold"),
    "sensitivity_at_val_98": Metric("Sensitivity at validation's 98% threshold"),
    "ece": Metric("ECE", is_share=False, higher_is_better=False),
    "brier": Metric("Brier score", is_share=False, higher_is_better=False),
    "calibrated_ece": Metric("ECE, calibrated", is_share=False, higher_is_better=False),
    "calibrated_brier": Metric("Brier score, calibrated", is_share=False, higher_is_better=False),
    "quadratic_kappa": Metric("Quadratic kappa", is_share=False),
    "c_index": Metric("C-index"),
    "r2": Metric("R²", is_share=False),
    "pearson": Metric("Pearson's r", is_share=False),
    "spearman": Metric("Spearman's rho", is_share=False),
    "mae": Metric("Mean absolute error", is_share=False, higher_is_better=False),
    "rmse": Metric("Root mean squared error", is_share=False, higher_is_better=False),
    "loss": Metric("Loss", is_share=False, higher_is_better=False),
}


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.nan)


def average(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return ratio(weights @ values, weights.sum(axis=1))


def running_total(weights: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Column `i` is the weight of the first `i` bags of `order`."""
    total = np.zeros((len(weights), len(order) + 1))
    np.cumsum(weights.take(order, axis=1), axis=1, out=total[:, 1:])
    return total


def weight_below(
    values: np.ndarray, weights: np.ndarray, among: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """For each point, the weight of the bags `among` (indices) below it. A tie counts half."""
    order = among[np.argsort(values[among])]
    total = running_total(weights, order)
    left, right = (np.searchsorted(values[order], points, side) for side in ("left", "right"))
    return (total.take(left, axis=1) + total.take(right, axis=1)) / 2


def mean_over_contexts(by_context: Mapping[str, Scores], metrics: Sequence[str]) -> Scores:
    """Contexts weigh equally. If one is undefined, so is the mean."""
    return {m: float(np.mean([scores[m] for scores in by_context.values()])) for m in metrics}
