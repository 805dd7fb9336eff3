"""report.html and its tables, from run folders that are trained in this process."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from builders import featured_cohort, planted_cohort, read_rows, write_cohort, write_text
from scipy.special import logit

import pcmil
from pcmil.cluster.train_job import complete_run, in_this_process
from pcmil.errors import StoreError
from pcmil.features.store import Store
from pcmil.reports.exports import Cell, Line, Table
from pcmil.storage import exclusive
from pcmil.workflows.estimates import Estimates
from pcmil.workflows.results import Results
from pcmil.workflows.rows import Rows
from pcmil.workflows.run_folder import RunFolder
from pcmil.workflows.sweep_file import plan_sweep
from pcmil.workflows.verdict import verdict

ODD = "=<b>a_1</b> & 5% | $x$"
BASE = "base: {epochs: 1, lr: 1e-3, backbone: max}\n"
GRID = f"""
trials:
  - {{name: pre, backbone: abmil-feather}}
  - {{name: Pooled, backbone: mean}}
  - {{name: Plain}}
  - {{name: '{ODD}', alpha: 40/20/20/20}}
grid: {{seed: [0, 1]}}
"""


def run(planted, text="", out="out", **overrides):
    plan = plan_sweep(write_text(Path(out).with_suffix(".yaml"), BASE + text), overrides)
    names = {trial.settings.features for trial in plan.trials}
    stores = {name: Store(name or planted[1]) for name in names}
    cohort = pcmil.Cohort.read(planted[0])
    return complete_run(plan, cohort, stores, RunFolder(out), in_this_process, track=False)


def report_of(out):
    paths = [*Path(out).glob("report.*"), *Path(out).glob("tables/*")]
    return {str(path.relative_to(out)): path.read_bytes() for path in paths}


def parts_of(out="out"):
    """The ids of the page's tables and figures."""
    pcmil.report(out)
    return set(re.findall(r'id="(\w+)"', Path(out, "report.html").read_text()))


def opening(out="out"):
    results = Results(RunFolder(out))
    return " ".join(verdict(results, Rows(results), Estimates(results)))


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    cohort, store = planted_cohort(tmp_path_factory.mktemp("planted"), slides=48, signal=0.7)
    rows = [row | {"dataset": row["dataset"].replace("lab1", ODD)} for row in read_rows(cohort)]
    return write_cohort(cohort, rows), store


@pytest.fixture(scope="module")
def built(planted):
    out = planted[0].with_name("built")
    run(planted, GRID, out)
    pcmil.report(out)
    return out


@pytest.fixture
def out(built):
    return shutil.copytree(built, Path("out"))


def test_the_long_tables_hold_the_means_of_results_csv_and_their_differences(out):
    results = pd.read_csv(out / "results.csv").query("split == 'test'")
    by_seed = results.pivot(index=["name", "context", "metric"], columns="seed", values="value")
    scores, gains = (
        pd.read_csv(out / f"tables/{name}.csv").set_index(["setting", "context", "metric"])
        for name in ("intervals", "differences")
    )
    own = scores.loc[by_seed.index]
    assert own["value"].to_numpy() == pytest.approx(by_seed.mean(axis=1), abs=1e-6)
    assert own["seed_sd"].to_numpy() == pytest.approx(by_seed.std(axis=1), abs=1e-6)
    assert ((own["low"] <= own["value"]) & (own["value"] <= own["high"])).all()
    assert set(own[own["few_cancers"]].reset_index()["metric"]) == {"specificity_at_98"}
    apart = by_seed.loc[f"'{ODD}"] - by_seed.loc["Plain"]
    gain = gains.loc[f"'{ODD}"].loc[apart.index]
    assert set(gain["baseline"]) == {"Plain"}
    assert gain["value"].to_numpy() == pytest.approx(apart.mean(axis=1), abs=1e-6)
    assert gain["seed_sd"].to_numpy() == pytest.approx(apart.std(axis=1), abs=1e-6)
    refitted = by_seed.loc["Plain", "1mm", "calibrated_balanced_accuracy"].mean()
    row = scores.sort_index().loc["Plain, recalibrated", "1mm", "balanced_accuracy"]
    assert row["value"] == pytest.approx(refitted, abs=1e-6)
    printed = pcmil.report(out)
    assert f" {100 * refitted:.1f} ±" in re.search("Plain +slide-only, recalibrated.*", printed)[0]
    assert printed.endswith(f"Report: {out.resolve()}/report.html")


def test_the_page_is_whole_makes_no_request_and_shows_names_as_text(out, browser):
    browser.goto((out / "report.html").resolve().as_uri())
    assert browser.inner_text("#verdict") == opening()
    assert browser.locator("main b").count() == 0
    assert ODD in browser.inner_text("#balanced_accuracy")
    assert ODD in browser.inner_text("#by_dataset")
    assert "not run" in browser.inner_text("#balanced_accuracy tr:has-text('pre')")
    assert "Not run: pre." in browser.inner_text("#warnings")
    widths = browser.eval_on_selector_all("figure img", "all => all.map(i => i.naturalWidth)")
    assert len(widths) >= 3
    assert all(widths)
    colour = "all => all.map(cell => getComputedStyle(cell).backgroundColor)"
    assert len(set(browser.eval_on_selector_all("#balanced_accuracy td", colour))) > 2


def test_exports_keep_text_as_text():
    lines = [Line([ODD], [Cell("-1.0", "-2.0 to +0.5")]), Line(["[α]\n\\input{x}"], [Cell("1")])]
    files = {k: v.decode() for k, v in Table("t", "T, %", ["A", "B"], lines).files().items()}
    assert files["t.csv"].splitlines()[1] == f"'{ODD},'-1.0 (-2.0 to +0.5)"
    assert r"| =\<b\>a\_1\</b\> \& 5% \| \$x\$ |" in files["t.md"]
    assert r"a\_1\textless{}/b\textgreater{} \& 5\% \textbar{} \$x\$ & $-$1.0" in files["t.tex"]
    assert r"{[}$\alpha${]} \textbackslash{}input\{x\} & 1 \\" in files["t.tex"]


def test_another_process_rebuilds_the_same_bytes_elsewhere_without_torch(out, built):
    shutil.rmtree(out / "tables")
    code = "import sys, pcmil; pcmil.report('out'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert report_of(out) == report_of(built)


def test_a_current_report_is_not_recomputed(out, monkeypatch):
    monkeypatch.setattr(Estimates, "_draw", None)
    assert "on validation is" in pcmil.report(out)


def test_a_busy_or_read_only_folder_still_prints_the_verdict(out, monkeypatch, capsys):
    def refuse(*_):
        raise PermissionError("Read-only file system")

    (out / "report.html").unlink()
    with exclusive(out):
        busy = pcmil.report(out)
    monkeypatch.setattr("filelock.FileLock.acquire", lambda *_, **__: refuse())
    assert pcmil.report(out) == busy
    assert " ".join(busy.split()).endswith(opening())
    assert "Read-only file system" in capsys.readouterr().err
    assert not (out / "report.html").exists()


def test_a_new_plan_removes_the_report_but_not_the_users_files(out):
    write_text(out / "tables/mine.tex", "mine")
    folder = RunFolder(out)
    folder.plan(folder.record().model_copy(update={"trials": folder.record().trials[:2]}))
    assert report_of(out) == {"tables/mine.tex": b"mine"}


@pytest.mark.parametrize("name", ["report.html", "report.json", "tables/auc.csv"])
def test_a_foreign_folders_report_is_left_alone(planted, name):
    write_text(f"out/{name}", "mine")
    with pytest.raises(StoreError, match="is no pcmil run folder"):
        pcmil.train(*planted, "out")


def test_a_failed_seed_is_named_and_its_row_is_not_scored(out):
    failed = next(t for t in RunFolder(out).record().trials if t.name == "Pooled")
    shutil.rmtree(out / "trials" / failed.id)
    warning = {"warnings": ["α 80/12/4/4: /home/me/outlines/s1.xml is empty."]}
    RunFolder(out).plan(RunFolder(out).record().model_copy(update=warning))
    pcmil.report(out)
    assert "α 80/12/4/4: s1.xml is empty." in (out / "report.html").read_text()
    assert "A trial of Pooled failed" in (out / "report.html").read_text()
    assert "Pooled,not finished," in (out / "tables/auc.csv").read_text()


def plant(out, name, by_seed):
    """Make `name` win validation, and call that share of each seed's test bags rightly."""
    for trial in RunFolder(out).record().trials:
        path = out / "trials" / trial.id
        record = json.loads((path / "trial.json").read_text())
        for scores in record["scores"]["val"].values():
            scores["balanced_accuracy"] = 0.9 if trial.name == name else 0.6
        (path / "trial.json").write_text(json.dumps(record))
        # Many patients, so that their noise is small.
        table = pd.read_parquet(path / "predictions.parquet")
        table = pd.concat(table.assign(patient=table["patient"] + f"_{n}") for n in range(30))
        share = by_seed[trial.settings.seed] if trial.name == name else 0.7
        is_right = np.random.default_rng(0).random(len(table)) < share
        table["logit"] = logit(np.where(is_right == table["label"], 0.9, 0.1))
        table.to_parquet(path / "predictions.parquet")


@pytest.mark.parametrize(
    ("by_seed", "judgement"),
    [
        ((0.9, 0.9), "better, and beyond noise"),
        ((0.5, 0.5), "worse, and beyond noise"),
        ((0.7, 0.7), "within noise"),
        ((0.99, 0.65), "better on average, but not established"),
    ],
)
def test_the_verdict_judges_validations_winner_by_patients_and_seeds(out, by_seed, judgement):
    plant(out, ODD, by_seed)
    assert opening().startswith(f"The winner on validation is {ODD}.")
    assert f"against Plain: {judgement}" in opening()


def test_one_seed_is_not_enough(out):
    plant(out, ODD, (0.9, 0.9))
    record = RunFolder(out).record()
    first = [trial for trial in record.trials if trial.settings.seed == 0]
    RunFolder(out).plan(record.model_copy(update={"trials": first}))
    assert "better on this seed, but one seed cannot show" in opening()


def test_a_baseline_that_wins_claims_no_gain(out):
    plant(out, "Pooled", (0.5, 0.5))
    assert "Pooled, the baseline itself, so no gain over it is claimed" in opening()


def test_baselines_are_the_slide_only_twin_or_else_abmil_and_paths_are_short(planted, tmp_path):
    other = planted_cohort(tmp_path, slides=48, width=8, store="other")[1]
    stores = [str(shutil.copytree(planted[1].path, tmp_path / "first")), str(other.path)]
    text = "trials: [{}, {alpha: balanced}, {backbone: abmil, epochs: 2}]"
    rows = Rows(run(planted, text, features=stores))
    named = {row.label: row.baseline and row.baseline.label for row in rows.trained}
    label = "{}, backbone={}, features={}, epochs={}".format
    reference = label("slide-only", "abmil", "first", 2)
    assert named[reference] is None
    assert named[label("slide-only", "max", "other", 1)] == reference
    assert named[label("α 60/24/8/8", "max", "other", 1)] == label("slide-only", "max", "other", 1)
    pcmil.report("out")
    assert not any(str(tmp_path).encode() in each for each in report_of("out").values())


def test_across_folds_the_verdict_is_of_each_folds_own_choice(planted):
    rows = [{k: v for k, v in row.items() if k != "split"} for row in read_rows(planted[0])]
    cohort = write_cohort(planted[0].with_name("folds.csv"), rows)
    results = run((cohort, planted[1]), "grid: {alpha: [slide-only, balanced]}", folds=2)
    for trial in results.tested:  # each setting wins one fold
        path = Path("out/trials", trial.id, "trial.json")
        record = json.loads(path.read_text())
        for scores in record["scores"]["val"].values():
            scores["balanced_accuracy"] = float(trial.settings.is_slide_only == trial.settings.fold)
        path.write_text(json.dumps(record))
    table = results.table.query("split == 'test' and context == 'mean'")
    table = table.query("metric == 'balanced_accuracy'").set_index(["alpha", "fold"])["value"]
    mean = (table["60/24/8/8", 0] + table["100/0/0/0", 1]) / 2
    assert opening().startswith("The folds chose different settings")
    assert f"is {100 * mean:.1f}%" in opening()
    assert {"by_fold", "landscape"} <= parts_of()


def test_a_search_shows_its_progress_and_advice_and_tests_only_finalists(planted):
    rows = read_rows(planted[0])
    rows = [row | {"annotations": ""} if row["slide_id"] == "s00" else row for row in rows]
    cohort = write_cohort(planted[0].with_name("bare.csv"), rows)
    run((cohort, planted[1]), "search: {budget: 5, finalists: 1, confirm_seeds: 1}", epochs=2)
    assert {"landscape", "epochs", "annotated", "annotate_next"} <= parts_of()
    assert pd.read_csv("out/tables/annotate_next.csv")["Slide"].tolist() == ["s00"]
    assert pd.read_csv("out/tables/intervals.csv")["alpha"].nunique() <= 2
    assert opening().startswith("The winner of the search on validation is")


@pytest.mark.parametrize(
    ("task", "metric", "figures"),
    [
        ("binary", "balanced_accuracy", {"roc", "raw"}),
        ("multiclass", "macro_f1", {"raw"}),
        ("grading", "quadratic_kappa", {"raw"}),
        ("regression", "r2", set()),
        ("survival", "c_index", set()),
    ],
)
def test_each_task_is_reported_without_annotations(tmp_path, task, metric, figures):
    kinds = 2 if task == "binary" else 3
    rows = [
        {"label": i % kinds, "time": 1 + i, "event": int(i % 5 > 0), "dataset": f"lab{i // 45}"}
        for i in range(90)
    ]
    features = [np.random.default_rng(i).normal(i % kinds, 3, (4, 4)) for i in range(90)]
    run(featured_cohort(tmp_path, rows, features), task=task, lr=[1e-3, 1e-2])
    parts = parts_of()
    assert {metric, f"{metric}_difference", "by_dataset", "bags"} <= parts
    assert parts & {"roc", "raw", "landscape"} == figures
    scores = pd.read_csv("out/tables/intervals.csv").query("metric == @metric")
    assert len(scores) == 2
    assert (scores["low"] < scores["high"]).all()


def test_without_a_test_split_nothing_is_claimed(planted):
    rows = [row for row in read_rows(planted[0]) if row["split"] != "test"]
    run((write_cohort(planted[0].with_name("untested.csv"), rows), planted[1]))
    assert "There is no test split" in pcmil.report("out")
    assert set(pd.read_csv("out/tables/intervals.csv")["split"]) == {"val"}
