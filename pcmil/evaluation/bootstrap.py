"""Rubin's Bayesian bootstrap over patients: each resample gives every patient a random weight.

No patient is ever left out, so no resample loses a class, however small the fold or dataset.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import harmonic_mean
from typing import Self

import numpy as np

from pcmil.evaluation.metrics import Sampled
from pcmil.storage import fingerprint

RESAMPLES = 500  # intervals need their spread, not their tails
WEIGHTS_AT_ONCE = 1 << 20
_ONLY_CLASS = {
    **dict.fromkeys(("specificity", "specificity_at_val_98"), 0),
    **dict.fromkeys(("sensitivity", "sensitivity_at_val_98"), 1),
}


@dataclass(frozen=True)
class Draws:
    """One statistic, and how much evidence is behind it."""

    values: np.ndarray  # on the data as they are, then on each resample
    patients: float  # in a class: the harmonic mean, which a rare class pulls down
    bags: float
    folds: int = 1

    @property
    def value(self) -> float:
        return float(self.values[0])

    @classmethod
    def across_seeds(cls, parts: Sequence[Self]) -> Self:
        """The mean of scores of the same patients."""
        weakest = min(parts, key=lambda part: part.patients)
        return replace(weakest, values=np.mean([part.values for part in parts], axis=0))

    @classmethod
    def across_contexts(cls, parts: Sequence[Self]) -> Self:
        """The same, but each has its own bags, and weighs equally however few they are."""
        bags = len(parts) * harmonic_mean([part.bags for part in parts])
        return replace(cls.across_seeds(parts), bags=bags)

    @classmethod
    def across_folds(cls, parts: Sequence[Self]) -> Self:
        """The mean of folds, each of which has its own patients."""
        values = np.mean([part.values for part in parts], axis=0)
        return cls(values, sum(p.patients for p in parts), sum(p.bags for p in parts), len(parts))


class Bootstrap:
    """A patient's weights depend on its name and the seed alone, so all statistics are paired."""

    def __init__(self, seed: int = 0, resamples: int = RESAMPLES) -> None:
        self._seed, self._resamples = seed, resamples
        self._weights: dict[str, np.ndarray] = {}

    def draw(
        self, score: Callable[[np.ndarray], Sampled], patients: np.ndarray, strata: np.ndarray
    ) -> dict[str, Draws]:
        """`score` takes (samples, bags) weights. The arrays give each bag's patient and class."""
        numbers: dict[str, int] = {}
        owners = np.array([numbers.setdefault(name, len(numbers)) for name in patients], int)
        weights = np.ones((1 + self._resamples, len(numbers)))
        for name, number in numbers.items():
            weights[1:, number] = self._weights_of(name)
        step = max(WEIGHTS_AT_ONCE // max(len(owners), 1), 1)
        parts = [
            score(weights[start : start + step].take(owners, axis=1))
            for start in range(0, len(weights), step)
        ]
        by_class = {each: owners[strata == each] for each in np.unique(strata).tolist()}
        sizes, drawn = {each: len(np.unique(own)) for each, own in by_class.items()}, {}
        for metric in parts[0]:
            used = [each for each in by_class if _ONLY_CLASS.get(metric, each) == each]
            drawn[metric] = Draws(
                np.concatenate([part[metric] for part in parts]),
                harmonic_mean([sizes[each] for each in used] or [0]),
                sum(len(by_class[each]) for each in used),
            )
        return drawn

    def _weights_of(self, patient: str) -> np.ndarray:
        if patient not in self._weights:
            rng = np.random.default_rng(int(fingerprint(self._seed, patient), 16))
            self._weights[patient] = rng.standard_exponential(self._resamples)
        return self._weights[patient]
