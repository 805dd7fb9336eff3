"""The paper's metrics. They take logits, since probabilities round to 0 or 1 and would tie."""

import numpy as np

from pcmil.evaluation.metrics import Sampled, average, ratio, running_total, weight_below

TARGET_SENSITIVITY = 0.98


def binary_metrics(labels: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> Sampled:
    cancer = labels == 1
    return decision_metrics(cancer, logits >= 0, weights) | {  # at a probability of 0.5
        "specificity_at_98": specificity_at_98(cancer, logits, weights),
        "auc": auc(cancer, logits, weights),
        "loss": average(np.logaddexp(0, np.where(cancer, -logits, logits)), weights),
    }


def decision_metrics(cancer: np.ndarray, called: np.ndarray, weights: np.ndarray) -> Sampled:
    outcomes = [cancer & called, cancer & ~called, ~cancer & ~called, ~cancer & called]
    found, missed, cleared, alarms = (weights @ np.stack(outcomes, axis=1, dtype=float)).T
    sensitivity, specificity = ratio(found, found + missed), ratio(cleared, cleared + alarms)
    accuracy = (sensitivity + specificity) / 2
    f1 = sum(ratio(right, 2 * right + missed + alarms) for right in (found, cleared))
    return {
        "balanced_accuracy": accuracy,
        "macro_f1": np.where(np.isnan(accuracy), np.nan, f1),
        "sensitivity": sensitivity,
        "specificity": specificity,
    }


def auc(positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    beaten = weight_below(scores, weights, np.flatnonzero(~positive), scores[positive])
    own = weights.compress(positive, axis=1)
    return ratio(np.vecdot(beaten, own), own.sum(axis=1) * (weights @ (1.0 - positive)))


def threshold_at_98(cancer: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The highest threshold that calls 98% of the cancers, without interpolation."""
    order = np.flatnonzero(cancer)[np.argsort(-logits[cancer])]
    found = running_total(weights, order)
    is_enough = found >= (TARGET_SENSITIVITY - 1e-12) * found[:, -1:]
    return np.concatenate([[np.nan], logits[order]])[is_enough.argmax(axis=1)]


def specificity_at_98(cancer: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
    threshold = threshold_at_98(cancer, logits, weights)
    others = weights.compress(~cancer, axis=1)
    cleared = np.vecdot(others, logits[~cancer] < threshold[:, None])
    return np.where(np.isnan(threshold), np.nan, ratio(cleared, others.sum(axis=1)))
