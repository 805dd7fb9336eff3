"""The bootstrap and its intervals, against closed forms and a simulation with known truth."""

import math
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score

from pcmil.evaluation import bootstrap
from pcmil.evaluation.binary import binary_metrics
from pcmil.evaluation.bootstrap import Bootstrap, Draws
from pcmil.evaluation.calibration import Calibration, claims
from pcmil.evaluation.curves import reliability, roc
from pcmil.evaluation.intervals import difference, interval, seeds_agree
from pcmil.evaluation.regression import regression_metrics


def drawn(labels, logits, patients=None):
    patients = np.arange(len(labels)) if patients is None else patients
    return Bootstrap().draw(partial(binary_metrics, labels, logits), patients.astype(str), labels)


def noisy(count, seed=0):
    labels = np.arange(count) % 2
    return labels, 2 * labels - 1 + np.random.default_rng(seed).normal(size=count)


def test_intervals_cover_the_truth_on_correlated_regions_where_resampling_regions_fails():
    coverage = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/coverage.py"))["coverage"]
    covered = coverage(40, (2.0, 1.5), repeats=300, seed=0, resamples=200)
    for metric in ("balanced_accuracy", "auc"):
        # Three standard errors of 300 repeats.
        for what in ("score", "difference", "mean's difference"):
            assert covered[what, metric] == pytest.approx(95, abs=3.8)
        assert covered["control: by region", metric] < 90


def test_on_independent_patients_it_agrees_with_wilsons_interval():
    labels, logits = noisy(400)
    found = int((logits[labels == 1] >= 0).sum())
    expected = stats.binomtest(found, 200).proportion_ci(method="wilson")
    own = interval(drawn(labels, logits)["sensitivity"], "sensitivity")
    assert (own.low, own.high) == pytest.approx(expected, abs=0.005)


def test_copies_of_a_patients_bags_add_no_certainty():
    labels, logits = noisy(60)
    copied = drawn(*(np.repeat(each, 10) for each in (labels, logits, np.arange(60))))
    once = interval(drawn(labels, logits)["balanced_accuracy"], "balanced_accuracy")
    assert interval(copied["balanced_accuracy"], "balanced_accuracy") == pytest.approx(once)


def test_a_patient_keeps_its_weights_in_any_order_company_or_chunk(monkeypatch):
    labels, logits = noisy(30)
    whole = drawn(labels, logits)["sensitivity"].values
    monkeypatch.setattr(bootstrap, "WEIGHTS_AT_ONCE", 100)
    cancers = np.flatnonzero(labels)[::-1]
    part = drawn(labels[cancers], logits[cancers], cancers)["sensitivity"].values
    assert part == pytest.approx(whole)


def test_a_perfect_score_and_a_perfect_tie_are_not_certain():
    labels = np.array([1] * 8 + [0] * 40)
    perfect = drawn(labels, labels - 0.5)
    least = stats.binomtest(8, 8).proportion_ci(method="wilson").low
    assert interval(perfect["sensitivity"], "sensitivity") == pytest.approx((1, least, 1, True))
    tie = difference(perfect["sensitivity"], perfect["sensitivity"], "sensitivity")
    assert tie == pytest.approx((0, least - 1, 1 - least, True))
    same = drawn(*noisy(40))["auc"]
    assert difference(same, same, "auc").high > 0.05


def test_one_misordered_pair_is_no_surer_than_none():
    labels = np.arange(100) // 50
    logits = np.arange(100.0)[[*range(49), 50, 49, *range(51, 100)]]
    assert interval(drawn(labels, logits)["auc"], "auc").low < 0.97


def test_no_resample_loses_a_rare_class_and_one_patient_gives_no_interval():
    labels = np.array([1] + [0] * 30)
    auc = drawn(labels, np.random.default_rng(0).normal(size=31))["auc"]
    assert np.isfinite(auc.values).all()
    assert math.isnan(interval(auc, "auc").low)
    assert not difference(auc, auc, "auc").excludes_zero


def test_many_small_folds_are_no_surer_than_their_patients_pooled():
    labels, logits = noisy(240)
    parts = [drawn(labels[at], logits[at], at) for at in np.arange(240).reshape(30, 8)]
    pooled, folded = (
        interval(each, "sensitivity")
        for each in (
            drawn(labels, logits)["sensitivity"],
            Draws.across_folds([part["sensitivity"] for part in parts]),
        )
    )
    assert folded.high - folded.low == pytest.approx(pooled.high - pooled.low, rel=0.12)


def test_unbounded_metrics_agree_with_their_textbook_intervals():
    rng = np.random.default_rng(0)
    labels = rng.normal(size=500)
    values = labels + rng.normal(size=500)
    score = partial(regression_metrics, labels, values)
    draws = Bootstrap().draw(score, np.arange(500).astype(str), np.zeros(500))
    own = {metric: interval(each, metric) for metric, each in draws.items()}
    errors = stats.ttest_1samp(np.abs(values - labels), 0).confidence_interval()
    assert own["mae"][1:3] == pytest.approx(errors, abs=0.006)
    fisher = stats.pearsonr(labels, values).confidence_interval()
    assert own["pearson"][1:3] == pytest.approx(fisher, abs=0.01)
    assert own["r2"].low < own["r2"].value < own["r2"].high < 1


@pytest.mark.parametrize(
    ("differences", "agree"),
    [([5, 6, 7], True), ([-5, -6, -7], True), ([1, 2, 20], False), ([9] * 9 + [-1], False)],
)
def test_seeds_agree_only_in_sign_and_beyond_their_own_spread(differences, agree):
    assert seeds_agree(differences) == agree
    assert not seeds_agree(differences[:1])


def test_curves_match_scikit_learns():
    labels, logits = noisy(3000)
    false, true = roc(labels == 1, logits)
    assert len(false) < 250
    assert np.trapezoid(true, false) == pytest.approx(roc_auc_score(labels, logits), abs=0.002)
    stated, was_true, bins = claims(labels, logits[:, None], Calibration())
    x, y, share = reliability(stated, was_true, bins)
    assert np.stack([y, x]) == pytest.approx(np.stack(calibration_curve(labels, stated, n_bins=10)))
    assert share.sum() == pytest.approx(1)
