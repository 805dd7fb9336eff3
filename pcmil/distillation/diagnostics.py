"""How near one slide's predictions are to the teacher. Arrays are (tiles, vectors, width)."""

import math

import numpy as np

MOST_TILES_PAIRED = 1000


def mse(predicted: np.ndarray, target: np.ndarray) -> float:
    return float(np.square(predicted - target).mean(dtype=float))


def permuted_mse(predicted: np.ndarray, target: np.ndarray) -> float:
    """The mean error of giving each tile another tile's prediction."""
    if (count := len(target)) < 2:
        return math.nan
    centres = mse(predicted.mean(axis=0), target.mean(axis=0))
    over_all_pairs = _variance(predicted) + _variance(target) + centres
    return (count * over_all_pairs - mse(predicted, target)) / (count - 1)


def variance_ratio(predicted: np.ndarray, target: np.ndarray) -> float:
    return _variance(predicted) / (_variance(target) or math.nan)


def distance_correlation(predicted: np.ndarray, target: np.ndarray) -> float:
    """Pearson's, between the Euclidean distances of all pairs of tiles."""
    from scipy.spatial.distance import pdist

    step = math.ceil(len(target) / MOST_TILES_PAIRED)
    first, second = (pdist(each.reshape(len(each), -1)[::step]) for each in (predicted, target))
    is_defined = len(first) > 1 and first.std() > 0 and second.std() > 0
    return float(np.corrcoef(first, second)[0, 1]) if is_defined else math.nan


def diagnose(
    target: np.ndarray, native: np.ndarray, predicted: np.ndarray, others: dict[str, np.ndarray]
) -> dict[str, float]:
    """`others` are baselines by name, which broadcast against the target."""
    mean, own = target[:, :1], predicted[:, :1]
    scores = {
        "native_mse": mse(native, mean),
        "permuted_mse": permuted_mse(own, mean),
        "variance_ratio": variance_ratio(own, mean),
        "distance_correlation": distance_correlation(own, mean),
        "native_distance_correlation": distance_correlation(native, mean),
    }
    for name, values in {"": predicted, **others}.items():
        scores[f"{name}_mse".lstrip("_")] = mse(values[:, :1], mean)
        if target.shape[1] > 1:
            scores[f"{name}_spatial_mse".lstrip("_")] = mse(values[:, 1:], target[:, 1:])
    return scores


def _variance(values: np.ndarray) -> float:
    return mse(values, values.mean(axis=0))
