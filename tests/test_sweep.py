"""`sweep`, on a real Ray Tune and a real MLflow."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import shapely
from builders import planted_cohort, read_rows, write_cohort, write_geojson, write_text
from mlflow import MlflowClient

import pcmil
from pcmil.errors import IncompleteError

pytestmark = pytest.mark.usefixtures("ray_cluster")

SWEEP = "base: {epochs: 3, lr: 3e-4}\ngrid: {alpha: [slide-only, 40/20/20/20], seed: [0, 1]}"


@pytest.fixture
def arguments(tmp_path):
    cohort, store = planted_cohort(tmp_path, signal=0.5)
    return write_text("sweep.yaml", SWEEP), cohort, store.path


def runs_in(database):
    client = MlflowClient(f"sqlite:///{Path(database).resolve()}")
    runs = client.search_runs([client.get_experiment_by_name("pcmil").experiment_id])
    children = [run for run in runs if "mlflow.parentRunId" in run.data.tags]
    return client, [run for run in runs if run not in children], children


def best_settings(out):
    record = json.loads(Path(out, "best/model.json").read_text())
    return record["settings"]["alpha"], record["settings"]["seed"], record["epoch"]


def test_a_sweep_writes_prints_and_mirrors_the_table_then_extends(arguments, cli):
    status, printed, _ = cli("sweep", *arguments, "out")

    assert status == 0
    results = pd.read_csv("out/results.csv")
    assert " ".join(results.columns) == "trial alpha backbone seed split context metric value bags"
    assert len(results) == 4 * 2 * 5 * 14
    accuracy = results.query("metric == 'balanced_accuracy' and context == 'mean'")
    values = 100 * accuracy.query("split == 'test' and alpha == '100/0/0/0'")["value"]
    assert printed.splitlines()[2].endswith(f"{values.mean():.1f} ± {values.std():.1f}")
    assert cli("report", "out")[:2] == (0, printed)
    validation = accuracy.query("split == 'val'").groupby("alpha")["value"].mean()
    assert validation.nunique() == 2
    assert best_settings("out")[0] == validation.idxmax()
    mix = pd.read_csv("out/bags.csv").query("alpha == '40/20/20/20' and seed == 0")
    assert mix["slides"].tolist() == [5, 2, 2, 3]

    client, (parent,), children = runs_in("mlflow.db")
    assert {child.data.tags["mlflow.parentRunId"] for child in children} == {parent.info.run_id}
    by_trial = {child.data.tags["pcmil.trial"]: child for child in children}
    for row in results.itertuples():
        run = by_trial[row.trial].data
        assert run.metrics[f"{row.split}/{row.context}/{row.metric}"] == pytest.approx(row.value)
        assert (run.params["alpha"], run.params["lr"]) == (row.alpha, "0.0003")
    curve = client.get_metric_history(children[0].info.run_id, "epoch/val/2mm/auc")
    assert sorted(point.step for point in curve) == [1, 2, 3]
    assert "| 40/20/20/20 |" in parent.data.tags["mlflow.note.content"]
    artifacts = {artifact.path for artifact in client.list_artifacts(parent.info.run_id)}
    assert {"results.csv", "table.md", "best", "report.html", "tables"} <= artifacts

    written = {path: path.stat().st_mtime_ns for path in Path("out/trials").glob("*/*")}
    extended = pcmil.sweep(*arguments, "out", seed=[0, 1, 2])
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert extended["trial"].nunique() == len(runs_in("mlflow.db")[2]) == 6


def test_stores_are_compared_across_folds_and_missing_weights_are_no_failure(arguments, cli):
    cohort = planted_cohort(Path(), signal=3, width=8, store="better")[0]
    text = (
        "base: {epochs: 2, lr: 1e-3, folds: 2}\ntrials: [{name: pre, backbone: abmil-feather}, {}]"
    )
    stores = "features=store,better"
    status, printed, said = cli("sweep", write_text("s.yaml", text), cohort, "store", "out", stores)
    assert status == 0
    assert said.index("Not run: pre on better.") < said.index("Training")
    assert "Not run: pre on store." in printed
    results = pd.read_csv("out/results.csv")
    assert results.groupby(["features", "fold"])["trial"].nunique().tolist() == [1] * 4
    assert pcmil.Model.load("out").recipe.width == 8
    own = results.query("features == 'better' and split == 'test' and context == 'mean'")
    mean = own.query("metric == 'balanced_accuracy'")["value"].mean()
    assert f"on its own, the mean test Balanced accuracy is {100 * mean:.1f}." in printed
    assert cli("sweep", "s.yaml", cohort, "store", "out", "features=absent")[0] == 1


def test_a_search_runs_in_parallel_and_mirrors_every_trial(arguments):
    settings = {"budget": 7, "finalists": 2, "confirm_seeds": 1, "epochs": 4, "lr": 1e-3}
    results = pcmil.sweep("search", *arguments[1:], "out", **settings)
    trials = results.groupby("trial")[["stage", "pruned"]].first()
    assert (trials["stage"] == "search").sum() == 7
    assert trials["pruned"].any()
    mirrored = {run.data.tags["pcmil.trial"]: run.data.tags for run in runs_in("mlflow.db")[2]}
    assert {name: tags["pruned"] == "true" for name, tags in mirrored.items()} == dict(
        trials["pruned"]
    )
    assert "The search tried 7 settings" in pcmil.report("out")


def test_a_trial_does_not_depend_on_what_ran_before_it(arguments):
    forward = pcmil.sweep(*arguments, "a")
    backward = pcmil.sweep(*arguments, "b", alpha="40/20/20/20,slide-only", seed="1,0")
    keys = ["trial", "split", "context", "metric"]
    assert forward.set_index(keys)["value"].to_dict() == backward.set_index(keys)["value"].to_dict()


def test_test_labels_choose_neither_epoch_nor_winner(arguments):
    before = pcmil.sweep(*arguments, "a")
    rows = read_rows(arguments[1])
    for row in (row for row in rows if row["split"] == "test"):
        row["label"] = {"cancer": "benign", "benign": "cancer"}[row["label"]]
        name = "Tumor" if row["label"] == "cancer" else "Normal"
        write_geojson(row["annotations"], (name, shapely.box(0, 0, 6144, 2048)))
    write_cohort(arguments[1], rows)
    after = pcmil.sweep(*arguments, "b")
    assert (before["value"] != after["value"]).any()
    assert best_settings("a") == best_settings("b")
    assert (
        Path("a/best/model.safetensors").read_bytes()
        == Path("b/best/model.safetensors").read_bytes()
    )


def test_a_failed_trial_fails_the_sweep_and_spares_the_others(arguments, capsys):
    pcmil.sweep(*arguments, "out", alpha="slide-only")
    blocked = sorted(Path("out/trials").iterdir())[0]
    blocked.rename("elsewhere")
    blocked.write_text("a file where the trial's folder should go")
    with pytest.raises(IncompleteError, match="1 of 4 trials failed"):
        pcmil.sweep(*arguments, "out")
    assert "alpha=100/0/0/0 seed=0 failed: NotADirectoryError" in capsys.readouterr().err
    assert "Only 3 of 4 trials have finished" in pcmil.report("out")
    assert best_settings("out")[0] == "40/20/20/20"


def test_with_mlflow_down_the_run_finishes_and_is_mirrored_later(arguments, monkeypatch, cli):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        status, _, said = cli("train", *arguments[1:], "out", "epochs=1")
    assert status == 0
    assert "MLflow could not be written to" in said
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///elsewhere.db")
    assert (
        "1 of 1 trials are already finished" in cli("train", *arguments[1:], "out", "epochs=1")[2]
    )
    assert len(runs_in("elsewhere.db")[2]) == 1
    assert not Path("mlflow.db").exists()


def test_a_rerun_leaves_mlflow_alone_unless_its_database_has_changed(tmp_path, monkeypatch):
    cohort, store = planted_cohort(tmp_path / "own", slides=8)
    pcmil.train(cohort, store, "run", epochs=1)
    with monkeypatch.context() as patch:
        patch.setattr("pcmil.cluster.tracking.Tracker", lambda *_: pytest.fail("it connected"))
        pcmil.train(cohort, store, "run", epochs=1)
    client, _, (child,) = runs_in("mlflow.db")
    client.delete_run(child.info.run_id)
    pcmil.train(cohort, store, "run", epochs=1)
    assert [run.info.run_name for run in runs_in("mlflow.db")[2]] == [child.info.run_name]


def test_a_sweep_with_nothing_to_do_loads_no_heavy_library(arguments):
    pcmil.sweep(*arguments, "out", alpha="slide-only", seed=0)
    rerun = "import pcmil, sys; pcmil.sweep(*sys.argv[1:], alpha='slide-only', seed=0)"
    listed = "print({'torch', 'ray', 'mlflow', 'matplotlib'} & set(sys.modules))"
    words = [sys.executable, "-c", f"{rerun}; {listed}", *arguments, "out"]
    assert subprocess.run(words, capture_output=True, text=True).stdout == "set()\n"
