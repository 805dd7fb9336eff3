"""A temperature and thresholds, fitted on validation, and what they give elsewhere."""

import numpy as np

from pcmil.evaluation.binary import decision_metrics, threshold_at_98
from pcmil.evaluation.metrics import Sampled, average, ratio
from pcmil.evaluation.multiclass import log_softmax
from pcmil.settings import Settings

BINS = 10
TEMPERATURES = (0.05, 100.0)


class Calibration(Settings):
    """All but the temperature are for two classes, and in units of the raw logit."""

    temperature: float = 1.0
    offset: float = 0.0  # where the probability is 0.5
    threshold: float = 0.0  # where balanced accuracy was best
    threshold_98: float | None = None  # the highest that found 98% of the cancers

    def chances(self, logits: np.ndarray) -> np.ndarray:
        """(bags, outputs) logits to (bags, classes) probabilities."""
        return np.exp(log_softmax(_by_class(logits - self.offset) / self.temperature))


def calibrate(labels: np.ndarray, logits: np.ndarray) -> Calibration | None:
    """None unless there are two classes."""
    if len(np.unique(labels)) < 2:
        return None
    temperature, offset = _scaling(labels.astype(int), logits)
    if logits.shape[1] > 1:
        return Calibration(temperature=temperature)
    cancer, scores = labels == 1, logits[:, 0]
    return Calibration(
        temperature=temperature,
        offset=offset,
        threshold=_best_threshold(cancer, scores, offset),
        threshold_98=threshold_at_98(cancer, scores, np.ones((1, len(labels))))[0],
    )


def calibration_metrics(
    labels: np.ndarray, logits: np.ndarray, weights: np.ndarray, fitted: Calibration | None
) -> Sampled:
    """Those that need `fitted` are left out without it."""
    scores = _probability_metrics(labels, logits, weights, Calibration())
    if fitted is None:
        return scores
    calibrated = _probability_metrics(labels, logits, weights, fitted)
    scores |= {f"calibrated_{name}": values for name, values in calibrated.items()}
    if fitted.threshold_98 is None:
        return scores
    best, sensitive = (
        decision_metrics(labels == 1, logits[:, 0] >= threshold, weights)
        for threshold in (fitted.threshold, fitted.threshold_98)
    )
    return scores | {
        "calibrated_balanced_accuracy": best["balanced_accuracy"],
        "specificity_at_val_98": sensitive["specificity"],
        "sensitivity_at_val_98": sensitive["sensitivity"],
    }


def claims(
    labels: np.ndarray, logits: np.ndarray, calibration: Calibration
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each bag: the probability claimed, whether the claim was true, and its bin.

    The claim is cancer if there are two classes, and otherwise the likeliest class.
    """
    chances = calibration.chances(logits)
    claimed = np.ones(len(labels), int) if logits.shape[1] == 1 else chances.argmax(axis=1)
    stated = chances[np.arange(len(labels)), claimed]
    return stated, labels == claimed, np.minimum(stated * BINS, BINS - 1).astype(int)


def _probability_metrics(
    labels: np.ndarray, logits: np.ndarray, weights: np.ndarray, calibration: Calibration
) -> Sampled:
    stated, was_true, bins = claims(labels, logits, calibration)
    gaps = weights @ (np.eye(BINS)[bins] * (stated - was_true)[:, None])
    chances = calibration.chances(logits)
    errors = (chances - np.eye(chances.shape[1])[labels.astype(int)]) ** 2
    return {
        "ece": ratio(np.abs(gaps).sum(axis=1), weights.sum(axis=1)),
        "brier": average(errors[:, -logits.shape[1] :].sum(axis=1), weights),
    }


def _by_class(logits: np.ndarray) -> np.ndarray:
    return np.hstack([0 * logits, logits]) if logits.shape[1] == 1 else logits


def _scaling(labels: np.ndarray, logits: np.ndarray) -> tuple[float, float]:
    """The temperature, and for one logit the offset, without which a shifted model goes flat.

    The targets are Platt's softened ones: a few bags, all right, must not make a model certain.
    """
    from scipy.optimize import minimize

    classes, has_offset = max(logits.shape[1], 2), logits.shape[1] == 1
    doubt = 1 / (np.bincount(labels)[labels, None] + 2)
    targets = np.where(np.eye(classes, dtype=bool)[labels], 1 - doubt, doubt / (classes - 1))
    centre = logits.mean() if has_offset else 0

    def loss(values: np.ndarray) -> float:
        scaled = _by_class(values[0] * (logits - centre) + values[1])
        return -(targets * log_softmax(scaled)).sum(axis=1).mean()

    slopes = 1 / TEMPERATURES[1], 1 / TEMPERATURES[0]
    slope, shift = minimize(loss, [1, 0], bounds=[slopes, (None, None)], tol=1e-12).x
    return float(1 / slope), float(centre - shift / slope) if has_offset else 0.0


def _best_threshold(cancer: np.ndarray, scores: np.ndarray, even: float) -> float:
    """`even` if nothing beats it, or else the middle of the nearest of the best gaps."""
    values = np.unique(scores)
    thresholds = np.append((values[1:] + values[:-1]) / 2, even)
    cleared, missed = (
        np.searchsorted(np.sort(own), thresholds) / len(own)
        for own in (scores[~cancer], scores[cancer])
    )
    return float(
        thresholds[np.lexsort((np.abs(thresholds - even), (missed - cleared).round(12)))[0]]
    )
