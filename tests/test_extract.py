"""`extract`, on a real Ray without GPUs."""

import json
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from builders import GLASS, PINK, TINY, damage_tile, section, texture, write_cohort, write_slide
from encoder_builders import model_with_its_own_code
from PIL import Image

import pcmil
from pcmil.cluster.capacity import Node
from pcmil.cluster.extraction import cpu_actors
from pcmil.errors import EncoderError, IncompleteError, StoreError
from pcmil.features.embedding import load_embedder
from pcmil.workflows.bottleneck import StageSeconds

pytestmark = pytest.mark.usefixtures("ray_cluster")

IDS = ["007", "7", "1e3", "NA", "../a/b"]


def good_rows():
    for number in range(len(IDS)):
        write_slide(f"{number}.tif", section(seed=number))
    return [{"slide_id": name, "path": f"{number}.tif"} for number, name in enumerate(IDS)]


def written_at(store):
    return {name: store.shard_path(name).stat().st_mtime_ns for name in store.slide_ids}


def test_bad_slides_are_reported_and_the_rest_finish(cli, weights):
    pixels = texture(2304, 2560)
    write_slide("large.tif", pixels, compression="lzw")
    write_slide("blank.tif", np.full((512, 512, 3), GLASS, np.uint8))
    write_slide("no-mpp.tif", section(), None)
    for name, indices in (("one-bad-tile", [1]), ("ruined", range(6))):
        write_slide(f"{name}.tif", texture(1024, 1024))
        for index in indices:
            damage_tile(f"{name}.tif", index)
    names = ["large", "blank", "no-mpp", "absent", "one-bad-tile", "ruined"]
    write_cohort("c.csv", good_rows() + [{"slide_id": n, "path": f"{n}.tif"} for n in names])

    options = ["--encoder", "resnet18", "--weights", weights, "--input-px", 32]
    status, _, said = cli("extract", "c.csv", "store", *options)

    assert status == 1
    for words in (
        "3 of 11 slides failed",
        "no-mpp.tif does not say its resolution",
        "absent.tif does not exist",
        "6 of 16 tiles cannot be decoded",
        "No tissue was found in blank",
        "one-bad-tile (1)",
        "tiles/s",
        " was the limit: reading took ",
    ):
        assert words in said
    store = pcmil.Store("store")
    assert sorted(store.slide_ids) == sorted([*IDS, "large", "blank", "one-bad-tile"])
    assert not Path("a").exists()
    assert (store.info("blank").tiles, store.info("one-bad-tile").tiles) == (0, 15)
    assert all(Image.open(store.thumbnail_path(name)).width > 1 for name in store.slide_ids)

    table = pq.read_table("store/large.parquet")
    assert table.schema.field("feature").type == pa.list_(pa.float16(), 512)
    assert json.loads(table.schema.metadata[b"pcmil"])["recipe"]["mpp"] == 0.5
    rows = pd.read_parquet("store/large.parquet")
    lattice = [(x, y) for y in range(0, 2304, 256) for x in range(0, 2560, 256)]
    assert list(zip(rows.x, rows.y, strict=True)) == lattice
    embed = load_embedder(store.recipe, weights)
    expected = embed(np.stack([pixels[y : y + 256, x : x + 256] for x, y in lattice]))
    np.testing.assert_allclose(np.stack(rows.feature), expected, rtol=2e-3, atol=1e-4)


def test_running_again_redoes_exactly_what_is_stale(weights):
    rows = good_rows()
    store = pcmil.extract(write_cohort("c.csv", rows), "store", weights=weights, **TINY)
    before, first = written_at(store), store.read("NA").features
    shutil.copy("0.tif", "moved.tif")
    rows[0]["path"] = "moved.tif"
    Path("1.tif").unlink()
    assert written_at(pcmil.extract(write_cohort("c.csv", rows), "store")) == before

    write_slide("2.tif", section(seed=9))
    shard = store.shard_path("NA").read_bytes()
    store.shard_path("NA").write_bytes(shard[:2000] + bytes(8) + shard[2008:])
    store.shard_path("../a/b").write_bytes(shard[: len(shard) // 2])
    write_slide("new.tif", section())
    rows.append({"slide_id": "new", "path": "new.tif"})
    rows[0]["mpp"] = "0.25"
    after = written_at(pcmil.extract(write_cohort("c.csv", rows), "store"))

    assert [name for name in after if after[name] == before.get(name)] == ["7"]
    assert (store.read("NA").features == first).all()
    assert (store.info("007").slide.mpp, store.info("new").tiles) == (0.25, 8)


def test_another_recipe_never_mixes_and_loses_nothing(weights):
    rows = good_rows()
    write_cohort("all.csv", rows)
    before = written_at(pcmil.extract("all.csv", "store", weights=weights, **TINY))

    with pytest.raises(EncoderError):
        pcmil.extract("all.csv", "store", "dinov2-small", weights=weights)
    with pytest.raises(StoreError, match="made differently"):
        pcmil.sweep("alpha", "all.csv", "store", "out", mpp=1.0)
    assert written_at(pcmil.Store("store")) == before

    store = pcmil.extract(write_cohort("one.csv", rows[:1]), "store", mpp=1.0)
    assert store.slide_ids == ["007"]
    assert store.info("007").lattice.pitch == 512
    assert written_at(pcmil.extract("all.csv", "store", mpp=0.5)) == before


def test_changed_weights_are_never_used_to_complete_a_store(weights):
    shutil.copy(weights, "blob")
    Path("w.safetensors").symlink_to("blob")  # as in the hub's cache
    rows = good_rows()
    store = pcmil.extract(write_cohort("c.csv", rows[:1]), "store", weights="w.safetensors", **TINY)
    first = store.read("007").features
    tensors = Path("w.safetensors").read_bytes()
    middle = len(tensors) // 8 * 4
    Path("w.safetensors").write_bytes(
        tensors[:middle] + bytes(400_000) + tensors[middle + 400_000 :]
    )
    write_cohort("c.csv", [*rows[:2], {"slide_id": "absent", "path": "absent.tif"}])
    with pytest.raises(EncoderError, match="not the file that the resnet18 features were made"):
        pcmil.extract("c.csv", "store")
    with pytest.raises(IncompleteError, match="absent"):
        pcmil.extract("c.csv", "store", weights="w.safetensors")
    assert (pcmil.Store("store").read("007").features != first).any()


def test_workers_run_remote_code_only_for_a_command_that_allows_it(cli):
    rows, folder = good_rows(), model_with_its_own_code("own")
    write_cohort("one.csv", rows[:1])
    write_cohort("two.csv", rows[:2])
    assert cli("extract", "one.csv", "store", "--encoder", "hf:own", "--trust-remote-code")[0] == 0
    pink = 2 * (np.array(PINK) / 127.5 - 1)
    np.testing.assert_allclose(pcmil.Store("store").read("007").features.mean(0), pink, atol=0.05)

    (folder / "ran").unlink()
    assert cli("extract", "one.csv", "store")[0] == 0
    status, _, said = cli("extract", "two.csv", "store")
    assert (status, said.count("--trust-remote-code")) == (1, 1)
    assert not (folder / "ran").exists()


class SlowToOpen:
    def __reduce__(self):
        return time.sleep, (3,)


@pytest.mark.slow
def test_slow_slides_are_named_as_the_limit(weights, capsys):
    (slide,) = pcmil.Cohort.read(write_cohort("c.csv", good_rows()[:1]))
    cohort = pcmil.Cohort((replace(slide, dataset=SlowToOpen()),))
    pcmil.extract(cohort, "store", weights=weights, **TINY)
    assert "Reading was the limit" in capsys.readouterr().err
    pcmil.extract(cohort, "store")
    assert "the limit" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("seconds", "cores", "gpus", "start", "remedy"),
    [
        (StageSeconds(10, 190, 1), 2, 0, "Embedding", "Use a GPU"),
        (StageSeconds(400, 100, 1), 16, 1, "Embedding", "Add GPUs"),
        (StageSeconds(400, 100, 1), 4, 1, "Reading", "Add CPU cores"),
        (StageSeconds(400, 100, 1), 16, 4, "Reading", "Add CPU cores"),
        (StageSeconds(400, 100, 60), 16, 1, "Saving", "store on faster storage"),
        (StageSeconds(1, 19, 1), 2, 0, "Embedding", "Most of the time was start-up"),
    ],
)
def test_the_limit_is_the_stage_whose_workers_were_busy_longest(
    seconds, cores, gpus, start, remedy
):
    said = seconds.limit(cores, gpus, elapsed=40)
    assert said.startswith(f"{start} was the limit")
    assert remedy in said


class CrashesItsReader:
    def __reduce__(self):
        return os._exit, (1,)


def test_a_slide_that_kills_its_worker_is_given_up_on(weights):
    good, bad = pcmil.Cohort.read(write_cohort("c.csv", good_rows()[:2]))
    cohort = pcmil.Cohort((good, replace(bad, dataset=CrashesItsReader())))
    with pytest.raises(IncompleteError, match="7: Reading it ended its process 3 times"):
        pcmil.extract(cohort, "store", weights=weights, **TINY)
    assert pcmil.Store("store").slide_ids == ["007"]


@pytest.mark.parametrize(
    ("machines", "actor_gb", "expected"),
    [
        ([Node(2, 0, 16)], 1.1, (2, 1)),
        ([Node(16, 0, 16)], 3.8, (4, 4)),
        ([Node(0, 0, 8), Node(8, 0, 64), Node(4, 0, 64)], 3.8, (12, 1)),
        ([Node(4, 0, 2)], 3.8, (1, 4)),
    ],
)
def test_every_core_is_used_within_the_memory_there_is(machines, actor_gb, expected):
    assert cpu_actors(machines, actor_gb) == expected
