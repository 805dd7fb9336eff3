"""Storage on a real S3-compatible server, without Ray."""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from builders import planted_cohort, section, write_cohort, write_slide, write_text
from PIL import Image
from s3_server import READ_ONLY_KEYS, contents, free_ports, upload

import pcmil
from pcmil.errors import PcmilError, SlideError, StorageError, StoreError
from pcmil.features.attempts import MAX_CRASHES, attempt
from pcmil.features.freshness import fresh_shards
from pcmil.features.recipe import Recipe
from pcmil.features.shard import read_shard
from pcmil.features.store import Store
from pcmil.features.weights import find_weights
from pcmil.reports.maps.slide_map import SlideMap
from pcmil.slides.slide import slide_on_disk
from pcmil.storage import exclusive, lease, location, s3_path, staged, write_bytes, writing
from pcmil.storage.s3_client import client
from pcmil.workflows.extraction import Ledger
from pcmil.workflows.local_extraction import extract_here
from pcmil.workflows.prediction import backdrop_of

RECIPE = Recipe(encoder="resnet18", weights_sha256="0", pooling="mean", width=3, input_px=32)


@pytest.fixture(autouse=True)
def _own_scratch(s3_server, monkeypatch, tmp_path):
    monkeypatch.setenv("PCMIL_SCRATCH", str(tmp_path / "scratch"))


@contextmanager
def requests():
    """Each request's operation and key."""
    made = []

    def note(params, model, **_):
        made.append((model.name, params.get("Key", "")))

    events = client().meta.events
    events.register("provide-client-params.s3", note)
    try:
        yield made
    finally:
        events.unregister("provide-client-params.s3", note)


def put(bucket, **files):
    for name, content in files.items():
        write_bytes(location(f"{bucket}/{name}"), content)
    return [location(f"{bucket}/{name}") for name in files]


def cached():
    return sorted(path.name for path in Path("scratch").glob("*/slides/*/*/*"))


def extract(cohort, store):
    """With each tile's mean colour for its features."""
    store.adopt(RECIPE, None)
    ledger = Ledger(store, lambda *_: None)

    def embed(tiles):
        return tiles.mean(axis=(1, 2)).astype(np.float16)

    extract_here(cohort.slides, RECIPE, ledger, "cpu", lambda _: embed)
    return ledger


def slides_on(bucket, count):
    Path("in").mkdir()
    for number in range(count):
        write_slide(f"in/{number}.tif", section(seed=number))
    write_cohort("in/c.csv", [{"slide_id": f"a/é {n}", "path": f"{n}.tif"} for n in range(count)])
    upload("in", f"{bucket}/in")
    return pcmil.Cohort.read(f"{bucket}/in/c.csv")


def test_a_store_on_s3_holds_the_same_bytes_and_a_rerun_fetches_no_slide(bucket):
    cohort, store = slides_on(bucket, 8), Store(f"{bucket}/store")
    with requests() as made:
        written = extract(cohort, store).written
    fetched = [key for name, key in made if name == "GetObject" and key.endswith(".tif")]
    assert len(fetched) == len(set(fetched)) == 8
    extract(pcmil.Cohort.read("in/c.csv"), Store("store"))
    remote = {k: v for k, v in contents(f"{bucket}/store").items() if ".checked" not in k}
    assert len(remote) == 17
    assert remote == {name: Path("store", name).read_bytes() for name in remote}
    assert (
        written["a/é 0"].slide.sha256 == hashlib.sha256(Path("in/0.tif").read_bytes()).hexdigest()
    )

    shutil.rmtree("scratch")
    with requests() as made:
        assert fresh_shards(cohort.slides, Store(f"{bucket}/store")) == written
    assert [name for name, key in made if key.endswith(".tif")] == ["HeadObject"] * 3

    put(f"{bucket}/in", **{"3.tif": Path("in/4.tif").read_bytes()})
    shard = store.shard_path("a/é 5")
    write_bytes(shard, shard.read_bytes()[:-9])
    assert written.keys() - fresh_shards(cohort.slides, store).keys() == {"a/é 3", "a/é 5"}


def test_another_recipes_shards_are_set_aside_and_come_back(bucket):
    cohort, store = slides_on(bucket, 1), Store(f"{bucket}/store")
    written = extract(cohort, store).written
    store.adopt(RECIPE.model_copy(update={"mpp": 1.0}), None)
    assert not store.slide_ids
    store.adopt(RECIPE, None)
    assert fresh_shards(cohort.slides, store) == written


def test_training_and_predicting_on_s3_give_what_they_give_on_a_disk(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("pcmil.cluster.train_job.Mirror", lambda _: None)  # tests/slow has MLflow
    Path("in").mkdir()
    planted_cohort(tmp_path / "in", slides=12)
    upload("in", f"{bucket}/in")
    for root in (bucket, "."):
        pcmil.train(f"{root}/in/cohort.csv", f"{root}/in/store", f"{root}/out/run", epochs=1)
        pcmil.report(f"{root}/out/run")
        pcmil.predict(f"{root}/out/run", f"{root}/in/store", f"{root}/out/said", maps=False)
    remote = contents(f"{bucket}/out")
    assert {"run/report.html", "run/best/model.safetensors", "said/predictions.csv"} <= set(remote)
    assert remote == {name: Path("out", name).read_bytes() for name in remote}
    assert pcmil.report(f"{bucket}/out/run").replace(bucket, str(tmp_path)) == pcmil.report(
        "out/run"
    )
    assert pcmil.Model.load(f"{bucket}/out/run").seen == pcmil.Model.load("out/run").seen
    assert not list(Path("scratch").glob("*/*/*"))


def test_a_run_on_s3_is_mirrored_to_mlflow_once(bucket, tmp_path, monkeypatch):
    planted_cohort(tmp_path, slides=12)
    pcmil.train("cohort.csv", "store", f"{bucket}/run", epochs=1)
    assert ".mirrored" in contents(f"{bucket}/run")
    monkeypatch.setattr("pcmil.cluster.tracker.Tracker._connect", pytest.fail)
    pcmil.train("cohort.csv", "store", f"{bucket}/run", epochs=1)


def test_a_cohort_file_finds_slides_masks_and_tables_by_pattern(bucket):
    for folder in ("in/wsi/x", "in/masks", "in/wsi/.hidden"):
        Path(folder).mkdir(parents=True)
    for number, name in enumerate(("x/a", "b", ".hidden/b")):
        write_slide(f"in/wsi/{name}.tif", section(seed=number))
    Image.fromarray(np.ones((256, 384), np.uint8)).save("in/masks/a_mask.png")
    pd.DataFrame({"slide_id": ["a", "b"], "label": [1, 0]}).to_excel("in/t.xlsx", index=False)
    text = (
        "sources:\n- table: ROOTt.xlsx\n  slides: ROOTwsi/**/{slide_id}.tif\n"
        "  annotations: ROOTmasks/{slide_id}_mask.png\n  classes: {tumor: [1]}"
    )
    write_text("in/c.yaml", text.replace("ROOT", ""))
    write_text("here.yaml", text.replace("ROOT", f"{bucket}/in/"))
    upload("in", f"{bucket}/in")
    expected = pcmil.check("in/c.yaml").as_dict()["slides"]
    assert expected[0]["annotated_mm2"]["tumor"] > 0.3
    for cohort in (f"{bucket}/in/c.yaml", "here.yaml"):
        paths = [str(slide.path) for slide in pcmil.Cohort.read(cohort)]
        assert paths == [f"{bucket}/in/wsi/x/a.tif", f"{bucket}/in/wsi/b.tif"]
        assert pcmil.check(cohort).as_dict()["slides"] == expected


def test_a_bad_slide_is_named_by_its_uri(bucket):
    put(bucket, **{"junk.tif": b"junk", "a.dcm": b"", "a.vms": b""})
    names = ("junk.tif", "absent.tif", "a.dcm", "a.vms")
    write_cohort("c.csv", [{"slide_id": n, "path": f"{bucket}/{n}"} for n in names])
    failed = extract(pcmil.Cohort.read("c.csv"), Store("store")).failed
    assert all(failed[name].startswith(f"{bucket}/{name} ") for name in names)
    assert "does not exist" in failed["absent.tif"]
    assert all("Put the slide on a shared disk" in failed[name] for name in names[2:])


def test_a_mirax_slide_comes_with_its_folder(bucket):
    index, *_ = put(bucket, **{"a.mrxs": b"1", "a/Data0.dat": b"2", "ab/Data0.dat": b"3"})
    with slide_on_disk(index) as copy:
        files = {str(p.relative_to(copy.parent)): p.read_bytes() for p in copy.parent.rglob("*.*")}
    assert files == {"a.mrxs": b"1", "a/Data0.dat": b"2"}


def test_weights_come_with_their_settings_and_are_fetched_once(bucket):
    put(bucket, **{"model.safetensors": b"w", "config.json": b"{}", "other.bin": b"x"})
    found = find_weights("resnet18", location(bucket))
    assert {path.name for path in found.parent.iterdir()} == {"model.safetensors", "config.json"}
    with requests() as made:
        assert find_weights("resnet18", location(bucket)).read_bytes() == b"w"
    assert "GetObject" not in dict(made)


def test_the_cache_evicts_the_least_recently_used_that_nobody_reads(bucket, monkeypatch):
    monkeypatch.setenv("PCMIL_CACHE_GB", "3e-6")
    a, b, c, d = put(bucket, **dict.fromkeys("abcd", b"x" * 1000))
    with staged([a]):
        for path in (b, c, b, d):
            with staged([path]):
                pass
        assert cached() == ["a", "b", "d"]


def test_a_reader_waits_for_room_and_a_killed_one_frees_it(bucket, monkeypatch):
    monkeypatch.setenv("PCMIL_CACHE_GB", "1.5e-6")
    a, b = put(bucket, a=b"a" * 1000, b=b"b" * 1000)
    code = f"from pcmil.storage import *\nwith staged([location('{a}')]): print(); input()"

    def read():
        with staged([b]) as copy:
            return copy.read_bytes()

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        ThreadPoolExecutor() as pool,
        subprocess.Popen([sys.executable, "-uc", code], **pipes) as other,
    ):
        other.stdout.readline()
        waiting = pool.submit(read)
        time.sleep(0.5)
        assert (waiting.done(), cached()) == (False, ["a"])
        other.kill()
        assert (waiting.result(30), cached()) == (b"b" * 1000, ["b"])


def test_readers_of_one_file_share_one_download_until_it_changes(bucket):
    def read(path):
        with staged([path]) as copy:
            return copy.read_bytes()

    with requests() as made, ThreadPoolExecutor(4) as pool:
        assert set(pool.map(read, put(bucket, a=b"old") * 4)) == {b"old"}
    assert [name for name, _ in made].count("GetObject") == 1
    assert read(*put(bucket, a=b"new")) == b"new"


@pytest.mark.parametrize(
    ("budget", "words"), [("1e-7", "/a is 1e-06 GB.*Raise PCMIL_CACHE_GB"), ("5GB", "a number")]
)
def test_a_budget_that_cannot_be_met_is_explained(bucket, monkeypatch, budget, words):
    monkeypatch.setenv("PCMIL_CACHE_GB", budget)
    with pytest.raises(StorageError, match=words), staged(put(bucket, a=b"x" * 1000)):
        pass


def test_a_full_disk_is_named_and_leaves_nothing_half_written(bucket):
    Path("scratch").mkdir()
    mount = 'mount -t tmpfs -o size=64k none scratch && exec "$@"'
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*small_disk, "true"]).returncode:
        pytest.skip("a small disk cannot be mounted here")
    put(bucket, large=b"x" * 100_000, kept=b"old")
    code = f"""
from pathlib import Path
from pcmil.storage import *
Path("scratch/kept").write_text("old")
for path in (Path("scratch/kept"), location("{bucket}/kept"), None):
    try:
        with writing(path) if path else staged([location("{bucket}/large")]) as file:
            file.write(b"x" * 100_000)
    except Exception as error:
        print(error)
print([(p.name, p.read_text()) for p in Path("scratch").rglob("*") if p.is_file()])
"""
    run = subprocess.run(
        [*small_disk, sys.executable, "-c", code],
        env=os.environ | {"PCMIL_CACHE_GB": "1"},
        capture_output=True,
        text=True,
    )
    local, remote, fetched, left = run.stdout.splitlines()
    assert "is full, so scratch/kept was not written" in local
    assert f"is full, so {bucket}/kept was not written" in remote
    assert f"no room for {bucket}/large" in fetched
    assert (left, contents(bucket)["kept"]) == ("[('kept', 'old')]", b"old")


def test_a_failed_write_leaves_the_old_object(bucket):
    (path,) = put(bucket, a=b"old")
    with pytest.raises(RuntimeError), writing(path) as file:
        file.write(b"new")
        raise RuntimeError
    assert contents(bucket) == {"a": b"old"}


def test_a_file_of_several_parts_arrives_whole(bucket, monkeypatch):
    monkeypatch.setattr("pcmil.storage.s3_path.PART_BYTES", 5 << 20)
    path, content = location(f"{bucket}/a"), np.random.default_rng(0).bytes(11 << 20)
    with requests() as made, writing(path) as file:
        file.write(content)
    assert [name for name, _ in made].count("UploadPart") == 3
    with staged([path]) as copy:
        assert copy.read_bytes() == content


def test_of_commands_that_start_together_one_writes(bucket):
    together = threading.Barrier(6, timeout=60)

    def command(_):
        together.wait()
        try:
            with exclusive(location(bucket)):
                together.wait()
                return "wrote"
        except StoreError as error:
            together.wait()
            return str(error)[:7]

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(command, range(6))) == ["Another"] * 5 + ["wrote"]
    assert not contents(bucket)


def test_a_lease_lasts_while_it_is_renewed_and_a_killed_commands_lapses(bucket, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 1.5)
    alive, killed = location(f"{bucket}/alive"), location(f"{bucket}/killed")
    paused = lease._Lease(killed)
    paused.take()  # and nothing renews it
    with exclusive(alive):
        time.sleep(2.1)
        with pytest.raises(StoreError, match="Another pcmil"), exclusive(alive):
            pass
    with exclusive(killed):
        paused.give_up()
        assert list(contents(bucket)) == ["killed/.lock"]


def test_a_command_that_lost_its_lease_writes_no_more(bucket, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.3)
    with exclusive(location(bucket)):
        client().put_object(**location(f"{bucket}/.lock").address, Body=b"another")
        time.sleep(0.3)
        with pytest.raises(StoreError, match="lapsed"):
            put(bucket, a=b"late")
    assert contents(bucket) == {".lock": b"another"}


def test_a_server_that_ignores_conditions_is_refused(bucket, monkeypatch):
    send = lease._Lease._send
    monkeypatch.setattr(lease._Lease, "_send", lambda self, **_: send(self))
    with pytest.raises(StorageError, match="ignores conditional"), exclusive(location(bucket)):
        pass


def test_crashes_are_counted_on_s3(bucket):
    never_ended = [attempt(location(bucket), "a", 0) for _ in range(MAX_CRASHES)]
    for each in never_ended:
        each.__enter__()
    with pytest.raises(SlideError, match="ended its process"), attempt(location(bucket), "a", 0):
        pass


def test_a_missing_bucket_is_not_taken_for_an_empty_store(cli):
    status, _, said = cli("export", "s3://no-such-bucket/store", "out")
    assert (status, "there is no bucket no-such-bucket" in said) == (1, True)


def test_wrong_credentials_are_reported_and_not_repeated(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    with pytest.raises(StorageError, match=f"Access to {bucket}/c.csv is denied") as refusal:
        pcmil.Cohort.read(f"{bucket}/c.csv")
    assert "hunter2" not in str(refusal.value)
    with pytest.raises(StorageError, match="plain name") as refusal:
        location("s3://me:hunter2@bucket/store")
    assert "hunter2" not in str(refusal.value)


def test_a_store_can_be_read_without_the_right_to_write(bucket, tmp_path, monkeypatch):
    planted_cohort(tmp_path, slides=2)
    shutil.rmtree("store/.checked", ignore_errors=True)
    upload("store", bucket)
    for name, value in READ_ONLY_KEYS.items():
        monkeypatch.setenv(name, value)
    name = Store(bucket).slide_ids[0]
    assert np.array_equal(Store(bucket).read(name).features, Store("store").read(name).features)
    with pytest.raises(StorageError, match="is denied"), exclusive(location(bucket)):
        pass


def test_an_outage_is_not_taken_for_stale_features(bucket, monkeypatch):
    cohort = slides_on(bucket, 1)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_ports(1)[0]}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with pytest.raises(StorageError, match="cannot be reached"):
        fresh_shards(cohort.slides, Store(f"{bucket}/store"))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3.exceptions", None)
    with pytest.raises(PcmilError, match=r"pip install -e '\.\[cluster\]'"):
        pcmil.Cohort.read("s3://tests/c.csv")


def test_an_outage_within_a_shard_is_not_taken_for_damage(bucket, tmp_path, monkeypatch):
    planted_cohort(tmp_path, slides=1)
    (shard,) = put(bucket, a=next(Path("store").glob("*.parquet")).read_bytes())
    monkeypatch.setattr(s3_path, "READ_AHEAD_BYTES", 16)
    with requests() as made:
        read_shard(shard)
    read = s3_path._Ranges.readinto
    for good in range([name for name, _ in made].count("GetObject")):
        allowed = iter(range(good))

        def failing(self, buffer, allowed=allowed):
            if next(allowed, None) is None:
                raise StorageError("outage")
            return read(self, buffer)

        monkeypatch.setattr(s3_path._Ranges, "readinto", failing)
        with pytest.raises(StorageError, match="outage"):
            read_shard(shard)
    assert good >= 2


def test_a_map_is_drawn_on_a_remote_slides_own_pixels(bucket):
    cohort, store = slides_on(bucket, 1), Store("store")
    extract(cohort, store)
    shard = store.read("a/é 0")
    place = shard.info.slide.frame, shard.info.lattice, shard.corners
    drawn = SlideMap("a", *place, np.ones(len(shard.corners)), {}, 0.5, "", None, "")
    remote, local = (
        backdrop_of(c.slides[0], drawn) for c in (cohort, pcmil.Cohort.read("in/c.csv"))
    )
    assert remote.from_slide
    assert np.array_equal(remote.pixels, local.pixels)
