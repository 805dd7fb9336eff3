"""Planning from what a cluster can have. tests/slow/test_scaling.py has real nodes."""

import json
from unittest.mock import Mock

import pytest
import ray
from builders import write_text

from pcmil.cluster import capacity
from pcmil.cluster.capacity import Node, nodes, require, require_a_worker
from pcmil.errors import PcmilError

GPU, CPU = {"CPU": 8, "GPU": 1}, {"CPU": 4}


@pytest.fixture
def cluster(monkeypatch):
    """Describe a head without CPUs, its live workers and its file. Returns the live nodes."""

    def describe(*workers, **config):
        alive = [*workers, {"node:__internal_head__": 1}]
        monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": r} for r in alive])
        file = write_text("cluster.json", json.dumps({"provider": {}} | config))
        monkeypatch.setenv("PCMIL_CLUSTER_CONFIG", str(file))
        return alive

    monkeypatch.setenv("RAY_ADDRESS", "auto")
    monkeypatch.setattr(ray.util, "placement_group", Mock())
    monkeypatch.setattr(ray.util, "remove_placement_group", Mock())
    monkeypatch.setattr(capacity.time, "sleep", lambda _: pytest.fail("it waited"))
    return describe


def types(**counts):
    sizes = {"gpu": GPU, "cpu": CPU}
    return {name: {"resources": sizes[name], "max_workers": n} for name, n in counts.items()}


def test_work_for_cpus_starts_gpu_nodes_only_if_there_are_no_others(cluster):
    cluster(available_node_types=types(gpu=2, cpu=1))
    assert [node.cpus for node in nodes()] == [0, 8, 8, 4]
    assert [node.cpus for node in nodes(for_gpus=False)] == [0, 4]
    cluster(available_node_types=types(gpu=2))
    assert [node.cpus for node in nodes(for_gpus=False)] == [0, 8, 8]


def test_an_embedded_ray_plans_for_none_of_the_clusters_workers(cluster, monkeypatch):
    cluster(available_node_types=types(gpu=2))
    monkeypatch.delenv("RAY_ADDRESS")
    assert len(nodes()) == 1


def test_what_no_node_can_have_is_refused_at_once(cluster):
    cluster(available_node_types=types(gpu=0, cpu=0))
    with pytest.raises(PcmilError, match="a CPU, and this cluster has none and can start none"):
        require_a_worker(for_gpus=True)
    cluster({"GPU": 1}, CPU)
    with pytest.raises(PcmilError, match="A trial needs a node with a CPU and a GPU"):
        require("A trial", cpus=1, gpus=0.5)


def test_a_worker_that_never_starts_is_not_waited_for_for_ever(cluster, monkeypatch):
    cluster(available_node_types=types(gpu=1))
    monkeypatch.setattr(capacity, "MINUTES_FOR_A_WORKER", 0)
    with pytest.raises(PcmilError, match="No worker with a GPU started"):
        require_a_worker(for_gpus=True)
    ray.util.remove_placement_group.assert_called_once()


def test_a_lab_waits_for_its_first_worker_and_later_gives_up_on_the_absent(cluster, monkeypatch):
    alive = cluster(provider={"type": "local"}, max_workers=3)
    monkeypatch.setattr(capacity.time, "sleep", lambda _: alive.append(GPU))
    assert nodes() == [Node(0, 0, 0), *3 * [Node(8, 1, 32)]]
    monkeypatch.setattr(capacity, "MINUTES_FOR_A_WORKER", 0)
    assert nodes() == [Node(0, 0, 0), Node(8, 1, 32)]
