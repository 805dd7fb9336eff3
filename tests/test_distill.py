"""`distill`, its folder as a store, and fast prediction, on planted features."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from builders import read_rows, write_cohort
from distill_builders import aligned_cohort
from mlflow import MlflowClient
from scipy.stats import norm

import pcmil
from pcmil.errors import CohortError, SettingsError, StoreError
from pcmil.evaluation.band import Band, Scouted, fit_band
from pcmil.features.shard import Shard
from pcmil.features.store import Store
from pcmil.workflows.distillation_folder import DistillationFolder

pytestmark = pytest.mark.usefixtures("ray_cluster")

QUICK = {"epochs": 4, "min_epochs": 1, "min_updates": 0, "lr": 0.003}
STUDENTS = "direct,residual-spatial-corrected,direct-random-untrained"


@pytest.fixture(scope="module")
def distilled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distilled")
    cohort, fine, coarse = aligned_cohort(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        settings = {"leave_out": "LAB1", "students": STUDENTS, "seed": "0,1", "lr": 0.003}
        table = pcmil.distill(cohort, fine, folder / "out", coarse=coarse, **settings)
    return cohort, folder / "out", table


def test_a_planted_map_is_recovered_on_the_dataset_left_out(distilled):
    table = distilled[2]
    means = table[table["slides"] == "left out"].groupby("student").mean(numeric_only=True)
    learnt = means.loc["direct"]
    assert learnt["mse"] < 0.25 * learnt["constant_mse"] < learnt["native_mse"]
    assert learnt["permuted_mse"] > learnt["constant_mse"]
    assert learnt["variance_ratio"] == pytest.approx(1, abs=0.2)
    assert learnt["distance_correlation"] > 0.9 > learnt["native_distance_correlation"]
    corrected = means.loc["residual-spatial-corrected"]
    assert corrected["initial_mse"] == pytest.approx(corrected["native_mse"])
    assert corrected["mse"] < corrected["uncorrected_mse"]
    assert (
        means.loc["direct-random-untrained", "mse"]
        == means.loc["direct-random-untrained", "initial_mse"]
    )


def test_no_student_meets_a_test_slide_or_the_dataset_left_out(distilled):
    out, table = distilled[1:]
    roles = table.groupby("slides")["slide_id"].agg(set)
    assert roles["left out"] == {f"s{index}" for index in range(16, 32)}
    assert roles["test"] == {"s06", "s07", "s14", "s15"}
    folder = DistillationFolder(out)
    # 12 files of 6 patients.
    assert {len(folder.finished(each).seen) for each in folder.record().students} == {18}


def test_the_report_says_plainly_who_loses_to_the_constant(distilled, browser):
    out = distilled[1]
    text = pcmil.report(out)
    assert "20x mean on the dataset left out, direct, residual-spatial-corrected beat the" in text
    assert "direct-random-untrained lost to the constant in every seed" in text
    assert "spatial modes on the dataset left out, residual-spatial-corrected lost" in text
    browser.goto((out / "report.html").as_uri())
    assert "lost to the constant" in browser.inner_text("#verdict")
    assert (
        browser.eval_on_selector_all("figure img", "all => all.map(i => i.naturalWidth > 0)")
        == [True] * 2
    )
    energy = pd.read_csv(out / "energy.csv")
    assert energy.groupby("channels")["energy"].sum().tolist() == pytest.approx([1, 1])


def test_each_student_is_logged_to_mlflow_with_its_errors(distilled):
    out, table = distilled[1:]
    client = MlflowClient(f"sqlite:///{out.parent / 'mlflow.db'}")
    runs = {
        run.info.run_name: run
        for run in client.search_runs([client.get_experiment_by_name("pcmil").experiment_id])
    }
    own = table.query("student == 'direct' and seed == 1 and slides == 'left out'")
    assert runs["direct seed=1"].data.metrics["left_out/mse"] == pytest.approx(own["mse"].mean())
    assert "report.html" in [each.path for each in client.list_artifacts(runs["out"].info.run_id)]


def test_a_second_command_keeps_the_set_up_and_the_students_and_trains_none_again(distilled, cli):
    cohort, out, _ = distilled
    before = {path: path.stat().st_mtime_ns for path in out.glob("students/*/*")}
    status, printed, said = cli(
        "distill", cohort, out.parent / "20x", out, "students=direct", "seed=1", "lr=0.003"
    )
    assert (status, "1 of 1 students are already trained" in said) == (0, True)
    assert "direct-random-untrained" in printed
    assert before == {path: path.stat().st_mtime_ns for path in out.glob("students/*/*")}


def test_a_sweep_pairs_each_seed_with_its_student_on_the_dataset_left_out(distilled, tmp_path):
    cohort, out, _ = distilled
    settings = {"inputs": "x,h,x+direct", "seed": "0,1", "alpha": "0/0/50/50", **QUICK}
    results = pcmil.sweep("distillation", cohort, out, "run", **settings)
    test = results.query("split == 'test' and metric == 'auc' and context == '1mm'")
    assert test["inputs"].tolist() == ["x", "x", "h", "h", "x+direct", "x+direct"]
    assert set(test["bags"]) == {32}
    assert test["value"].min() > 0.9
    assert {row["slide_id"] for row in read_rows("run/split.csv")} == {
        f"s{i}" for i in range(16, 32)
    }
    folder = DistillationFolder(out)
    for trial, seed in test.query("inputs == 'x+direct'")[["trial", "seed"]].values:
        model = pcmil.Model.load(f"run/trials/{trial}")
        student = folder.finished(folder.record().student("direct", seed))
        assert model.recipe.derived.predictors == {"direct": student.weights_sha256}
    assert 'id="reconstruction"' in (tmp_path / "run" / "report.html").read_text()
    assert {row["baseline"] for row in read_rows("run/tables/differences.csv")} == {
        "α 0/0/50/50, inputs=x"
    }


def test_a_slide_that_taught_the_predictor_cannot_be_tested_on(distilled, tmp_path):
    cohort, out, _ = distilled
    model = pcmil.train(cohort, out, inputs="direct", **QUICK)
    wanted = next(s for s in map(Store, out.glob("derived/direct_*")) if s.recipe == model.recipe)
    # A cohort in which the teaching lab has taken the other's name.
    slides = [replace(s, dataset="lab1") for s in pcmil.Cohort.read(cohort) if s.dataset == "lab0"]
    swapped = {"train": "test", "test": "train", "val": "val"}
    disguised = pcmil.Cohort(tuple(replace(s, split=swapped[s.split]) for s in slides))
    for store, settings in ((out, {"inputs": "direct"}), (wanted, {})):
        with pytest.raises(CohortError, match="were distilled from s00, s01"):
            pcmil.train(disguised, store, **settings)
    with pytest.raises(CohortError, match="distilled on s00, s01"):
        model.evaluate(disguised, wanted)
    copy = Store(shutil.copytree(wanted.path, tmp_path / "copy", ignore=lambda *_: ["store.json"]))
    with pytest.raises(StoreError, match="does not say which slides"):
        pcmil.train(disguised, copy)


@pytest.mark.slow
def test_without_splits_or_a_dataset_left_out_a_run_takes_the_distillations_splits(tmp_path):
    cohort, fine, coarse = aligned_cohort(tmp_path, splits=False)
    pcmil.distill(
        cohort, fine, "out", coarse=coarse, students="direct-mlp", seed=0, epochs=1, cap=5
    )
    roles = DistillationFolder("out").record().roles
    roles.pop(gone := next(patient for patient, role in roles.items() if role == "train"))
    fewer = write_cohort(
        tmp_path / "few.csv", [r for r in read_rows(cohort) if r["patient_id"] != gone]
    )
    model = pcmil.train(fewer, "out", "run", inputs="direct-mlp", tissue="complete", **QUICK)
    assert {row["patient_id"]: row["split"] for row in read_rows("run/split.csv")} == roles
    assert model.recipe.derived.cap == 5
    with pytest.raises(CohortError, match="were distilled from"):
        pcmil.train(cohort, "out", inputs="direct-mlp", folds=2)


def test_derived_features_follow_a_source_shard_that_was_made_again(tmp_path):
    cohort, fine, coarse = aligned_cohort(tmp_path, slides=8)
    pcmil.distill(cohort, fine, "out", coarse=coarse, students="none")
    shard = fine.read("s00")
    for value in (1, 7):
        same = np.full_like(shard.features, value)
        fine.write(Shard.of(fine.recipe, shard.info.slide, shard.corners, same))
        pcmil.train(cohort, "out", inputs="m16", tissue="complete", epochs=1)
        (derived,) = map(Store, tmp_path.glob("out/derived/*"))
        assert (derived.read("s00").features == value).all()
    assert pcmil.export_features(derived, "h5").parent != pcmil.export_features(fine, "h5").parent


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"inputs": "residual"}, "no student residual of seed 0. Train it"),
        ({"inputs": "direct", "seed": 7}, "students=direct seed=7"),
    ],
)
def test_a_student_that_was_not_trained_is_named(distilled, settings, message):
    with pytest.raises(SettingsError, match=message):
        pcmil.train(*distilled[:2], **settings)


def test_wrong_calls_are_refused_before_anything_is_written(distilled, tmp_path):
    cohort, fine = distilled[0], distilled[1].parent / "20x"
    with pytest.raises(CohortError, match="datasets are: lab0, lab1"):
        pcmil.distill(cohort, fine, "new", leave_out="lab2")
    with pytest.raises(StoreError, match="at its default of"):
        pcmil.distill(cohort, fine.with_name("5x"), "new")
    with pytest.raises(SettingsError, match="folder that `pcmil distill` writes"):
        pcmil.train(cohort, fine, inputs="x")
    with pytest.raises(StoreError, match="holds other files"):
        pcmil.distill(cohort, fine, cohort.parent)
    with pytest.raises(StoreError, match="distillation's folder"):
        pcmil.extract(cohort, distilled[1], "resnet18")
    assert not list(tmp_path.iterdir())


def scouted(found, cleared):
    """Slides of one region each."""
    return [
        Scouted(np.array([logit], float), np.array([is_cancer]), is_cancer, is_cancer)
        for is_cancer, logits in ((True, found), (False, cleared))
        for logit in logits
    ]


@pytest.mark.parametrize(
    ("found", "cleared", "threshold", "band"),
    [
        (range(-9, 90), range(-90, 9), 0, (-8, 7)),
        (range(11, 110), range(-109, -10), 0, (-12, 12)),  # the gap is what is not known
        (range(-9, 90), range(-90, 9), 20, (-8, 20)),
    ],
)
def test_the_band_spans_where_5x_and_20x_could_differ(found, cleared, threshold, band):
    fitted = fit_band(scouted(found, cleared), 0.98, threshold)
    assert (fitted.low, fitted.high) == band


@pytest.mark.parametrize("slides", [4, 12, 60])
def test_the_band_keeps_its_sensitivity_on_new_slides_however_few_fitted_it(slides):
    rng = np.random.default_rng(0)
    lows = [fit_band(scouted(rng.normal(0, 1, slides), [9, 9.1]), 0.95, 9).low for _ in range(300)]
    assert 0.935 < norm.sf(lows).mean() < 0.975


def test_the_band_keeps_a_cancer_slide_whose_only_sign_is_faint():
    plain = [Scouted(np.arange(30.0), np.ones(30, bool), True, True)] * 9
    faint = Scouted(np.array([-90.0, -99]), np.array([True, False]), True, True)
    assert fit_band([*plain, faint, *scouted([], [5] * 20)], 0.9, 0).low == -90


@pytest.mark.parametrize(
    ("logits", "tiles", "zoomed"),
    [
        ([-2, -1, 1, 3, 2], [256] * 5, [1, 2, 3]),
        ([-3, -2, -5], [256, 256, 3], []),
        ([2, 3, 5], [256, 256, 3], [1, 2]),
        ([-3, -2, 5], [256, 256, 3], [1, 2]),
        ([5], [3], [0]),
    ],
)
def test_a_sliver_is_neither_called_unseen_nor_left_to_decide_a_slide(logits, tiles, zoomed):
    doubted = Band(low=-1, high=1).triage(np.array(logits, float), np.array(tiles)).doubted
    assert np.flatnonzero(doubted).tolist() == zoomed


@pytest.fixture(scope="module")
def with_scout(tmp_path_factory):
    """In two validation and two test slides, 5x cannot tell cancer from benign."""
    folder = tmp_path_factory.mktemp("scouted")
    cohort, fine, coarse = aligned_cohort(folder, blurred=(2, 3, 6, 7))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        pcmil.train(cohort, fine, "model", alpha="20/0/40/40", **QUICK)
        table = pcmil.scout(
            "model", cohort, fine, coarse, alpha="20/0/40/40", sensitivity=0.9, **QUICK
        )
    return folder, table


def test_fast_prediction_gives_the_20x_models_own_scores_where_it_zooms(with_scout):
    folder, validation = with_scout
    assert (validation["decision"] == validation["full_decision"]).all()
    given = [folder / "cohort.csv", folder / "20x"]
    full = pcmil.predict(folder / "model", given, "full", split="test", maps=False)
    fast = pcmil.predict(folder / "model", [*given, folder / "5x"], "fast", split="test", fast=True)
    assert fast["decision"].tolist() == ["benign", "cancer"] * 4
    assert fast["tiles"].tolist() == full["tiles"].tolist()
    assert 0 < fast["zoomed_tiles"].sum() < fast["tiles"].sum() / 2
    ours, theirs = (
        pd.concat(
            [pd.read_csv(f"{name}/regions/{each}.csv") for each in fast["slide_id"]]
        ).reset_index()
        for name in ("fast", "full")
    )
    place = ["context", "column", "row", "x", "y", "side", "tiles"]
    assert ours[place].equals(theirs[place])
    is_zoomed = ours["zoomed_tiles"] == ours["tiles"]
    assert ours["logit"][is_zoomed].tolist() == pytest.approx(
        theirs["logit"][is_zoomed].tolist(), abs=1e-4
    )
    is_full = ours["tiles"] == 256
    assert ours["decision"][is_full].equals(theirs["decision"][is_full])
    assert ours.query("context == '2mm'")["zoomed_tiles"].sum() == fast["zoomed_tiles"].sum()
    name = fast["slide_id"][fast["zoomed_tiles"].idxmax()]
    with Path(f"fast/{name}.geojson").open() as file:
        marks = {
            each["properties"]["measurements"]["Zoomed 2mm"] for each in json.load(file)["features"]
        }
    assert 1 in marks
    assert pd.read_parquet(f"fast/attention/{name}.parquet")["attention"].sum() == pytest.approx(1)


def test_a_scout_that_is_sure_of_a_whole_benign_slide_is_overruled(with_scout, tmp_path):
    folder = with_scout[0]
    coarse = Store(shutil.copytree(folder / "5x", tmp_path / "5x"))
    for name in ("s14", "s15"):  # benign and cancer, which now look alike at 5x
        shard = coarse.read(name)
        alarming = np.zeros_like(shard.features)
        alarming[:, :4] = 9
        coarse.write(Shard.of(coarse.recipe, shard.info.slide, shard.corners, alarming))
    given = [folder / "cohort.csv", folder / "20x", coarse]
    table = pcmil.predict(folder / "model", given, split="test", fast=True).set_index("slide_id")
    assert table.loc[["s14", "s15"], "decision"].tolist() == ["benign", "cancer"]
    assert table.loc[["s14", "s15"], "zoomed_tiles"].tolist() == [576, 256]


def test_fast_prediction_needs_a_scout_of_this_very_model(with_scout, tmp_path):
    folder = with_scout[0]
    other = pcmil.train(folder / "cohort.csv", folder / "20x", epochs=1)
    other.save("other")
    for has_anothers_scout in (False, True):
        if has_anothers_scout:
            shutil.copytree(folder / "model" / "scout", "other/scout")
        with pytest.raises(StoreError, match="pcmil scout MODEL"):
            pcmil.predict("other", folder / "cohort.csv", fast=True)
