"""Nodes with logical GPUs join a head that has none, and are lost again."""

import json
import os
import shutil
import signal
import subprocess

import pytest
import yaml
from builders import slide_cohort, write_text
from lab import PATIENT, with_python
from machines import HOME, Network, require_namespaces
from processes import EMBEDDER, family_of, files, kill, wait_until
from test_whole_runs import outputs

# Of the three that it promises, two come.
CONFIG = {"available_node_types": {"gpu": {"resources": {"CPU": 3, "GPU": 1}, "max_workers": 3}}}
SLIDES = 12
SHARDS, TRIALS = "head/home/store/*.parquet", "head/home/out/trials/*/trial.json"
SWEEP = "base: {epochs: 30, min_epochs: 30}\ngrid: {seed: [0, 1, 2, 3, 4, 5]}"
# Runs a sweep, and records each moment's actors by the node that holds them.
DRIVER = """
import json, os, threading, time
import pcmil, ray
from pcmil.cluster.session import ray_session

def watch():
    while True:
        gpus = {node["NodeID"]: node["Resources"].get("GPU", 0) for node in ray.nodes()}
        moments.append([
            (actor["ActorClassName"], node, gpus[node])
            for actor in ray._private.state.actors().values()
            if actor["State"] == "ALIVE" and (node := actor["Address"]["NodeID"]) in gpus
        ])
        time.sleep(0.2)

with ray_session(gpus=0):
    os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    print("Head at", os.environ["RAY_ADDRESS"], flush=True)
    moments = []
    threading.Thread(target=watch, daemon=True).start()
    pcmil.sweep(
        "sweep.yaml", "cohort.csv", "store", "out", gpus_per_trial=0.5,
        encoder="resnet18", weights="w.safetensors", input_px=96,
    )
    json.dump(moments, open("moments.json", "w"))
"""
GPU_NODE = """
import signal, sys
from ray._private import node, parameter
wanted = parameter.RayParams(
    gcs_address=sys.argv[1], node_ip_address="127.0.0.1", num_cpus=3, num_gpus=1,
    node_manager_port=0, min_worker_port=0, max_worker_port=0, include_log_monitor=False,
    dashboard_agent_listen_port=None,
)
running = node.Node(wanted, head=False)
print("Joined", flush=True)
signal.pause()
"""


@pytest.fixture
def head(tmp_path, weights):
    require_namespaces()
    with Network(tmp_path) as network:
        head = with_python(network.add("head"))
        head.environment |= PATIENT | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "test-token"}
        head.environment["PCMIL_CLUSTER_CONFIG"] = f"{HOME}/cluster.yaml"
        write_text(head.home / "cluster.yaml", yaml.safe_dump(CONFIG))
        slide_cohort(head.home, slides=SLIDES)
        shutil.copy(weights, head.home / "w.safetensors")
        write_text(head.home / "sweep.yaml", SWEEP)
        yield head


def start_sweep(head):
    """Return it once it waits for a GPU, and a function that starts a node."""
    sweep = head.start("python", "-c", DRIVER, stderr=subprocess.STDOUT)
    address = next(line for line in sweep.stdout if line.startswith("Head at")).split()[-1]
    assert any("Waiting for a worker with a GPU" in line for line in sweep.stdout)

    def add_node():
        started = head.start("python", "-c", GPU_NODE, address)
        # In turn, or they would choose the same names for their sockets.
        assert any("Joined" in line for line in started.stdout)
        return started.pid

    return sweep, add_node


def test_actors_and_half_gpu_trials_spread_to_gpu_nodes_as_they_come(head):
    sweep, add_node = start_sweep(head)
    first = add_node()
    wait_until(lambda: files(SHARDS), "the first node's first shard")
    # Held still, or it could finish these few tiles before the second node has started.
    (embedder,) = (pid for pid, title in family_of(first).items() if EMBEDDER in title)
    os.kill(embedder, signal.SIGSTOP)
    add_node()
    before = files(SHARDS)
    wait_until(lambda: files(SHARDS) - before, "the second node's first shard")
    os.kill(embedder, signal.SIGCONT)
    said, _ = sweep.communicate(timeout=900)
    assert sweep.returncode == 0, said

    moments = json.loads((head.home / "moments.json").read_text())
    for kind, most_on_a_node in (("_EmbedChunks", 1), ("ImplicitFunc", 2)):
        places = [[(node, gpus) for name, node, gpus in now if kind in name] for now in moments]
        used = {place for now in places for place in now}
        assert [gpus for _, gpus in used] == [1, 1], kind
        assert max(now.count(place) for now in places for place in used) == most_on_a_node
    assert len(files(SHARDS)) == SLIDES
    assert len(files(TRIALS)) == 6


def test_a_node_that_is_lost_while_embedding_or_training_changes_no_byte(head):
    sweep, add_node = start_sweep(head)
    for pattern, whole in ((SHARDS, SLIDES), (TRIALS, 6)):
        node = add_node()
        wait_until(lambda: files(pattern), pattern)  # noqa: B023 (called at once)
        kill(family_of(node))
        assert len(files(pattern)) < whole
    add_node()
    said, _ = sweep.communicate(timeout=900)
    assert sweep.returncode == 0, said

    after_losses = outputs(head.home)
    for name in ("store", "out"):
        shutil.rmtree(head.home / name)
    words = ["sweep", "sweep.yaml", "cohort.csv", "store", "out", "--encoder", "resnet18"]
    head.run("python", "-m", "pcmil", *words, "--weights", "w.safetensors", "--input-px", 96)
    assert after_losses == outputs(head.home)
