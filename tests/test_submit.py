"""What `pcmil submit` ships and refuses. Jobs themselves run in tests/slow."""

import shutil
import zipfile
from pathlib import Path

import pytest
from builders import write_text

from pcmil.cluster import arrival, jobs, packing
from pcmil.cohort.cohort import Cohort
from pcmil.errors import PcmilError

LASTING = ["s3://b/store", "/data/out"]


@pytest.fixture
def ship(cli, monkeypatch, tmp_path):
    """Submit to a folder that stands for the job's. Return the names of the files that came."""

    def unpack(_cluster, packed, _wait):
        with zipfile.ZipFile(packed.write(tmp_path / "job.zip")) as archive:
            archive.extractall(tmp_path / "job")
        return 0

    def run(*words):
        status, _, said = cli("submit", "cluster.yaml", "--", *words)
        assert status == 0, said
        return sorted(path.name for path in (tmp_path / "job/files").rglob("*") if path.is_file())

    monkeypatch.setattr(jobs, "submit", unpack)
    return run


def on_arrival():
    return arrival.arguments(Path("job").resolve())


def test_a_pooled_cohort_arrives_whole_and_without_its_slides(ship):
    write_text("mine/sweep.yaml", "grid: {seed: [0, 1]}")
    write_text("mine/all/all.yaml", "include: [../a/a.yaml, ../b/b.csv]")
    write_text(
        "mine/a/a.yaml",
        "sources: [{table: a.csv, splits: splits.csv, patients: {table: ../clinical.csv},\n"
        "  slides: 'images/{slide_id}.tif', annotations: 'images/{slide_id}_mask.tif'}]",
    )
    write_text("mine/a/a.csv", "slide_id,patient_id\na1,p1\nunused,p1")
    write_text("mine/a/splits.csv", "train,val,test\na1,,")
    write_text("mine/clinical.csv", "patient_id,label\np1,cancer")
    rows = f"b1,/data/b1.svs,benign,val,b1.xml\nb2,b2.svs,benign,test,{Path.cwd()}/mine/b/b2.xml"
    write_text("mine/b/b.csv", f"slide_id,path,label,split,annotations\n{rows}")
    for name in ("a1.tif", "a1_mask.tif", "unused_mask.tif"):
        write_text(f"mine/a/images/{name}", name)
    for name in ("b1.xml", "b2.xml", "b2.svs", "notes.txt"):
        write_text(f"mine/b/{name}", name)

    arrived = ship("sweep", "mine/sweep.yaml", "mine/all/all.yaml", *LASTING)
    shutil.rmtree("mine")

    described = ["a.csv", "a.yaml", "all.yaml", "b.csv", "clinical.csv", "splits.csv", "sweep.yaml"]
    assert arrived == sorted([*described, "a1_mask.tif", "b1.xml"])
    _, sweep, cohort, *rest = on_arrival()
    assert (Path(sweep).read_text(), rest) == ("grid: {seed: [0, 1]}", LASTING)
    a1, b1, _ = Cohort.read(cohort)
    assert (a1.label, a1.split, str(b1.path)) == ("cancer", "train", "/data/b1.svs")
    assert [s.annotations[0].path.read_text() for s in (a1, b1)] == ["a1_mask.tif", "b1.xml"]


def test_outlines_are_shipped_for_slides_that_only_the_cluster_can_list(ship):
    write_text("c.yaml", "sources: [{slides: '/data/*.svs', annotations: 'drawn/{slide_id}.xml'}]")
    write_text("drawn/a.xml")
    assert ship("check", "c.yaml") == ["a.xml", "c.yaml"]


def test_a_slide_that_is_also_named_as_its_own_mask_is_not_shipped(ship):
    write_text("c.csv", "slide_id,path,annotations\na,a.tif,a.tif")
    write_text("a.tif")
    assert ship("check", "c.csv") == ["c.csv"]


def test_relative_slides_are_used_only_where_the_cluster_sees_that_same_cohort(ship, capsys):
    cohort = write_text("c.csv", "slide_id,path\na,a.tif").resolve()
    ship("extract", "c.csv", "/data/store")
    assert on_arrival()[1] == str(cohort)

    write_text(cohort, "slide_id,path\nanother,a.tif")
    assert Path(on_arrival()[1]).read_text() == "slide_id,path\na,a.tif"
    assert "slides are never shipped" in capsys.readouterr().err


def test_annotations_too_large_to_ship_must_be_seen_by_the_cluster(ship, monkeypatch):
    monkeypatch.setattr(packing, "MAX_BYTES", 1000)
    cohort = write_text("c.csv", "slide_id,path,annotations\na,/data/a.tif,a.xml").resolve()
    write_text("a.xml", 1000 * "x")
    assert ship("check", "c.csv") == ["c.csv"]
    assert on_arrival()[1] == str(cohort)
    cohort.unlink()
    with pytest.raises(PcmilError, match="too large to ship"):
        on_arrival()


@pytest.mark.parametrize(
    "words",
    [
        ["sweep", "alpha", "/data/c.csv", "s3://b/it's $HOME", '/a "b"; `c`', "seed=0, 1"],
        ["predict", "models:/mine/1", "/data/a.svs", "--out=/data/maps", "--with", 32 * "a"],
    ],
)
def test_what_is_on_the_cluster_arrives_as_typed(ship, words):
    assert ship(*words) == []
    assert on_arrival() == words


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["sweep", "alpha", "c.csv", "store", "/out"], 1, "store is a relative path"),
        (["train", "c.csv", "/store", "runs/a"], 1, "runs/a is a relative path"),
        (["extract", "c.csv", "/store", "--weights=w.pt"], 1, "w.pt is a relative path"),
        (["predict", "/run", "a.tif", "--out", "/maps"], 1, "a.tif is a relative path"),
        (["predict", "/run", "c.csv", "--out", "maps"], 1, "maps is a relative path"),
        (["train", "c.csv", *LASTING, "backbone_weights=w.pt"], 1, "w.pt is a relative path"),
        (["demo"], 1, "pcmil-demo is a relative path"),
        (["check", "absent.csv"], 1, "no cohort file at"),
        (["sweep", "absent.yaml", "c.csv", *LASTING], 1, "no sweep at"),
        (["check", "c.csv"], 1, "c.csv is no cluster file"),
        (["sweep", "alpha", "c.csv"], 2, "Missing argument"),
        (["train", "c.csv", *LASTING, "epochs"], 2, "KEY=VALUE"),
        (["ui"], 2, "cannot be submitted"),
    ],
)
def test_a_job_that_could_not_work_is_refused_before_it_is_sent(cli, words, status, message):
    write_text("c.csv", "slide_id,path\na,a.tif")
    write_text("a.tif")
    outcome = cli("submit", "c.csv", "--", *words)
    assert outcome[0] == status
    assert message in outcome[2]
