import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from builders import (
    GLASS,
    TINY,
    read_rows,
    section,
    slide_cohort,
    write_cohort,
    write_geojson,
    write_slide,
    write_text,
)
from shapely import box

import pcmil
from pcmil.errors import CohortError


def test_every_problem_is_reported_in_one_pass(cli):
    names = ["fine", "unknown-class", "off-tissue", "same-patient", "no-outlines", "benign"]
    for seed, name in enumerate(names):
        write_slide(f"{name}.tif", section(seed=seed))
    shutil.copy("fine.tif", "copy.tif")
    write_slide("no-mpp.tif", section(), None)
    write_slide("dpi.tif", section(), 25_400 / 72)
    write_slide("blank.tif", np.full((512, 512, 3), GLASS, np.uint8))
    Path("cut.tif").write_bytes(Path("fine.tif").read_bytes()[:5000])
    names += ["copy", "no-mpp", "dpi", "blank", "cut", "absent", "bad-row"]
    rows = {
        n: {"slide_id": n, "path": f"{n}.tif", "label": 1, "split": "train", "dataset": "A"}
        for n in names
    }
    rows["unknown-class"]["annotations"] = write_geojson("u.json", ("CaP", box(300, 300, 900, 700)))
    rows["off-tissue"]["annotations"] = write_geojson("o.json", ("Tumor", box(0, 800, 1500, 1024)))
    rows["no-outlines"]["annotations"] = "nowhere.xml"
    rows["same-patient"] |= {"patient_id": "fine", "split": "test"}
    rows["copy"]["split"] = "val"
    rows["benign"] |= {"label": 0, "dataset": "B"}
    rows["bad-row"]["mpp"] = "20x"

    status, printed, _ = cli("check", write_cohort("c.csv", list(rows.values())), "--json")

    problems = json.loads(printed)["problems"]
    assert status == 1
    for slide_id, severity, words in [
        ("unknown-class", "error", '"CaP"'),
        ("off-tissue", "error", "miss the tissue"),
        ("no-outlines", "error", "nowhere.xml does not exist"),
        ("fine", "error", "same-patient (test)"),
        ("fine", "error", "copy (val)"),
        ("no-mpp", "error", "does not say its resolution"),
        ("dpi", "error", "72 dpi"),
        ("cut", "error", "unreadable"),
        ("absent", "error", "does not exist"),
        ("bad-row", "error", "`mpp` is '20x'"),
        ("blank", "warning", "No tissue"),
        (None, "warning", "A (all cancer), B (all benign)"),
        (None, "warning", "val split needs both"),
    ]:
        matching = [p for p in problems if (p["slide_id"], p["severity"]) == (slide_id, severity)]
        assert any(words in problem["message"] for problem in matching), words
    assert sum(problem["severity"] == "error" for problem in problems) == 10
    assert len({(problem["slide_id"], problem["message"]) for problem in problems}) == len(problems)


def test_a_sound_cohort_shows_its_bags_mixes_tiles_and_disk(tmp_path, cli):
    cohort = slide_cohort(tmp_path)
    status, printed, _ = cli("check", cohort)
    assert status == 0
    assert ["train", *["2", "+", "2"] * 4] in [line.split() for line in printed.splitlines()]
    for words in (
        "640 tiles",
        "2 MB with uni2-h",
        "Reachable α: 100/0/0/0, 80/20/0/0",  # a tenth of four slides is none
        "under 50 cancer",
    ):
        assert words in printed
    write_cohort(cohort, [row | {"annotations": ""} for row in read_rows(cohort)])
    assert not pcmil.check(pcmil.Cohort.read(cohort)).reachable["60/24/8/8"]


def test_without_slides_areas_come_from_the_cohorts_mpp(cli):
    write_geojson("a.json", ("Tumor", box(0, 0, 4000, 4000)), ("Stroma", box(0, 0, 8000, 8000)))
    write_text(
        "c.csv",
        "slide_id,path,label,split,annotations,mpp\n007,x.svs,1,test,a.json,0.25\nb,y.svs,0,test,a.json,",
    )
    status, printed, _ = cli("check", "c.csv", "--no-slides", "--json")
    first, second = json.loads(printed)["slides"]
    assert status == 0
    assert [first[key] for key in ("slide_id", "label", "split", "patient_id", "mpp")] == [
        "007",
        "1",
        "test",
        "007",
        0.25,
    ]
    assert first["annotated_mm2"] == pytest.approx({"tumor": 1, "normal": 0, "stroma": 3})
    assert (second["mpp"], second["annotated_mm2"]["tumor"]) == (None, None)


@pytest.mark.parametrize(
    ("labels", "ok"),
    [
        ("AB", False),
        ("012", True),
        (["cancer", "benign", "bening"], False),
        ("  ", True),
        ("1 ", False),
    ],
)
def test_grades_and_unlabelled_cohorts_pass_but_an_unclear_pair_does_not(labels, ok):
    rows = [{"slide_id": f"s{i}", "label": label} for i, label in enumerate(labels)]
    findings = pcmil.check(write_cohort("c.csv", rows), slides=False)
    assert findings.ok == ok
    assert "label" in findings.problems[0].message


def test_a_table_that_gives_no_slides_has_only_that_said_of_it():
    (problem,) = pcmil.check(write_text("c.csv", "name,label\na,1")).problems
    assert "slide_id" in problem.message


def test_patient_ids_that_say_unknown_are_not_one_patient():
    text = "slide_id,patient_id,split\na,NA,train\nb,NA,test\nc,-,val\nd,,val"
    cohort = pcmil.Cohort.read(write_text("c.csv", text))
    assert [slide.patient_id for slide in cohort] == list("abcd")
    assert cohort.warnings[0].startswith("4 rows of c.csv have no patient id")


def test_a_file_that_is_no_cohort_is_still_answered_in_json(cli):
    status, printed, _ = cli("check", write_text("c.yaml", "sources: 3"), "--json")
    assert (status, json.loads(printed)["slides"]) == (1, [])


def test_a_sweep_refuses_what_would_stop_training_before_embedding_anything(tmp_path, weights):
    cohort = slide_cohort(tmp_path, slides=2)
    write_geojson("s1.geojson", ("CaP", box(0, 0, 900, 900)))
    Path("s0.tif").unlink()
    with pytest.raises(CohortError, match=r"(?s)s0.tif does not exist.*val split needs both.*CaP"):
        pcmil.sweep("alpha", cohort, "store", "out", weights=weights, **TINY)
    assert not Path("store").exists()
