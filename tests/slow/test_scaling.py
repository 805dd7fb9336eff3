"""Ray's own autoscaler starts nodes with logical GPUs, from a head that offers nothing."""

import json
import shutil

import pytest
import yaml
from builders import slide_cohort, write_text
from lab import PATIENT, with_python
from machines import HOME, Network, require_namespaces

CONFIG = {
    "cluster_name": "scaling",
    "max_workers": 4,
    "idle_timeout_minutes": 30,
    "upscaling_speed": 1,
    **{key: {} for key in ("auth", "docker", "file_mounts")},
    **{f"{kind}_commands": [] for kind in ("initialization", "worker_setup", "worker_start_ray")},
    "cluster_synced_files": [],
    "provider": {
        "type": "fake_multinode",  # it starts real nodes, on this machine
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0, "node_config": {}},
        "gpu": {"resources": {"CPU": 3, "GPU": 1}, "max_workers": 2, "node_config": {}},
        "cpu": {"resources": {"CPU": 4}, "min_workers": 1, "max_workers": 1, "node_config": {}},
    },
}
# Runs a sweep, and records each moment's actors by the node that holds them.
DRIVER = """
import json, threading, time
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

with ray_session():
    moments = []
    threading.Thread(target=watch, daemon=True).start()
    pcmil.sweep(
        "sweep.yaml", "cohort.csv", "store", "out", gpus_per_trial=0.5,
        encoder="resnet18", weights="weights", input_px=32,
    )
    json.dump(moments, open("moments.json", "w"))
"""


@pytest.fixture(scope="module")
def head(tmp_path_factory, weights):
    require_namespaces()
    with Network(tmp_path_factory.mktemp("scaling")) as network:
        head = with_python(network.add("head"))
        slide_cohort(head.home)
        shutil.copy(weights, head.home / "weights")
        write_text(
            head.home / "sweep.yaml",
            "base: {epochs: 30, min_epochs: 30}\ngrid: {seed: [0, 1, 2, 3, 4, 5]}",
        )
        config = write_text(head.home / "ray_bootstrap_config.yaml", yaml.safe_dump(CONFIG))
        head.environment |= PATIENT | {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_AUTH_TOKEN": "test-token",
            "RAY_enable_autoscaler_v2": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        }
        options = (
            f"--num-cpus=0 --include-dashboard=false --autoscaling-config={HOME}/{config.name}"
        )
        head.run("sh", "-c", f"ray start --head {options} >log 2>&1 || {{ cat log; false; }}")
        head.environment["RAY_ADDRESS"] = "auto"
        yield head


def told(head, **kinds):
    """Variables with which pcmil believes in these node types too, which never start."""
    types = CONFIG["available_node_types"] | kinds
    write_text(head.home / "told.yaml", yaml.safe_dump(CONFIG | {"available_node_types": types}))
    return {"PCMIL_CLUSTER_CONFIG": f"{HOME}/told.yaml"}


def test_actors_and_half_gpu_trials_go_to_gpu_nodes_without_waiting_for_the_last(head):
    never = {"resources": {"CPU": 2, "GPU": 1}, "max_workers": 1}
    head.run("python", "-c", DRIVER, variables=told(head, never=never))

    moments = json.loads((head.home / "moments.json").read_text())
    for kind, most_on_a_node in (("_EmbedChunks", 1), ("ImplicitFunc", 2)):
        places = [[(node, gpus) for name, node, gpus in now if kind in name] for now in moments]
        used = {place for now in places for place in now}
        assert [gpus for _, gpus in used] == [1, 1], kind
        assert max(now.count(place) for now in places for place in used) == most_on_a_node
    assert len(list(head.home.glob("store/*.parquet"))) == 8
    assert len(list(head.home.glob("out/trials/*/trial.json"))) == 6
