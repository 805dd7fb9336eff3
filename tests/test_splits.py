from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcmil.cohort.entry import Slide
from pcmil.cohort.splits import assign_splits

cohorts = st.lists(st.tuples(st.integers(0, 40), st.booleans()), min_size=1, max_size=120).map(
    lambda rows: [Slide(f"s{i}", None, str(int(y)), f"p{p}") for i, (p, y) in enumerate(rows)]
)


def by_patient(slides):
    splits = defaultdict(set)
    for slide in slides:
        splits[slide.patient].add(slide.split)
    return splits


def test_the_split_is_80_10_10_within_each_label_and_spread_over_datasets():
    slides = [
        Slide(f"s{i}", None, str(int(i < 40)), f"p{i}", dataset=f"lab{i % 2}") for i in range(200)
    ]
    counts = Counter((s.label, s.dataset, s.split) for s in assign_splits(slides, {}))
    for lab in ("lab0", "lab1"):
        assert [counts["1", lab, split] for split in ("train", "val", "test")] == [16, 2, 2]
        assert [counts["0", lab, split] for split in ("train", "val", "test")] == [64, 8, 8]


@given(slides=cohorts)
def test_a_patient_never_spans_splits_and_row_order_does_not_matter(slides):
    splits = by_patient(assign_splits(slides, {}))
    assert all(len(found) == 1 for found in splits.values())
    assert by_patient(assign_splits(slides[::-1], {})) == splits


@given(slides=cohorts, cut=st.integers(1, 120))
def test_adding_slides_moves_nobody(slides, cut):
    earlier = {slide.patient: slide.split for slide in assign_splits(slides[:cut], {})}
    assert all(earlier.get(s.patient, s.split) == s.split for s in assign_splits(slides, earlier))


def test_validation_is_carved_from_training_and_never_from_test():
    slides = [
        Slide(f"s{i}", None, str(i % 2), f"p{i}", "train" if i < 36 else "test") for i in range(50)
    ]
    moves = Counter(
        (a.split, b.split) for a, b in zip(slides, assign_splits(slides, {}), strict=True)
    )
    assert moves == {("train", "train"): 32, ("train", "val"): 4, ("test", "test"): 14}


def test_a_named_test_set_gets_no_other_patients():
    slides = [
        Slide(f"s{i}", None, str(i % 2), f"p{i}", "test" * (i < 4) or None) for i in range(40)
    ]
    assert Counter(s.split for s in assign_splits(slides, {})) == {"test": 4, "val": 4, "train": 32}


@pytest.mark.parametrize(("splits", "joined"), [(["train", "test"], 4), (["test"], 0)])
def test_a_pool_completes_a_datasets_test_split_of_one_label_unless_it_is_external(splits, joined):
    slides = [
        Slide(f"{split}{i}", None, "1", f"{split}{i}", split, "A")
        for split in splits
        for i in range(9)
    ]
    slides += [Slide(f"s{i}", None, "0", f"p{i}", dataset="B") for i in range(40)]
    placed = assign_splits(slides, {})
    assert Counter(s.label for s in placed if s.split == "test") == Counter({"1": 9, "0": joined})
    more = [*slides, *(Slide(f"t{i}", None, "0", f"q{i}", dataset="B") for i in range(40))]
    assert assign_splits(more, {s.patient: s.split for s in placed})[: len(slides)] == placed


def test_a_slide_without_a_split_follows_its_patient():
    slides = [Slide("a", None, "1", "P", "test"), Slide("b", None, "1", "p")]
    assert [slide.split for slide in assign_splits(slides, {"p": "train"})] == ["test", "test"]
