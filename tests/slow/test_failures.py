"""Failures, injected into the real command. Each run must end with an unbroken one's bytes."""

import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from builders import command, planted_cohort, run_pcmil, slide_cohort, write_text
from processes import EMBEDDER, RAYLET, TRAINER, Running, family_of, files, kill
from test_whole_runs import arguments, outputs, unbroken  # noqa: F401 (fixtures)

from pcmil.workflows import resuming

# ruff: noqa: F811 (the imported fixtures)

SHARDS, TRIALS = "store/*.parquet", "out/trials/*/trial.json"
# Python runs this first in every process that finds it on its path.
SABOTAGE = """
import os, signal, sys

def watch(event, details):
    if sys.argv[0].endswith("default_worker.py") and ({condition}):
        os.kill(os.getpid(), signal.SIGSEGV)

sys.addaudithook(watch)
"""


@pytest.fixture
def temporary(monkeypatch):
    """The commands' own temporary folder, short enough for Ray to use."""
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield lambda: [path for path in Path(folder).glob("pcmil*") if "-" not in path.name]


def crashing_workers(condition):
    hook = write_text("hook/sitecustomize.py", SABOTAGE.format(condition=condition)).absolute()
    return {"PYTHONPATH": os.pathsep.join([str(hook.parent), os.environ.get("PYTHONPATH", "")])}


def finish(words):
    outcome = run_pcmil(*words)
    assert outcome.returncode == 0, outcome.stderr


def test_twenty_random_kills_change_no_byte(weights, tmp_path, temporary):
    sweep = f"base: {{epochs: 2}}\ngrid: {{alpha: [slide-only, 50/0/0/50], seed: {[*range(24)]}}}"
    inputs = [write_text(tmp_path / "sweep.yaml", sweep), slide_cohort(tmp_path / "in", slides=40)]
    options = ["--encoder", "resnet18", "--weights", weights, "--input-px", 64]
    extract = ["extract", inputs[1], "store", *options]
    sweep = ["sweep", *inputs, "store", "out", *options]
    Path("unbroken").mkdir()
    assert run_pcmil(*sweep, cwd="unbroken").returncode == 0
    chance, written = random.Random(0), {}

    for words, pattern, worker in ((extract, SHARDS, EMBEDDER), (sweep, TRIALS, TRAINER)):
        victims = ["all", "driver"] + 7 * ["worker"]
        chance.shuffle(victims)
        victims.insert(0, "raylet")  # the last is taken first
        while victims:
            with Running(command(*words)) as run:
                victim = "worker"
                while victim == "worker":
                    before, victim = files(pattern), victims.pop()
                    run.until(lambda: files(pattern) - before)  # noqa: B023 (called at once)
                    time.sleep(chance.uniform(0, 0.25))
                    if victim in ("worker", "raylet"):
                        kill([chance.choice(run.titled(worker if victim == "worker" else RAYLET))])
                    else:
                        kill(family_of(run.pid) if victim == "all" else [run.pid])
                run.leaves_no_process()
            written = {path: path.stat().st_mtime_ns for path in files(pattern)} | written
        assert len(files(pattern)) < len(files(f"unbroken/{pattern}"))
        finish(words)

    assert outputs(tmp_path) == outputs(tmp_path / "unbroken")
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert not temporary()


def test_lost_workers_are_replaced_within_the_command(arguments, unbroken):
    # The first embedder to load its network dies at it.
    died = str(Path("died").absolute())
    once = f'details[:1] == ("timm",) and not os.path.exists({died!r}) and open({died!r}, "w")'
    with Running(command(*arguments), **crashing_workers(once)) as run:
        for pattern, worker in ((SHARDS, EMBEDDER), (TRIALS, TRAINER)):
            run.until(lambda: files(pattern))  # noqa: B023 (called at once)
            kill(run.titled(worker))
        run.ends_with(0)
    assert Path(died).exists()
    assert outputs(Path.cwd()) == unbroken


def test_a_long_trial_goes_on_from_its_saved_epoch_on_a_new_worker(tmp_path, monkeypatch):
    cohort, store = planted_cohort(tmp_path)
    sweep = write_text("s.yaml", "base: {epochs: 120, min_epochs: 120}\ngrid: {seed: [0]}")
    finish(["sweep", sweep, cohort, store.path, "unbroken"])
    with Running(command("sweep", sweep, cohort, store.path, "out")) as run:
        (path,) = run.until(lambda: files("out/.interrupted/[!.]*"))
        (worker,) = run.titled(TRAINER)
        os.kill(worker, signal.SIGSTOP)
        # A mark in the saved curve tells going on from starting again.
        monkeypatch.setattr(resuming, "SECONDS_AT_STAKE", 0)
        point = resuming.ResumePoint(path, "cpu")
        progress, (first, *later) = point.load()
        point.save_if_due(progress, [first.model_copy(update={"train_loss": -1.0}), *later])
        kill([worker])
        run.ends_with(0)

    resumed, whole = (Path(out, "trials", path.name) for out in ("out", "unbroken"))
    for name in ("model.safetensors", "model.json", "predictions.parquet"):
        assert (resumed / name).read_bytes() == (whole / name).read_bytes()
    expected = json.loads((whole / "trial.json").read_text())
    expected["epochs"][0]["train_loss"] = -1
    assert json.loads((resumed / "trial.json").read_text()) == expected
    assert not path.parent.exists()


def test_a_slide_whose_tiles_crash_the_decoder_is_set_aside(arguments, unbroken):
    decoding = 'event == "open" and str(details[0]).endswith("s3.tif") and "timm" in sys.modules'
    words = command("extract", arguments[2], "store", *arguments[5:])
    with Running(words, **crashing_workers(decoding)) as run:
        run.ends_with(1)
        assert "1 of 8 slides failed" in run.said
        assert "s3: Reading it ended its process 3 times" in run.said
    shards = {str(path): path.read_bytes() for path in files(SHARDS)}
    assert shards == {
        f"store/s{n}.parquet": unbroken[f"store/s{n}.parquet"] for n in range(8) if n != 3
    }


def test_a_full_disk_stops_the_command_and_leaves_only_whole_files(arguments, unbroken):
    namespace = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else []), "sh", "-ec"]
    Path("disk").mkdir()
    mount = "mount -t tmpfs none disk"
    if not shutil.which("unshare") or subprocess.run([*namespace, mount]).returncode:
        pytest.skip("a small disk cannot be mounted here")
    sweep = shlex.join(command(*arguments[:3], "disk/store", "disk/out", *arguments[5:]))
    script = f"""{mount}
        for size in 500k 6m 100m; do
            mount -o remount,size=$size disk
            {sweep} 2> $size.log || echo "Status $?" >> $size.log
            cp -a disk $size
        done"""
    with Running([*namespace, script]) as run:
        run.ends_with(0)

    for size, place, pattern, whole in (("500k", "store", SHARDS, 8), ("6m", "out", TRIALS, 6)):
        said = Path(f"{size}.log").read_text()
        assert said.splitlines()[-2].startswith(f"The disk of {Path.cwd()}/disk/{place}"), said
        assert said.endswith("Free some space, and run this again.\nStatus 1\n")
        assert said.count("is full") == 1 and "Traceback" not in said
        assert 0 < len(files(f"{size}/{pattern}")) < whole
        left = {n: content for n, content in outputs(Path(size)).items() if "/.staging/" not in n}
        assert [name for name in left if left[name] != unbroken.get(name)] == []
    assert outputs(Path("100m")) == unbroken


def test_a_second_command_is_refused_and_harms_nothing(arguments, unbroken):
    with Running(command(*arguments)) as run:
        for pattern, place in ((SHARDS, "store"), (TRIALS, "out")):
            run.until(lambda: files(pattern))  # noqa: B023 (called at once)
            os.kill(run.pid, signal.SIGSTOP)  # or it might end before the second has started
            second = run_pcmil(*arguments)
            os.kill(run.pid, signal.SIGCONT)
            assert second.returncode == 1
            assert f"Another pcmil command is writing in {Path.cwd() / place}." in second.stderr
        run.ends_with(0)
    assert outputs(Path.cwd()) == unbroken


def test_ctrl_c_leaves_no_process_and_no_temporary_folder(arguments, unbroken, temporary):
    for pattern in (None, SHARDS, TRIALS):
        with Running(command(*arguments)) as run:
            run.until(lambda: files(pattern)) if pattern else run.titled(RAYLET)  # noqa: B023
            started = family_of(run.pid)
            os.killpg(run.pid, signal.SIGINT)  # as a terminal sends it
            run.ends_with(130)
            run.leaves_no_process()
            assert [title for pid, title in started.items() if family_of(pid)] == []
            assert "Traceback" not in run.said
        assert not temporary()
    finish(arguments)
    assert outputs(Path.cwd()) == unbroken
