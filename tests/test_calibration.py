import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.calibration import calibration_curve
from sklearn.metrics import balanced_accuracy_score, brier_score_loss, recall_score

from pcmil.evaluation.calibration import Calibration, calibrate, calibration_metrics


def scores(labels, logits, fitted):
    values = calibration_metrics(labels, logits, np.ones((1, len(labels))), fitted)
    return {name: value.item() for name, value in values.items()}


@pytest.mark.parametrize("outputs", [1, 4])
def test_a_planted_temperature_is_recovered(outputs):
    rng = np.random.default_rng(0)
    true = rng.normal(0, 2, (20_000, outputs))
    chances = softmax(np.hstack([0 * true, true]) if outputs == 1 else true, axis=1)
    labels = rng.multinomial(1, chances).argmax(axis=1)
    fitted = calibrate(labels, 3 * true)
    assert fitted.temperature == pytest.approx(3, rel=0.05)
    found = scores(labels, 3 * true, fitted)
    assert found["calibrated_ece"] < 0.02 < 0.1 < found["ece"]
    expected = brier_score_loss(labels, fitted.chances(3 * true)[:, -outputs:].squeeze())
    assert found["calibrated_brier"] == pytest.approx(expected)


@pytest.mark.parametrize("shift", [0, 9, -9])
def test_a_few_bags_all_right_make_a_model_neither_certain_nor_flat(shift):
    labels, logits = np.repeat([0, 1], 8), np.repeat([-3.0, 3.0], 8)[:, None] + shift
    fitted = calibrate(labels, logits)
    assert fitted.chances(logits)[-1, 1] == pytest.approx(0.9, abs=1e-3)
    assert fitted.threshold == pytest.approx(shift, abs=1e-3)
    assert calibrate(labels[:8], logits[:8]) is None


@given(seed=st.integers(0, 1000), bags=st.integers(2, 150), offset=st.floats(-4, 4))
def test_thresholds_are_the_best_that_validation_allows(seed, bags, offset):
    rng = np.random.default_rng(seed)
    labels = np.array([0, 1, *rng.integers(2, size=bags - 2)])
    logits = (rng.normal(size=bags) + 2 * labels + offset).round(1)
    found = scores(labels, logits[:, None], fitted := calibrate(labels, logits[:, None]))
    called = logits >= np.unique(logits)[:, None]
    best = (called[:, labels == 1].mean(axis=1) + 1 - called[:, labels == 0].mean(axis=1)).max() / 2
    assert found["calibrated_balanced_accuracy"] == pytest.approx(
        best, abs=1e-9 if best > 0.5 else 0.5
    )
    assert (
        found["sensitivity_at_val_98"] >= 0.98 > (logits[labels == 1] > fitted.threshold_98).mean()
    )


def test_metrics_at_fixed_thresholds_match_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=500)
    logits = rng.normal(size=500) + 2 * labels
    found = scores(labels, logits[:, None], Calibration(threshold=1, threshold_98=-0.5))
    observed, stated = calibration_curve(labels, expit(logits), n_bins=10)
    sizes = np.histogram(expit(logits), 10, (0, 1))[0]
    assert found["ece"] == pytest.approx(
        np.average(abs(observed - stated), weights=sizes[sizes > 0])
    )
    assert found["calibrated_balanced_accuracy"] == pytest.approx(
        balanced_accuracy_score(labels, logits >= 1)
    )
    assert [found["specificity_at_val_98"], found["sensitivity_at_val_98"]] == pytest.approx(
        recall_score(labels, logits >= -0.5, average=None)
    )
