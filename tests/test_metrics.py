"""Each metric against another library's, on bags repeated as often as their weights say."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit, softmax
from sklearn import metrics as sk
from sksurv.metrics import concordance_index_censored

from pcmil.evaluation.metrics import mean_over_contexts
from pcmil.evaluation.selection import rank
from pcmil.evaluation.survival import c_index
from pcmil.mil.tasks.binary import Binary
from pcmil.mil.tasks.grading import Grading
from pcmil.mil.tasks.multiclass import Multiclass
from pcmil.mil.tasks.regression import Regression
from pcmil.mil.tasks.survival import Survival

seeds = st.integers(0, 10_000)
GRADING, SURVIVAL = Grading(classes=tuple("abcd")), Survival(edges=(2, 4, 6))
TASKS = [Binary(), Multiclass(classes=tuple("abc")), GRADING, SURVIVAL, Regression(spread=2)]


def binary_scores(labels, logits):
    return Binary().scores(np.array(labels), np.array(logits, float).reshape(-1, 1))


def resampled(task, labels, logits, rng, kept):
    """Our scores under random weights, and the bags that those stand for. `kept` weigh 1."""
    counts = rng.integers(0, 3, len(labels))
    counts[kept] = 1
    ours = task.sampled(labels, logits, np.stack([np.ones(len(labels)), counts]))
    return {k: v[1] for k, v in ours.items()}, labels.repeat(counts), logits.repeat(counts, axis=0)


@given(seed=seeds, cancers=st.integers(1, 200), others=st.integers(1, 60))
def test_binary_metrics_with_tied_scores(seed, cancers, others):
    rng, labels = np.random.default_rng(seed), np.array([1] * cancers + [0] * others)
    logits = (rng.normal(size=len(labels)) + 2 * labels - 1).round(1)[:, None]
    ours, labels, logits = resampled(Binary(), labels, logits, rng, [0, -1])
    logits = logits[:, 0]
    alarms, sensitivity, _ = sk.roc_curve(labels, logits, drop_intermediate=False)
    assert ours == pytest.approx(
        {
            "balanced_accuracy": sk.balanced_accuracy_score(labels, logits >= 0),
            "specificity_at_98": 1 - alarms[sensitivity.round(9) >= 0.98].min(),
            "auc": sk.roc_auc_score(labels, logits),
            "macro_f1": sk.f1_score(labels, logits >= 0, average="macro"),
            "sensitivity": sk.recall_score(labels, logits >= 0),
            "specificity": sk.recall_score(labels, logits >= 0, pos_label=0),
            "loss": sk.log_loss(labels, expit(logits)),
        }
    )


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@given(seed=seeds, bags=st.integers(2, 60))
def test_class_metrics_even_with_a_class_absent(seed, bags):
    rng = np.random.default_rng(seed)
    labels = np.array([0, 3, *rng.integers(4, size=bags - 2)])
    logits = rng.normal(size=(bags, 4)) + np.eye(4)[labels]
    ours, labels, logits = resampled(GRADING, labels, logits, rng, [0, 1])
    called, chances = logits.argmax(axis=1), softmax(logits, axis=1)
    assert ours == pytest.approx(
        {
            "macro_f1": sk.f1_score(labels, called, average="macro"),
            "quadratic_kappa": sk.cohen_kappa_score(
                labels, called, labels=range(4), weights="quadratic"
            ),
            "balanced_accuracy": sk.balanced_accuracy_score(labels, called),
            "auc": np.mean([sk.roc_auc_score(labels == c, chances[:, c]) for c in set(labels)]),
            "loss": sk.log_loss(labels, chances, labels=range(4)),
        }
    )


@given(seed=seeds, patients=st.integers(2, 80))
def test_c_index_with_tied_times_and_risks(seed, patients):
    rng = np.random.default_rng(seed)
    times, events = rng.integers(1, 9, patients).astype(float), rng.random(patients) < 0.6
    risks, counts = rng.normal(size=patients).round(1), rng.integers(0, 3, patients)
    times[:2], events[0], counts[:2] = (1, 8), True, 1
    expected = concordance_index_censored(*(a.repeat(counts) for a in (events, times, risks)))[0]
    assert c_index(times, events, risks, counts[None])[0] == pytest.approx(expected)


@given(seed=seeds, bags=st.integers(2, 60))
def test_regression_metrics_with_ties(seed, bags):
    rng = np.random.default_rng(seed)
    labels = rng.normal(50, 4, bags).round()
    logits = ((labels - 50) / 4 + rng.normal(size=bags)).round(1)[:, None]
    labels[:2], logits[:2, 0] = (40, 60), (-1, 1)
    ours, labels, logits = resampled(Regression(centre=50, spread=4), labels, logits, rng, [0, 1])
    values = 50 + 4 * logits[:, 0]
    assert ours == pytest.approx(
        {
            "r2": sk.r2_score(labels, values),
            "pearson": stats.pearsonr(labels, values).statistic,
            "spearman": stats.spearmanr(labels, values).statistic,
            "mae": sk.mean_absolute_error(labels, values),
            "rmse": sk.root_mean_squared_error(labels, values),
            "loss": sk.mean_squared_error(labels, values) / 16,
        }
    )


def test_the_survival_loss_is_the_likelihood_of_discrete_hazards():
    hazards = np.array([0.1, 0.2, 0.3, 0.4])
    logits = np.log(hazards / (1 - hazards))[None]
    for label, chance in ((5, 0.9 * 0.8 * 0.3), (-5, 0.9 * 0.8 * 0.7), (2, 0.1), (-99, 0.3024)):
        assert SURVIVAL.scores(np.array([label]), logits)["loss"] == pytest.approx(-np.log(chance))


def test_a_patients_risk_is_the_mean_of_their_slides():
    logits = np.random.default_rng(0).normal(size=(3, 4))
    joined = SURVIVAL.patient(np.full(3, 5.0), logits)[1]
    assert -np.cumprod(1 - expit(joined)).sum() == pytest.approx(
        -np.cumprod(1 - expit(logits), axis=1).sum(axis=1).mean()
    )


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_training_lowers_the_loss_that_is_reported(task):
    import torch

    labels = np.array([0, 1, 1] if task.classes else [-3.0, 1.0, 7.0])
    logits = np.random.default_rng(0).normal(size=(3, task.outputs))
    targets = torch.tensor(task.targets(labels)).double()
    losses = list(map(task.loss, torch.tensor(logits), targets))
    assert np.mean(losses) == pytest.approx(task.scores(labels, logits)["loss"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bags", [0, 1, 3])
@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_with_no_bags_or_one_label_the_main_metric_is_undefined(task, bags):
    labels = np.full(bags, 1 if task.classes else 0.1)
    scores = task.scores(labels, np.ones((bags, task.outputs)))
    assert math.isnan(scores[task.metrics[0]])
    assert math.isnan(scores["loss"]) == (bags == 0)


@pytest.mark.parametrize(("cancers", "specificity"), [(49, 0), (50, 1)])
def test_one_miss_is_allowed_from_fifty_cancers(cancers, specificity):
    scores = binary_scores([0] + [1] * cancers, [0, -1] + [1] * (cancers - 1))
    assert scores["specificity_at_98"] == specificity


def test_confident_scores_do_not_tie():
    assert binary_scores([0, 1], [50, 60])["auc"] == 1


@pytest.mark.parametrize("labels", [[], [1, 1], [0]])
def test_an_undefined_metric_makes_the_mean_undefined(labels):
    by_context = {"slide": binary_scores([0, 1], [-1, 1]), "1mm": binary_scores(labels, labels)}
    assert all(map(math.isnan, mean_over_contexts(by_context, Binary.headlines).values()))


def test_ranking_is_by_the_metric_and_then_by_lower_loss():
    def standing(metric, value, loss):
        other = {metric: 1 - value, "loss": 9 - loss}
        return rank([{"slide": {metric: value, "loss": loss}, "1mm": other}], ["slide"], metric)

    assert standing("auc", 1, 0.2) > standing("auc", 1, 0.3) > standing("auc", 0.9, 0.1)
    assert standing("mae", 0.1, 0.3) > standing("mae", 0.2, 0.1)
