"""Harrell's concordance index."""

import numpy as np

from pcmil.evaluation.metrics import ratio, running_total


def c_index(
    times: np.ndarray, events: np.ndarray, risks: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Of the pairs in which one is known to outlive the other, the share that the risks order.

    Tied risks count half. Someone censored on the day of an event outlived it.
    """
    ends = 2 * np.unique(times, return_inverse=True)[1] + ~events
    ranks = np.unique(risks, return_inverse=True)[1]

    def pairs(groups: np.ndarray, first: np.ndarray, later: np.ndarray) -> np.ndarray:
        """The weight of pairs within a group: an event in `first`, outlived by one of `later`."""
        span = 2 * len(times)
        keys = groups * span + ends
        order, first = np.flatnonzero(later)[np.argsort(keys[later])], first & events
        total = running_total(weights, order)
        start = np.searchsorted(keys[order], keys[first], "right")
        stop = np.searchsorted(keys[order], (groups[first] + 1) * span)
        return np.vecdot(weights[:, first], total[:, stop] - total[:, start])

    everyone = np.ones(len(times), bool)
    ordered = pairs(ranks, everyone, everyone) / 2
    # Two unequal ranks first differ at one bit, so this meets each pair once, in n log n steps.
    for bit in range(len(times).bit_length()):
        is_higher = (ranks >> bit) % 2 == 1
        ordered += pairs(ranks >> (bit + 1), is_higher, ~is_higher)
    return ratio(ordered, pairs(0 * ranks, everyone, everyone))
