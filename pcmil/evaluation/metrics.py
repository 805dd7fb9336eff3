"""The paper's metrics, from labels and logits. An undefined metric is NaN, never zero."""

import math
from collections.abc import Mapping

import numpy as np
from sklearn.metrics import auc, roc_curve

METRICS = ("balanced_accuracy", "specificity_at_98", "auc", "loss")
TARGET_SENSITIVITY = 0.98

Scores = dict[str, float]


def binary_metrics(labels: np.ndarray, logits: np.ndarray) -> Scores:
    """Logits, since probabilities round to 0 or 1 and would tie."""
    scores = dict.fromkeys(METRICS, math.nan)
    cancer = labels.astype(bool)
    if len(labels):
        scores["loss"] = float(np.logaddexp(0, np.where(cancer, -logits, logits)).mean())
    if cancer.any() and not cancer.all():
        called = logits >= 0  # a probability of 0.5
        false_alarms, sensitivity, _ = roc_curve(cancer, logits, drop_intermediate=False)
        sensitive_enough = sensitivity >= TARGET_SENSITIVITY - 1e-12
        scores["balanced_accuracy"] = float(called[cancer].mean() + (~called[~cancer]).mean()) / 2
        scores["specificity_at_98"] = float(1 - false_alarms[sensitive_enough].min())
        scores["auc"] = float(auc(false_alarms, sensitivity))
    return scores


def mean_over_contexts(by_context: Mapping[str, Scores]) -> Scores:
    """Contexts weigh equally. If one is undefined, so is the mean."""
    return {m: float(np.mean([scores[m] for scores in by_context.values()])) for m in METRICS}
