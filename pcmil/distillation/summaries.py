"""What the sixteen 20x vectors under a 5x tile add up to. Arrays are (tiles, vectors, width)."""

from functools import cache

import numpy as np

from pcmil.features.inputs import PROJECTED_WIDTH
from pcmil.grid import CHILDREN, ZOOM

# The constant mode and the three slowest spatial ones, of the 16 in row-by-row order.
LOW_MODES = [0, 1, ZOOM, ZOOM + 1]


@cache
def _transform() -> np.ndarray:
    """The orthonormal DCT-II over the 4 x 4 grid, divided by 4 so that mode 0 is the mean."""
    from scipy.fft import dct

    along_a_side = dct(np.eye(ZOOM), norm="ortho", axis=0)
    return (np.kron(along_a_side, along_a_side) / ZOOM).astype(np.float32)


def modes(children: np.ndarray) -> np.ndarray:
    """Mode 4u + v varies u times down the grid, and v times across it."""
    return _transform() @ children


def low_modes(children: np.ndarray) -> np.ndarray:
    return _transform()[LOW_MODES] @ children


def permuted(children: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each tile's children in an order of its own, which keeps their mean."""
    orders = rng.random(children.shape[:2]).argsort(axis=1)
    return children[np.arange(len(children))[:, None], orders]


def redirected(vectors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each vector's length, in a random direction."""
    noise = rng.standard_normal(vectors.shape, np.float32)
    lengths = (np.linalg.norm(each, axis=-1, keepdims=True) for each in (vectors, noise))
    return noise * np.divide(*lengths)


def projected(vectors: np.ndarray) -> np.ndarray:
    return vectors @ _projection(vectors.shape[-1])


@cache
def _projection(width: int) -> np.ndarray:
    # NumPy promises that RandomState's numbers never change, so the matrix need not be saved.
    gaussian = np.random.RandomState(0).standard_normal((width, PROJECTED_WIDTH))
    return (gaussian / PROJECTED_WIDTH**0.5).astype(np.float32)


def energy_by_mode(datasets: list[np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Figure 8's four panels, each over the 16 modes, with equal weight for each dataset."""
    magnitude, energy, shuffled = np.mean(
        [
            [
                np.abs(own := modes(children)).mean(axis=(0, 2)),
                np.square(own).mean(axis=(0, 2)),
                np.square(modes(permuted(children, rng))).mean(axis=(0, 2)),
            ]
            for children in datasets
        ],
        axis=0,
        dtype=float,
    )
    varying = np.where(np.arange(CHILDREN), [energy, shuffled], np.nan)
    with np.errstate(invalid="ignore"):
        before, after = varying / np.nansum(varying, axis=1, keepdims=True)
    return {
        "magnitude": magnitude,
        "energy": energy / energy.sum(),
        "varying_energy": before,
        "varying_energy_permuted": after,
    }
