"""Cross-validation."""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from builders import featured_cohort, planted_cohort, read_rows, write_cohort
from hypothesis import assume, given
from hypothesis import strategies as st

import pcmil
from pcmil.cohort.entry import Slide
from pcmil.cohort.folds import make_folds
from pcmil.errors import CohortError, SettingsError

rows = st.tuples(st.integers(0, 40), st.booleans(), st.integers(0, 5))
cohorts = st.lists(rows, min_size=10, max_size=90).map(
    lambda rows: [
        Slide(f"s{i}", None, str(int(y)), f"p{p}", site=f"h{site}")
        for i, (p, y, site) in enumerate(rows)
    ]
)


def folds_of(slides, count, hold_out=None):
    return make_folds(slides, {s.slide_id: int(s.label) for s in slides}, count, hold_out)


@given(slides=cohorts, hold_out=st.sampled_from([None, "site"]))
def test_each_slide_is_tested_once_and_no_patient_spans_a_folds_splits(slides, hold_out):
    assume(len({s.site for s in slides}) > 3 and len({s.patient for s in slides}) > 3)
    folds = folds_of(slides, 3, hold_out)
    tested = [name for fold in folds for name, split in fold.splits.items() if split == "test"]
    assert sorted(tested) == sorted(slide.slide_id for slide in slides)
    assert folds_of(slides[::-1], 3, hold_out) == folds
    for fold in folds:
        splits = defaultdict(set)
        for slide in (slide for slide in slides if slide.slide_id in fold.splits):
            splits[slide.patient].add(fold.splits[slide.slide_id])
            if hold_out:
                assert (slide.site in fold.held_out) == (fold.splits[slide.slide_id] == "test")
        assert all(len(found) == 1 for found in splits.values())


def test_folds_are_stratified_and_each_has_validation_patients():
    slides = [Slide(f"s{i}", None, str(int(i < 25)), f"p{i}") for i in range(100)]
    for fold in folds_of(slides, 5):
        counts = Counter((s.label, fold.splits[s.slide_id]) for s in slides)
        assert [counts["1", split] for split in ("train", "val", "test")] == [18, 2, 5]
        assert [counts["0", split] for split in ("train", "val", "test")] == [53, 7, 15]


@pytest.fixture
def labs(tmp_path):
    rows = [{"label": i % 2, "dataset": f"Lab {i % 3}"} for i in range(36)]
    features = [np.random.default_rng(i).normal(i % 2 + i % 3, 1, (8, 4)) for i in range(36)]
    return featured_cohort(tmp_path, rows, features)


def test_a_held_out_dataset_shapes_nothing_of_its_fold(labs):
    pcmil.train(*labs, "a", hold_out="dataset", epochs=3)
    results = pd.read_csv("a/results.csv").query("split == 'test' and context == 'slide'")
    assert results.groupby("held_out")["bags"].first().to_dict() == {
        f"lab_{i}": 12 for i in range(3)
    }
    assert "mean ± SD over 3 folds" in pcmil.report("a")
    assert "lab_2" in pcmil.report("a")
    cohort, store = labs
    for row in (rows := read_rows(cohort))[::3]:
        row["label"] = 1 - int(row["label"])
        shard = store.read(row["slide_id"])
        store.write(shard.of(store.recipe, shard.info.slide, shard.corners, -shard.features))
    pcmil.train(write_cohort(cohort, rows), store, "b", hold_out="dataset", fold=0, epochs=3)
    a, b = (next(Path(out).glob("trials/*fold0*/model.safetensors")) for out in "ab")
    assert a.read_bytes() == b.read_bytes()


def test_a_named_test_split_stays_out_of_the_folds(tmp_path, capsys):
    cohort, store = planted_cohort(tmp_path)
    model = pcmil.train(cohort, store, "out", folds=3, epochs=1)
    locked = {row["slide_id"] for row in read_rows(cohort) if row["split"] == "test"}
    used = {row["slide_id"] for row in read_rows("out/folds.csv")}
    assert (len(used), used & locked) == (18, set())
    assert "3 patients of the cohort's test split are in no fold" in capsys.readouterr().err
    assert model.evaluate(cohort, store).loc[0, "bags"] == 6


def test_folds_that_cannot_be_made_are_refused(labs):
    with pytest.raises(CohortError, match="needs a `site` for s000"):
        pcmil.train(*labs, hold_out="site")
    with pytest.raises(CohortError, match="4 folds need as many datasets"):
        pcmil.train(*labs, hold_out="dataset", folds=4)
    with pytest.raises(SettingsError, match="The folds are 0 to 2"):
        pcmil.train(*labs, folds=3, fold=3)
    rows = [row | {"dataset": row["label"]} for row in read_rows(labs[0])]
    with pytest.raises(CohortError, match=r"In every fold: The train split needs both"):
        pcmil.train(write_cohort(labs[0], rows), labs[1], hold_out="dataset")
