"""The real `ray up cluster-lab.yaml`, over SSH, with S3 and no shared data. Run in file order."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest
from builders import slide_cohort, write_text
from lab import CLUSTER, HUB_TOKEN, make_lab, start_storage
from machines import ADDRESSES, Network, require_namespaces

# Enough work that the quicker node cannot do it all while the other is importing torch.
SWEEP = """base: {epochs: 40, min_epochs: 40}
grid: {alpha: [slide-only, 50/0/0/50], seed: [0, 1, 2, 3]}
"""
COHORT = """sources:
  - {table: cohort.csv, slides: 's3://tests/slides/{slide_id}.tif'}
"""
STORE, OUT = "s3://tests/store", 's3://tests/it\'s a "run" in $HOME'
NODES = {ADDRESSES["head"], ADDRESSES["worker"]}


@pytest.fixture(scope="module")
def lab(tmp_path_factory, weights):
    require_namespaces("sshd", "ssh", "rsync", "curl", "ss", "weed")
    pytest.importorskip("aiohttp_cors", reason="needs the `cluster` extra")
    with Network(tmp_path_factory.mktemp("lab")) as network:
        lab = make_lab(network, start_storage(network))
        (study := lab.laptop.home / "my study").mkdir()
        slide_cohort(study)
        shutil.copy(weights, study / "weights.safetensors")
        write_text(study / "cohort.yaml", COHORT)
        write_text(study / "sweep.yaml", SWEEP)
        upload = "import s3_server; s3_server.upload('my study', 's3://tests/slides')"
        lab.laptop.run("python", "-c", upload)
        write_text(lab.head.home / ".pcmil/mlflow-copy", "s3://tests/mlflow\n")
        write_text(lab.laptop.home / "up.log", lab.ray("up", "--yes"))
        yield lab


@pytest.fixture(scope="module")
def swept(lab):
    """Submitted as soon as `ray up` ends, when the worker has yet to join."""
    encoder = ["--encoder=resnet18", "--weights=s3://tests/slides/weights.safetensors"]
    files = ["my study/sweep.yaml", "my study/cohort.yaml"]
    return lab.submit("sweep", *files, STORE, OUT, *encoder, "--input-px=160")


@contextmanager
def started(lab, *words, until):
    """A command on the laptop, once it has said `until`."""
    process = lab.laptop.start("python", "-m", "pcmil", *words, stderr=subprocess.STDOUT)
    said = []
    while not (said and until in said[-1]):
        said.append(process.stdout.readline())
        assert said[-1], "".join(said)
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def listed(lab, kind):
    return json.loads(lab.on_head(f"ray list {kind} --format json --limit 9000 2>/dev/null"))


def in_mlflow(lab):
    """The state of each run, and the best model's files, as the laptop sees them."""
    with started(lab, "ui", CLUSTER, "--port=5077", "--no-browser", until="/experiments/1/runs"):
        curl, api = ("curl", "-sSf"), "http://127.0.0.1:5077/api/2.0/mlflow"
        search = ("--json", '{"experiment_ids": ["1"]}', f"{api}/runs/search")
        runs = [run["info"] for run in json.loads(lab.laptop.run(*curl, *search))["runs"]]
        parent = min(runs, key=lambda run: run["start_time"])["run_id"]
        best = json.loads(lab.laptop.run(*curl, f"{api}/artifacts/list?run_id={parent}&path=best"))
    return [run["status"] for run in runs], {file["path"].split(".")[-1] for file in best["files"]}


def test_a_sweep_goes_from_slides_to_mlflow_with_both_nodes_working(lab, swept):
    assert "8 slides embedded (640 tiles)" in swept
    assert "50/0/0/50" in swept
    assert "Warning: MLflow" not in swept
    assert "50/0/0/50" in lab.pcmil("report", OUT)
    address = {node["node_id"]: node["node_ip"] for node in listed(lab, "nodes")}
    finished = [task for task in listed(lab, "tasks") if task["state"] == "FINISHED"]
    for work in ("MapWorker(MapBatches(_EmbedChunks)).submit", "_train.train"):
        assert {address[task["node_id"]] for task in finished if task["name"] == work} == NODES
    assert in_mlflow(lab) == (9 * ["FINISHED"], {"json", "safetensors"})


def test_outlines_were_shipped_and_slides_were_not(lab, swept):
    came = {path.suffix for path in lab.head.tmp.glob("ray/session_2*/**/my study/*")}
    assert came == {".csv", ".geojson", ".yaml"}


def test_each_node_runs_its_own_copy_and_has_the_hub_token_which_is_in_no_log(lab, swept):
    ask = "import pcmil, huggingface_hub as hub; print(pcmil.__file__, hub.get_token())"
    for node in (lab.head, lab.worker):
        said = node.run("bash", "-c", f". .pcmil/src/deploy/env.sh; python -c '{ask}'")
        assert "/.pcmil/venv/" in said
        assert HUB_TOKEN in said
        assert node.run("grep", "-rlF", HUB_TOKEN, "/tmp", ".") == "./.pcmil/hf-token\n"
        assert node.run("stat", "-c%a", ".pcmil/hf-token") == "600\n"
    assert HUB_TOKEN not in swept + (lab.laptop.home / "up.log").read_text()


def test_the_dashboard_and_mlflow_are_on_loopback_and_jobs_need_the_token(lab):
    listening = {line.split()[3] for line in lab.head.run("ss", "-Hltn").splitlines()}
    ours = {address for address in listening if address.endswith((":8265", ":5000"))}
    assert ours == {"127.0.0.1:8265", "127.0.0.1:5000"}
    said = lab.pcmil("jobs", CLUSTER, variables={"RAY_AUTH_TOKEN": "another"}, status=1)
    assert "refused this machine's token" in said


def test_a_failure_comes_back_with_its_status_and_a_folder_of_the_head_alone_is_refused(lab, swept):
    files = ["my study/sweep.yaml", "my study/cohort.yaml"]
    said = lab.submit("sweep", *files, STORE, "/tmp/out", status=1)
    assert f"Node {ADDRESSES['worker']}" in said
    assert "does not see the /tmp/out" in said


def test_a_job_outlives_ctrl_c_and_a_dead_laptop_and_can_be_followed_and_stopped(lab, swept):
    endless = ["train", "my study/cohort.yaml", STORE, "s3://tests/long", "epochs=9999"]
    with started(lab, "submit", CLUSTER, "--", *endless, "min_epochs=9999", until="Bags") as submit:
        os.killpg(submit.pid, signal.SIGINT)
        advice = submit.stdout.read()
    job = advice.split()[-1]
    assert f"pcmil follow {CLUSTER} {job}" in advice
    with started(lab, "follow", CLUSTER, until="Bags"):
        pass  # and so it is killed
    assert lab.pcmil("jobs", CLUSTER).splitlines()[-1].split()[:2] == [job, "running"]

    lab.pcmil("stop", CLUSTER, job)

    assert f"{job} stopped" in lab.pcmil("follow", CLUSTER, job, status=1)
    assert "Balanced accuracy" in lab.submit(*endless[:-1], "epochs=1")  # its lock is free


def test_mlflows_records_outlive_the_cluster_and_its_heads_disk(lab, swept):
    time.sleep(11)  # the copy's interval
    before = in_mlflow(lab)
    lab.ray("down", "--yes")
    assert "ray up" in lab.pcmil("jobs", CLUSTER, status=1)
    shutil.rmtree(lab.head.home / ".pcmil/mlflow")

    lab.ray("up", "--yes")

    assert in_mlflow(lab) == before
    deadline = time.monotonic() + 300
    while {node["node_ip"] for node in listed(lab, "nodes") if node["state"] == "ALIVE"} != NODES:
        assert time.monotonic() < deadline, "the worker did not join again"
        time.sleep(10)
