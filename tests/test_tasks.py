"""Grading, subtypes, survival and regression, from the cohort's cells to the scores."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from builders import (
    featured_cohort,
    read_rows,
    split_of,
    write_cohort,
    write_geojson,
    write_text,
)
from PIL import Image

import pcmil
from pcmil.cohort.annotations.coverage import read_annotations
from pcmil.cohort.entry import AnnotationFile, Slide
from pcmil.cohort.follow_up import follow_up
from pcmil.cohort.grades import grade_name, in_order, region_rank, scale_of
from pcmil.cohort.labels import number
from pcmil.errors import CohortError, SettingsError
from pcmil.grid import Frame
from pcmil.mil.settings import TrainSettings
from pcmil.mil.training import learning_rates

QUICK = {"epochs": 4, "lr": 1e-3}
TILES = np.array([[0, 0], [256, 0], [512, 0]])


def noise(index, tiles=8):
    return np.random.default_rng(index).normal(size=(tiles, 8))


def graded_cohort(folder, names=("benign", "Gleason 3", "Gleason 4", "Gleason 5")):
    """Two 1 mm regions a slide. The second is normal, or tumour of the slide's pattern."""
    rows, features = [], []
    for index in range(32):
        grade, shapes = index // 8, [("Normal", shapely.box(0, 0, 4096, 2048))]
        features.append(noise(index, 128))
        if grade:
            features[-1][np.arange(128) % 16 >= 8, grade] += 4
            shapes.append((f"G{grade + 2}", shapely.box(2048, 0, 4096, 2048)))
        outlines = write_geojson(folder / f"{index}.geojson", *shapes).name
        rows.append({"label": names[grade], "split": split_of(index), "annotations": outlines})
    return featured_cohort(folder, rows, features, columns=16)


@pytest.mark.parametrize(
    ("labels", "scale"),
    [
        ("benign, gleason3, Gleason 4, GLEASON_5", "pattern"),
        ("negative, 3+3, 3 + 4 = 7, Gleason 7 (4+3), 3+5, 4+4, 5+5", "score"),
        ("0, 1, 2, 3.0, 4, 5", "isup"),
        ("ISUP 0, ISUP 2, isup 4", "isup"),
        ("0, 6, 7, 10", "sum"),
        ("0, 3, 4, 5", None),
        ("G1, G2, G3", None),
        ("0, 1+, 2+, 3+", None),
    ],
)
def test_grades_are_ordered_and_their_scale_is_taken_only_where_it_is_plain(labels, scale):
    names = [grade_name(label) for label in labels.split(", ")]
    assert in_order(names[::-1]) == names
    assert scale_of(names) == scale


@pytest.mark.parametrize("labels", ["low, high", "benign, normal, 3", "t1, n2", "3+4, 7"])
def test_an_order_is_not_guessed(labels):
    assert in_order([grade_name(label) for label in labels.split(", ")]) is None


@pytest.mark.parametrize(
    ("g3", "g4", "g5", "score", "isup"),
    [
        (9, 0, 0, (3, 3), 1),
        (96, 4, 0, (3, 3), 1),
        (7, 3, 0, (3, 4), 2),
        (5, 5, 0, (4, 3), 3),
        (6, 3, 1, (3, 5), 4),
        (0, 9, 0, (4, 4), 4),
        (1, 6, 3, (4, 5), 5),
    ],
)
def test_a_region_is_graded_by_its_main_and_its_worst_pattern(g3, g4, g5, score, isup):
    areas = np.array([g5, g4, g3], float)
    assert region_rank(areas, "score") == (sum(score), score[0])
    assert region_rank(areas, "isup") == (isup,)


def test_outlines_give_each_tiles_patterns():
    path = write_geojson(
        "a.geojson",
        ("G4", shapely.box(0, 0, 512, 256)),
        ("Gleason 3", shapely.box(0, 0, 128, 256)),
        ("Normal", shapely.box(256, 0, 320, 256)),
        ("Tumor", shapely.box(512, 0, 768, 256)),
    )
    outlines = read_annotations([AnnotationFile(path)], {}, Frame(0.5))
    assert outlines.coverage(TILES, 256)[:, 0].tolist() == [1, 0.75, 1]
    assert outlines.pattern_coverage(TILES, 256).tolist() == [[0, 0.5, 0.5], [0, 0.75, 0], [0] * 3]


def test_raters_who_differ_on_the_pattern_still_agree_on_tumour():
    files = []
    for rater, values in enumerate([(3, 3, 3), (4, 3, 1), (1, 4, 1)]):
        Image.fromarray(np.array([values], np.uint8)).save(f"{rater}.png")
        files.append(AnnotationFile(Path(f"{rater}.png"), rater=str(rater)))
    mapping = {"3": "gleason3", "4": "gleason4", "1": "normal"}
    masks = read_annotations(files, mapping, Frame(0.5, (768, 256)))
    assert masks.coverage(TILES, 256)[:, 0].tolist() == [1, 1, 0]
    assert masks.pattern_coverage(TILES, 256).tolist() == [[0, 1, 0], [0, 0, 1], [0, 0, 0]]


def test_grading_learns_slides_and_regions_from_graded_outlines(tmp_path, cli):
    cohort, store = graded_cohort(tmp_path)
    settings = ["task=grading", "alpha=50/0/0/50", "epochs=6", "lr=1e-3"]
    status, table, said = cli("train", cohort, store.path, "out", *settings)
    assert status == 0
    assert "Bags (benign + gleason_3 + gleason_4 + gleason_5)" in said
    assert "10 + 2 + 2 + 2" in said
    assert table.startswith("Quadratic kappa on test")
    scores = pcmil.Model.load("out").evaluate(cohort, store).set_index("context")
    assert scores.loc[["slide", "1mm"], "bags"].tolist() == [8, 16]
    assert scores["quadratic_kappa"].min() > 0.9
    counted = pcmil.check(cohort, slides=False, task="grading").as_dict()["bags"][0]["bags"]
    assert counted == {"benign": 4, "gleason_3": 4, "gleason_4": 4, "gleason_5": 4}


def test_regions_get_no_grade_on_a_scale_that_could_be_another(tmp_path, capsys):
    graded = graded_cohort(tmp_path, names=(0, 3, 4, 5))
    assert pcmil.train(*graded, task="grading", epochs=1).task.contexts == ("slide",)
    assert "Set `grade_scale`" in capsys.readouterr().err
    with pytest.raises(SettingsError, match="needs regions with a grade"):
        pcmil.train(*graded, task="grading", alpha="balanced")
    pcmil.train(*graded, task="grading", grade_scale="isup", epochs=1)
    assert "dropped as a grade that no slide has: 8 at 4mm" in capsys.readouterr().err


def test_named_grades_need_an_order_and_subtypes_do_not(tmp_path):
    graded = graded_cohort(tmp_path, names=("none at all", "low", "Mid", "high"))
    with pytest.raises(CohortError, match="task=multiclass"):
        pcmil.train(*graded)
    with pytest.raises(CohortError, match="grades=benign,low,high"):
        pcmil.train(*graded, task="grading")
    with pytest.raises(CohortError, match="'high' is none of"):
        pcmil.train(*graded, task="grading", grades="none at all,low,mid")
    model = pcmil.train(*graded, task="ordinal", grades="none at all, low, mid, high", epochs=1)
    assert model.task.classes == ("none_at_all", "low", "mid", "high")
    table = pcmil.train(*graded, task="multiclass", **QUICK).evaluate(*graded)
    assert table.set_index("context").loc["slide", "macro_f1"] == 1


def test_survival_recovers_a_planted_hazard_by_patient(tmp_path):
    rng = np.random.default_rng(0)
    risks = rng.normal(size=120)
    deaths, losses = rng.exponential(np.exp(-2 * risks)), rng.exponential(3, 120)
    rows, features = [], []
    for index, patient in enumerate([*range(120), *range(40)]):
        time, died = min(deaths[patient], losses[patient]), deaths[patient] < losses[patient]
        cells = {"time": time, "event": "Dead" if died else "Alive"}
        rows.append({"patient_id": patient, "split": split_of(patient), **cells})
        features.append(noise(index) + 2 * risks[patient] * np.eye(8)[0])
    planted = featured_cohort(tmp_path, rows, features)
    model = pcmil.train(*planted, "out", task="survival", **QUICK)
    test = np.array([split_of(patient) == "test" for patient in range(120)])
    ordered = (deaths[test, None] < np.minimum(deaths, losses)[test]) & (deaths < losses)[
        test, None
    ]
    best_possible = (risks[test, None] > risks[test])[ordered].mean()
    row = pcmil.Model.load("out").evaluate(*planted).iloc[0]
    assert (row["context"], row["bags"]) == ("patient", 30)
    assert row["c_index"] > best_possible - 0.05 > 0.7
    events = [r["time"] for r in rows if (r["split"], r["event"]) == ("train", "Dead")]
    assert model.task.edges == pytest.approx(np.quantile(events, [0.25, 0.5, 0.75]))
    write_cohort(planted[0], [*read_rows(planted[0])[:-1], read_rows(planted[0])[-1] | {"time": 9}])
    write_text("a.csv", "slide_id,survival_days,event\na,300,1\n")
    write_text("b.csv", "slide_id,survival_months,event\nb,10,1\n")
    pooled = write_text("c.yaml", "sources: [{table: a.csv}, {table: b.csv}]")
    assert "in days and months" in str(pcmil.check(pooled, slides=False, task="survival"))
    with pytest.raises(CohortError, match="slides of 39 differ in `time`"):
        pcmil.train(*planted, task="survival")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"time": "12,5", "event": "1.0"}, (12.5, True)),
        ({"time": "3", "event": "0:LIVING"}, (3, False)),
        ({"time": "3", "censored": "1"}, (3, False)),
        ({"time": "3", "censored": "FALSE", "event": "deceased"}, (3, True)),
        ({"time": "3", "censored": "1", "event": "1"}, "contradict"),
        ({"time": "3", "event": "2"}, "Write 1 or 0"),
        ({"time": "0", "event": "1"}, "above 0"),
        ({"time": "1,234", "event": "1"}, "thousands or decimals"),
        ({"time": "2020-01-02", "event": "1"}, "bare number"),
        ({"time": "3"}, "survival needs"),
    ],
)
def test_follow_up_is_read_as_people_write_it_or_refused(cells, expected):
    slide = Slide("s", None, None, "p", **cells)
    if isinstance(expected, tuple):
        assert follow_up(slide) == expected
    else:
        with pytest.raises(CohortError, match=expected):
            follow_up(slide)


@pytest.mark.parametrize("cell", ["nan", "inf", "1e999", "12%", "1 000", ""])
def test_only_a_finite_bare_number_is_a_number(cell):
    with pytest.raises(CohortError):
        number(cell, "label")


def test_regression_predicts_in_the_labels_own_units(tmp_path):
    values = np.random.default_rng(0).uniform(-1, 1, 60)
    rows = [{"label": 1000 + 300 * value, "patient_id": i // 2} for i, value in enumerate(values)]
    features = [noise(i, 32) + 3 * value * np.eye(8)[0] for i, value in enumerate(values)]
    planted = featured_cohort(tmp_path, rows, features)
    model = pcmil.train(*planted, "out", task="regression", epochs=8, lr=3e-4)
    table = model.evaluate(*planted, by_patient=True).set_index("context")
    assert table.loc["slide", "r2"] > 0.8
    assert 1 < table.loc["slide", "mae"] < 70
    saved = pd.read_csv("out/results_by_patient.csv").query("split == 'test' and metric == 'mae'")
    assert saved["value"].item() == pytest.approx(table.loc["patient", "mae"])
    assert 2 * saved["bags"].item() == table.loc["slide", "bags"]


def test_a_patient_has_cancer_if_any_slide_does(tmp_path):
    rows = [{"label": int(i % 4 == 3), "patient_id": i // 2} for i in range(80)]
    planted = featured_cohort(tmp_path, rows, [noise(i) for i in range(80)])
    model = pcmil.train(*planted, "out", epochs=1)
    bags = pd.read_parquet(next(Path("out/trials").glob("*/predictions.parquet")))
    patients = bags.query("split == 'test'").groupby("patient")[["label", "logit"]].max()
    expected = np.logaddexp(0, (1 - 2 * patients["label"]) * patients["logit"]).mean()
    assert model.evaluate(*planted, by_patient=True).iloc[-1]["loss"] == pytest.approx(expected)
    assert pcmil.report("out").splitlines()[1].split()[-1] == "patient"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "survival", "alpha": "balanced"}, "regions have no label"),
        ({"select_on": "c_index"}, "`select_on` is one of balanced_accuracy"),
        ({"grades": "a,b"}, "need task=grading"),
        ({"fold": 1}, "needs `folds`"),
    ],
)
def test_settings_that_do_not_fit_the_task_are_refused(settings, message):
    with pytest.raises(SettingsError, match=message):
        TrainSettings.parse(settings, "train")


def test_the_schedule_warms_up_and_then_follows_a_cosine():
    settings = TrainSettings(epochs=10, warmup=0.05, lr=1)
    rates = np.concatenate([learning_rates(settings, epoch, 20) for epoch in range(1, 11)])
    assert rates[:10] == pytest.approx(np.arange(1, 11) / 10)
    assert rates[10:] == pytest.approx((1 + np.cos(np.pi * np.arange(190) / 190)) / 2)


def test_accumulation_clipping_and_the_selection_metric_take_effect(tmp_path, monkeypatch):
    import json

    import torch

    rows = [{"label": i % 2, "split": split_of(i)} for i in range(40)]
    planted = featured_cohort(tmp_path, rows, [noise(i) for i in range(40)])
    norms, step = [], torch.optim.AdamW.step

    def watched(optimizer):
        gradients = [p.grad for p in optimizer.param_groups[0]["params"]]
        norms.append(torch.nn.utils.get_total_norm(gradients).item())
        step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", watched)
    settings = {"accumulate": 8, "clip_norm": 0.01, "select_on": "NLL", "epochs": 6, "lr": 3e-3}
    model = pcmil.train(*planted, "out", min_updates=0, **settings)
    assert norms == pytest.approx([0.01] * 3 * 6, rel=1e-3)
    record = json.loads(next(Path("out/trials").glob("*/trial.json")).read_text())
    assert model.epoch == 1 + np.argmin([e["val"]["slide"]["loss"] for e in record["epochs"]])


def test_a_clinical_table_is_joined_by_patient():
    write_text("slides.csv", "slide_id,patient\na,P1\nb,p1\nc,P2\n")
    write_text("clinic.csv", "Follow-up\n\nCase ID;Months;Status\nP1;12,5;dead\nP9;1;alive\n")
    text = "sources: [{table: slides.csv, patients: {table: clinic.csv}, columns: %s}]"
    cohort = pcmil.Cohort.read(write_text("c.yaml", text % "{time: months, event: status}"))
    assert [(s.time, s.event) for s in cohort] == [("12,5", "dead")] * 2 + [(None, None)]
    assert "has no row for P2" in cohort.warnings[0]
    write_text("clinic.csv", "patient,months,status\nP1,12,dead\nP1,13,dead\n")
    with pytest.raises(CohortError, match="rows for P1 that differ"):
        pcmil.Cohort.read("c.yaml")
    with pytest.raises(SettingsError, match="Did you mean `sheet`"):
        pcmil.Cohort.read(write_text("c.yaml", "sources: [{patients: {table: a, shet: b}}]"))
