"""α: the percent of training slides that are supervised at slide, 4, 2 and 1 mm."""

import math
import re
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from pcmil.grid import CONTEXTS

SLIDE_ONLY = "100/0/0/0"
PRESETS = {
    "slide-only": SLIDE_ONLY,
    "slide-preserving": "90/10/0/0",
    "clinical": "80/12/4/4",
    "balanced": "60/24/8/8",
}


def spell_alpha(value: Any) -> str:
    """The one spelling of a preset's name, of `80/12/4/4`, or of four numbers."""
    text = "/".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    text = PRESETS.get(re.sub(r"[\s_]", "-", text.strip().lower()), text)
    parts = re.split(r"\s*/\s*" if "/" in text else r"\s*[,;]\s*", text.strip(" ()[]"))
    numbers = [re.fullmatch(r"(\d{0,3}[.,]?\d{1,20})\s*%?", part) for part in parts]
    if len(numbers) != len(CONTEXTS) or not all(numbers):
        raise ValueError(
            "give four percentages for slide/4mm/2mm/1mm, such as 80/12/4/4, or one of "
            + ", ".join(PRESETS)
        )
    shares = [float(number[1].replace(",", ".")) for number in numbers if number]
    scale = 100 if math.isclose(sum(shares), 1, abs_tol=1e-4) else 1
    if not math.isclose(scale * sum(shares), 100, abs_tol=0.02):
        raise ValueError(f"the four shares add up to {sum(shares):g}, and must add up to 100")
    return "/".join(f"{round(scale * share, 4):g}" for share in shares)


def quotas(alpha: str, slides: int) -> dict[str, int]:
    """How many slides α asks for in each context. A tied remainder goes to the finer context."""
    shares = [Fraction(share) for share in alpha.split("/")]
    counts = largest_remainder(shares, slides, tie_order=[3, 2, 1, 0])
    return dict(zip(CONTEXTS, counts, strict=True))


def largest_remainder(
    weights: Sequence[Fraction | int], total: int, tie_order: Sequence[int]
) -> list[int]:
    exact = [Fraction(weight) * total / (sum(weights) or 1) for weight in weights]
    counts = [math.floor(share) for share in exact]
    for index in sorted(tie_order, key=lambda i: counts[i] - exact[i])[: total - sum(counts)]:
        counts[index] += 1
    return counts


def allocate(
    labels: Sequence[int], eligible: Sequence[Collection[str]], alpha: str, seed: int
) -> list[str]:
    """One context for each slide, among those in which it has a bag.

    The finest context draws first, from each label in proportion. What a label cannot supply the
    others make up, and what none can stays at slide level.
    """
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(labels)).tolist()
    wanted, contexts = quotas(alpha, len(labels)), ["slide"] * len(labels)
    kinds = range(max([1, *labels]) + 1)
    sizes = [list(labels).count(label) for label in kinds]
    for context in reversed(CONTEXTS[1:]):
        free = [i for i in order if contexts[i] == "slide" and context in eligible[i]]
        shares = largest_remainder(sizes, wanted[context], rng.permutation(len(kinds)).tolist())
        by_label = [[i for i in free if labels[i] == label] for label in kinds]
        fair = [i for label in kinds for i in by_label[label][: shares[label]]]
        spare = [i for label in kinds for i in by_label[label][shares[label] :]]
        for index in (fair + spare)[: wanted[context]]:
            contexts[index] = context
    return contexts
