"""Whole commands on S3, with a real Ray."""

from pathlib import Path

from builders import slide_cohort, write_text
from s3_server import contents, upload

import pcmil

SWEEP = "base: {epochs: 2}\ngrid: {alpha: [100/0/0/0, 50/0/0/50]}"


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def visible(files):
    return {name: content for name, content in files.items() if not name.startswith(".")}


def test_a_sweep_on_s3_gives_the_bytes_that_it_gives_on_a_disk(bucket, weights, tmp_path, request):
    slide_cohort(tmp_path / "in")
    write_text("in/sweep.yaml", SWEEP)
    upload("in", f"{bucket}/in")
    request.getfixturevalue("ray_cluster")
    options = {"encoder": "resnet18", "weights": weights, "input_px": 32}
    for root in (bucket, "."):
        names = ("in/sweep.yaml", "in/cohort.csv", "store", "run")
        pcmil.sweep(*(f"{root}/{name}" for name in names), **options)
    for name in ("store", "run"):
        assert visible(contents(f"{bucket}/{name}")) == visible(files_in(name))
    assert "store/s7.parquet" in contents(bucket) and "run/results.csv" in contents(bucket)
