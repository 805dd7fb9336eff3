import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import mannwhitneyu
from sklearn.metrics import balanced_accuracy_score, log_loss

from pcmil.evaluation.metrics import binary_metrics, mean_over_contexts
from pcmil.evaluation.selection import rank


@given(seed=st.integers(0, 1000), cancers=st.integers(1, 200), others=st.integers(1, 60))
def test_metrics_match_their_definitions_with_tied_scores(seed, cancers, others):
    labels = np.array([1] * cancers + [0] * others)
    logits = (np.random.default_rng(seed).normal(size=len(labels)) + 2 * labels - 1).round(1)
    positive, negative = logits[:cancers], logits[cancers:]
    thresholds = [t for t in logits if 100 * (positive >= t).sum() >= 98 * cancers]
    assert binary_metrics(labels, logits) == pytest.approx(
        {
            "balanced_accuracy": balanced_accuracy_score(labels, logits >= 0),
            "specificity_at_98": max((negative < t).mean() for t in thresholds),
            "auc": mannwhitneyu(positive, negative).statistic / cancers / others,
            "loss": log_loss(labels, expit(logits)),
        }
    )


@pytest.mark.parametrize(("cancers", "specificity"), [(49, 0), (50, 1)])
def test_one_miss_is_allowed_from_fifty_cancers(cancers, specificity):
    labels, logits = np.array([0] + [1] * cancers), np.array([0.0, -1] + [1] * (cancers - 1))
    assert binary_metrics(labels, logits)["specificity_at_98"] == specificity


def test_confident_scores_do_not_tie():
    assert binary_metrics(np.array([0, 1]), np.array([50.0, 60.0]))["auc"] == 1


@pytest.mark.parametrize("labels", [[], [1, 1], [0]])
def test_an_undefined_metric_makes_the_mean_undefined(labels):
    undefined = binary_metrics(np.array(labels), np.ones(len(labels)))
    perfect = binary_metrics(np.array([0, 1]), np.array([-1.0, 1.0]))
    mean = mean_over_contexts({"slide": perfect, "1mm": undefined})
    assert all(math.isnan(mean[m]) for m in ("balanced_accuracy", "specificity_at_98", "auc"))


def test_ranking_is_by_accuracy_and_then_by_lower_loss():
    def standing(accuracy, loss):
        other = {"balanced_accuracy": 1 - accuracy, "loss": 9 - loss}
        return rank(
            [{"slide": {"balanced_accuracy": accuracy, "loss": loss}, "1mm": other}], ["slide"]
        )

    assert standing(1, 0.2) > standing(1, 0.3) > standing(0.9, 0.1)
