"""Metrics of several classes. Macro means leave out a class that no bag has, and need two."""

import numpy as np

from pcmil.evaluation.binary import auc
from pcmil.evaluation.metrics import Sampled, average, ratio


def class_metrics(labels: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> Sampled:
    """`logits` is (bags, classes). Kappa takes the classes to be in order."""
    classes, labels = np.arange(logits.shape[1]), labels.astype(int)
    log_chances, called = log_softmax(logits), logits.argmax(axis=1)
    is_true, is_called = (1.0 * (each[:, None] == classes) for each in (labels, called))
    truths, calls, hits = weights @ is_true, weights @ is_called, weights @ (is_true * is_called)
    by_chance = ratio(np.vecdot(truths @ (classes[:, None] - classes) ** 2, calls), truths.sum(1))
    aucs = [auc(labels == each, log_chances[:, each], weights) for each in classes]
    scores = {
        # As in scikit-learn, a class that is called but absent counts with an F1 of 0.
        "macro_f1": _mean_of_defined(ratio(2 * hits, truths + calls)),
        "quadratic_kappa": 1 - ratio(weights @ (labels - called) ** 2, by_chance),
        "balanced_accuracy": _mean_of_defined(ratio(hits, truths)),
        "auc": _mean_of_defined(np.stack(aucs, axis=1)),
    }
    has_two = (truths > 0).sum(axis=1) > 1
    loss = average(-log_chances[np.arange(len(labels)), labels], weights)
    return {name: np.where(has_two, each, np.nan) for name, each in scores.items()} | {"loss": loss}


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def _mean_of_defined(values: np.ndarray) -> np.ndarray:
    return ratio(np.nansum(values, axis=1), (~np.isnan(values)).sum(axis=1))
