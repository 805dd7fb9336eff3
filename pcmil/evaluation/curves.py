"""The points of ROC curves and reliability plots."""

import numpy as np

from pcmil.evaluation.calibration import BINS

Curve = tuple[np.ndarray, np.ndarray]  # x, y
POINTS_A_CLASS = 100


def roc(cancer: np.ndarray, logits: np.ndarray) -> Curve:
    """False and true positive rates. Thinned, but to within about 1% of each."""
    classes = [np.sort(logits[~cancer]), np.sort(logits[cancer])]
    kept = [each[:: max(len(each) // POINTS_A_CLASS, 1)] for each in classes]
    thresholds = np.unique(np.concatenate([*kept, [np.inf]]))[::-1]
    false, true = (1 - np.searchsorted(each, thresholds) / len(each) for each in classes)
    return false, true


def reliability(stated: np.ndarray, was_true: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """From `calibration.claims`, three rows: a bin's mean claim, share true and share of bags."""
    counts, claimed, true = (np.bincount(bins, each, BINS) for each in (None, stated, was_true))
    used = counts > 0
    return np.stack([claimed, true, counts**2 / len(bins)])[:, used] / counts[used]
