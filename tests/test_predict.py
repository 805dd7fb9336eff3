"""`predict`, `compare` and `register`. What the maps show is in test_maps.py."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from builders import (
    GLASS,
    TINY,
    featured_cohort,
    planted_cohort,
    read_rows,
    slide_cohort,
    split_of,
    write_cohort,
    write_geojson,
    write_slide,
    write_text,
)
from mlflow import MlflowClient
from scipy.special import expit

import pcmil
from pcmil.cluster.train_job import complete_run, in_this_process
from pcmil.errors import CohortError, IncompleteError, StoreError
from pcmil.workflows.run_folder import RunFolder
from pcmil.workflows.sweep_file import plan_sweep

QUICK = {"epochs": 3, "lr": 1e-3}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A cohort, its store, and a run folder of two mixes and two seeds."""
    folder = tmp_path_factory.mktemp("planted")
    cohort, store = planted_cohort(folder, signal=1)
    plan = plan_sweep(None, QUICK | {"alpha": "slide-only,40/20/20/20", "seed": "0,1"})
    out = RunFolder(folder / "run")
    complete_run(plan, pcmil.Cohort.read(cohort), {None: store}, out, in_this_process, track=False)
    return cohort, store, out.path


@pytest.fixture(scope="module")
def imaged(tmp_path_factory, weights, ray_cluster):
    """A cohort of real slide files, its store from Ray, and a model."""
    folder = tmp_path_factory.mktemp("imaged")
    cohort = slide_cohort(folder)
    store = pcmil.extract(cohort, folder / "store", weights=weights, **TINY)
    model = pcmil.train(cohort, store, alpha="50/0/0/50", **QUICK)
    return cohort, store, model


def winner_folder(out):
    best = Path(out, "best/model.json").read_bytes()
    return next(f.parent for f in Path(out).glob("trials/*/model.json") if f.read_bytes() == best)


def test_prediction_gives_the_numbers_that_evaluation_did(run, cli):
    cohort, store, out = run
    status, printed, _ = cli("predict", out, cohort, store.path, "--split", "test", "--out", "new")
    assert status == 0
    scored = pd.read_parquet(winner_folder(out) / "predictions.parquet").query("split == 'test'")
    table, model = pd.read_csv("new/predictions.csv"), pcmil.Model.load(out)
    logits, fitted = scored.query("context == 'slide'")["logit"], model.calibration["slide"]
    assert list(table.columns[:3]) == ["slide_id", "probability", "decision"]
    np.testing.assert_allclose(
        table["probability"], expit((logits - fitted.offset) / fitted.temperature), atol=1e-5
    )
    assert list(table["decision"] == "cancer") == list(logits >= fitted.threshold)
    assert f"{table['probability'][0]:.3f}" in printed
    for row in table.itertuples():
        regions = pd.read_csv(f"new/regions/{row.slide_id}.csv")
        both = regions.merge(
            scored.query("slide_id == @row.slide_id"), on=["context", "column", "row"]
        )
        assert len(both) == len(regions) == 6
        np.testing.assert_allclose(both["logit_x"], both["logit_y"], atol=1e-6)
        called = regions.query("context == '1mm' and decision == 'cancer'")
        assert row.cancer_mm2 == pytest.approx(len(called) * 1.024**2)
        attention = pd.read_parquet(f"new/attention/{row.slide_id}.parquet")
        assert (len(attention), attention["attention"].sum()) == (192, pytest.approx(1, abs=1e-4))
        assert {p.suffix for p in Path("new").glob(f"{row.slide_id}.*")} == {
            ".png",
            ".html",
            ".geojson",
        }
    assert table["cancer_mm2"].max() > 1


def test_a_slide_file_gives_what_its_shard_gives_without_ray(imaged):
    cohort, store, model = imaged
    model.save("model")
    write_slide("blank.tif", np.full((1024, 1024, 3), GLASS, np.uint8))
    script = (
        "import sys, pcmil; pcmil.predict('model', sys.argv[1], 'new'); "
        "pcmil.predict('model', 'blank.tif', 'new'); assert 'ray' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, cohort.parent / "s7.tif"], check=True)
    blank, slide = pd.read_csv("new/predictions.csv").to_dict("records")
    (shard,) = pcmil.predict(model, store.shard_path("s7")).to_dict("records")
    assert slide["logit"] == pytest.approx(shard["logit"], abs=1e-3)
    assert (blank["decision"], np.isnan(blank["probability"])) == ("no tissue", True)
    assert "blank.html" in Path("new/index.html").read_text()


def test_a_folder_goes_through_ray_survives_a_bad_slide_and_resumes(imaged, monkeypatch, capsys):
    cohort, store, model = imaged
    monkeypatch.setattr("pcmil.cluster.predict_job.SLIDES_WITHOUT_RAY", 1)
    Path("slides/deeper").mkdir(parents=True)
    shutil.copy(cohort.parent / "s6.tif", "slides/deeper/=a.tif")
    shutil.copy(cohort.parent / "s0.tif", "slides/b.tif")
    write_text("slides/broken.svs", "not a slide")
    write_text("slides/preview.png")
    with pytest.raises(IncompleteError, match="1 of 3 slides failed"):
        pcmil.predict(model, "slides", "slides/maps")
    table = pd.read_csv("slides/maps/predictions.csv").set_index("slide_id")
    expected = pcmil.predict(model, [store.shard_path("s6"), store.shard_path("s0")])
    np.testing.assert_allclose(table["logit"][:2], expected["logit"], atol=1e-3)
    assert table.loc["broken", "decision"] == "failed"
    assert table["seen"].fillna("").to_dict() == {"'=a": "", "b": "slide in train", "broken": ""}
    Path("slides/broken.svs").unlink()
    written = Path("slides/maps/b.png").stat().st_mtime_ns
    Path("slides/maps/=a.html").unlink()
    assert len(pcmil.predict(model, "slides", "slides/maps")) == 2
    assert "1 slide to predict" in capsys.readouterr().err
    assert Path("slides/maps/b.png").stat().st_mtime_ns == written
    assert Path("slides/maps/=a.html").exists()


def test_seeds_are_averaged_as_calibrated_probabilities(run):
    _, store, out = run
    alpha = pcmil.Model.load(out).settings.alpha.replace("/", "-")
    seeds = sorted(out.glob(f"trials/{alpha}_*"))
    alone = [pcmil.predict(seed, store)["probability"] for seed in seeds]
    assert not np.allclose(*alone)
    for together in (pcmil.predict(out, store, ensemble=True), pcmil.predict(seeds, store)):
        np.testing.assert_allclose(together["probability"], np.mean(alone, axis=0))


def test_another_model_or_other_features_never_pass_for_this_ones(run, tmp_path, capsys):
    _, store, out = run
    first, second = sorted(out.glob("trials/*"))[:2]
    pcmil.predict(first, [store.shard_path("s06"), store.shard_path("s07")], "new", maps=False)
    again = pcmil.predict(second, store.shard_path("s06"), "new", maps=False)
    assert pd.read_csv("new/predictions.csv")["logit"].tolist() == pytest.approx(
        list(again["logit"])
    )
    assert "keeps 1 slides of other models" in capsys.readouterr().err
    with pytest.raises(StoreError, match="width 8 against 16"):
        pcmil.predict(out, planted_cohort(tmp_path, slides=2, width=8)[1])


def test_a_shard_is_never_taken_for_another_of_its_name(run):
    _, store, out = run
    other, shard = pcmil.Store("other"), store.read("s07")
    other.adopt(store.recipe, None)
    source = shard.info.slide.model_copy(update={"slide_id": "s06", "mpp_given": True})
    other.write(shard.of(store.recipe, source, shard.corners, shard.features, unreadable_tiles=3))
    table = pcmil.predict(out, [store.shard_path("s07"), other.shard_path("s06")])
    assert table["logit"].nunique() == 1
    assert table["unreadable_tiles"][1] == 3
    with pytest.raises(CohortError, match="Several slides are called s06"):
        pcmil.predict(out, [store, other])


def test_a_rerun_keeps_finished_and_edited_files(run):
    _, store, out = run
    shard, other = store.shard_path("s06"), next(out.glob("trials/100-*seed1*"))
    pcmil.predict(out, shard, "new")
    write_text("new/s06.geojson", "corrected")
    pcmil.predict(out, shard, "new", maps=False)
    with pytest.raises(IncompleteError) as caught:
        pcmil.predict(out, write_cohort("c.csv", [{"slide_id": "s06", "path": "gone.svs"}]), "new")
    assert caught.value.table["decision"].tolist() == ["failed"]
    assert pd.read_csv("new/predictions.csv")["probability"].notna().all()
    with pytest.raises(IncompleteError, match="geojson was edited"):
        pcmil.predict([out, other], shard, "new")
    assert Path("new/s06.geojson").read_text() == "corrected"
    pcmil.predict(out, shard, "bare", maps=False)
    with pytest.raises(StoreError, match="would be written over"):
        pcmil.predict(out, shard, write_text("bare/s06.geojson").parent)


def test_nothing_of_the_users_is_written_over(run):
    cohort, store, out = run
    outlines = (cohort.parent / "s06.geojson").read_bytes()
    with pytest.raises(StoreError, match="geojson would be written over"):
        pcmil.predict(out, [cohort, store], cohort.parent)
    assert (cohort.parent / "s06.geojson").read_bytes() == outlines
    with pytest.raises(StoreError, match=r"predictions\.csv would be written over"):
        pcmil.predict(out, store, write_text("theirs/predictions.csv").parent)
    with pytest.raises(StoreError, match=r"s06\.png would be written over"):
        pcmil.compare(out, [cohort, store], write_text("theirs/s06.png").parent)
    with pytest.raises(CohortError, match="Several slides are called a"):
        pcmil.predict(out, [write_text("x/a.svs"), write_text("y/a.tif")])
    with pytest.raises(CohortError, match=r"s06\.svs does not exist"):
        pcmil.predict(out, ["s06.svs", store])


@pytest.mark.parametrize(
    ("task", "columns"),
    [
        ("multiclass", ["decision", "p_0", "p_1", "p_2"]),
        ("regression", ["value"]),
        ("survival", ["risk", "survival_past_4"]),
    ],
)
def test_each_task_says_what_it_predicts(tmp_path, task, columns):
    rows = [
        {"label": i % 3, "time": 3 + i % 3, "event": 1, "split": split_of(i)} for i in range(24)
    ]
    features = [
        np.random.default_rng(i).normal(size=(8, 4)) + 4 * np.eye(4)[i % 3] for i in range(24)
    ]
    cohort, store = featured_cohort(tmp_path, rows, features)
    model = pcmil.train(cohort, store, task=task, survival_bins=2, epochs=6, lr=5e-4)
    table = pcmil.predict(model, store).dropna(axis=1, how="all")
    assert list(table.columns[1:-2]) == columns
    assert abs(np.corrcoef(table[columns[0]].astype(float), np.arange(24) % 3)[0, 1]) > 0.7
    pcmil.predict(model, store.shard_path("s000"), "new")
    assert json.loads(Path("new/s000.geojson").read_text())["features"] == []


def test_models_are_compared_on_exhaustive_outlines_of_unseen_slides(run, cli):
    cohort, store, out = run
    whole = shapely.box(0, 0, 6144, 2048)
    for name in ("s00", "s06", "s14"):  # benign, yet outlined as tumour from end to end
        write_geojson(f"truth/{name}.geojson", ("Tumor", whole))
    status, printed, said = cli("compare", out, store.path, "--outlines", "truth", "--out", "a")
    assert status == 0
    assert "their patients: s00." in said
    assert sorted(path.name for path in Path("a").glob("*.png")) == ["s06.png", "s14.png"]
    assert "1: abmil, α 100/0/0/0" in printed
    assert "2: abmil, α 40/20/20/20" in printed
    assert pd.read_csv("a/agreement.csv").query("context == '2mm'")["regions"].tolist() == [4, 4]
    words = ["compare", out, store.path, "--outlines", "truth", "--out", "a"]
    _, again, said = cli(*words)
    assert (again, "Comparing" in said) == (printed, False)
    Path("a/s06.png").unlink()
    assert (cli(*words)[1], Path("a/s06.png").exists()) == (printed, True)
    write_geojson("truth/s06.geojson", ("Normal", whole))
    assert cli(*words)[1] != printed
    write_cohort(cohort.parent / "two.csv", read_rows(cohort)[6:8])
    table = pcmil.compare([out / "best"], [cohort.parent / "two.csv", store], "a")
    scored = pd.read_parquet(winner_folder(out) / "predictions.parquet")
    scored = scored.query("slide_id in ['s06', 's07'] and context != 'slide'")
    expected = ((scored["logit"] >= 0) == scored["label"]).groupby(scored["context"]).mean()
    assert table.set_index("context")["agreement"].to_dict() == expected.to_dict()
    assert sorted(path.name for path in Path("a").glob("*.png")) == ["s06.png", "s07.png"]


def test_a_registered_model_loads_with_pyfunc_and_predicts_the_same(run, cli):
    _, store, out = run
    shard = str(store.shard_path("s07"))
    with pytest.raises(StoreError, match="no MLflow database"):
        pcmil.predict("models:/prostate/1", shard)
    status, address, _ = cli("register", out, "prostate")
    assert (status, address) == (0, "models:/prostate/1\n")
    expected = pcmil.predict(out, shard)
    script = (
        "import sys, mlflow, pandas; model = mlflow.pyfunc.load_model('models:/prostate/1'); "
        "print(model.predict(pandas.DataFrame({'path': sys.argv[1:]}))['probability'][0])"
    )
    served = subprocess.check_output([sys.executable, "-c", script, shard], text=True)
    assert float(served) == pytest.approx(expected["probability"][0], abs=1e-6)
    client = MlflowClient(*[f"sqlite:///{Path('mlflow.db').resolve()}"] * 2)
    for model in (address.strip(), f"runs:/{client.get_model_version('prostate', '1').run_id}"):
        pd.testing.assert_frame_equal(pcmil.predict(model, shard), expected)
    assert not list(Path("mlartifacts").rglob("*.pkl"))
    with pytest.raises(StoreError, match="MLflow has no pcmil model"):
        pcmil.predict("models:/other/1", shard)
