from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcmil.grid import CONTEXTS
from pcmil.mil.alpha import allocate, quotas, spell_alpha
from pcmil.mil.sampling import TrainingBags
from pcmil.mil.tasks.binary import Binary

mixes = st.lists(st.integers(0, 100), min_size=3, max_size=3).map(
    lambda cuts: "/".join(map(str, np.diff([0, *sorted(cuts), 100])))
)


@pytest.mark.parametrize(
    "value",
    [
        "80/12/4/4",
        "Clinical",
        " 80 / 12 / 4 / 4 ",
        "(80,12,4,4)",
        [80, 12, 4, 4],
        "0.8/0.12/.04/0,04",
        "80%/12%/4%/4%",
    ],
)
def test_alpha_has_one_spelling(value):
    assert spell_alpha(value) == "80/12/4/4"


def test_the_presets_are_the_papers():
    assert [spell_alpha(n) for n in ("slide-preserving", "balanced")] == ["90/10/0/0", "60/24/8/8"]


@pytest.mark.parametrize(
    "value", ["80/12/4", "80/12/4/5", "110/-10/0/0", "nan/0/0/0", "best", "0/0/0/0"]
)
def test_a_wrong_alpha_is_refused(value):
    with pytest.raises(ValueError, match=r"four percentages|add up"):
        spell_alpha(value)


def test_slides_are_shared_out_by_largest_remainder():
    # 28.8, 11.52, 3.84 and 3.84
    assert list(quotas("60/24/8/8", 48).values()) == [29, 11, 4, 4]


@given(
    alpha=mixes,
    labels=st.lists(st.integers(0, 1), min_size=1, max_size=80),
    seed=st.integers(0, 99),
)
def test_when_all_are_eligible_each_context_is_within_a_slide_of_alpha(alpha, labels, seed):
    contexts = allocate(labels, [CONTEXTS] * len(labels), alpha, seed)
    assert contexts == allocate(labels, [CONTEXTS] * len(labels), alpha, seed)
    for context, percent in zip(CONTEXTS, alpha.split("/"), strict=True):
        assert abs(contexts.count(context) - len(labels) * int(percent) / 100) < 1


@given(
    alpha=mixes,
    slides=st.lists(
        st.tuples(st.integers(0, 1), st.sets(st.sampled_from(CONTEXTS[1:]))), min_size=1
    ),
)
def test_a_context_falls_short_only_when_no_eligible_slide_is_left(alpha, slides):
    labels, eligible = zip(*slides, strict=True)
    contexts = allocate(labels, eligible, alpha, 0)
    assert all(c == "slide" or c in allowed for c, allowed in zip(contexts, eligible, strict=True))
    left = set().union(*(e for c, e in zip(contexts, eligible, strict=True) if c == "slide"))
    for context in CONTEXTS[1:]:
        asked = quotas(alpha, len(slides))[context]
        assert contexts.count(context) == asked or (
            contexts.count(context) < asked and context not in left
        )


def test_allocation_is_stratified_by_label_and_varies_with_the_seed():
    labels = [0] * 75 + [1] * 25
    draws = [allocate(labels, [CONTEXTS] * 100, "60/24/8/8", seed) for seed in (0, 1)]
    assert draws[0] != draws[1]
    for contexts in draws:
        assert Counter(contexts[75:]) == {"slide": 15, "4mm": 6, "2mm": 2, "1mm": 2}


def training_bags():
    context = np.array([0] * 10 + [3] * 20 + [2] * 3)
    label = np.array([0] * 4 + [1] * 6 + [0] * 18 + [1] * 2 + [0] * 3)
    return TrainingBags(Binary(), [], [], np.arange(33), np.zeros(33), context, label)


@pytest.mark.parametrize(("balance", "size"), [("context", 15), ("pooled", 16), ("none", 33)])
def test_an_epoch_draws_no_bag_twice(balance, size):
    drawn = training_bags().draw(balance, np.random.default_rng(0))
    assert len(drawn) == len(set(drawn)) == size


def test_each_context_is_balanced_afresh_and_one_class_is_kept_whole():
    bags, rng = training_bags(), np.random.default_rng(0)
    first, second = bags.draw("context", rng), bags.draw("context", rng)
    counts = Counter(zip(bags.context[first].tolist(), bags.label[first].tolist(), strict=True))
    assert counts == {(0, 0): 4, (0, 1): 4, (3, 0): 2, (3, 1): 2, (2, 0): 3}
    assert set(first) != set(second)
