"""What a cluster can have: its live nodes, and those that its autoscaler would add on demand.

Ray does not tell a job the autoscaler's limits, so they are read from PCMIL_CLUSTER_CONFIG's file.
"""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from pcmil.cluster.session import ray_address
from pcmil.errors import PcmilError, SettingsError
from pcmil.reports.console import say, warn

MINUTES_FOR_A_WORKER = 25  # to boot, and to install torch
GB_A_CPU = 4  # of a node type that does not state its memory


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int
    memory_gb: float

    @classmethod
    def of(cls, resources: Mapping[str, float]) -> "Node":
        cpus = int(resources.get("CPU", 0))
        memory = resources.get("memory", GB_A_CPU * cpus * 1e9)
        return cls(cpus, int(resources.get("GPU", 0)), memory / 1e9)


def nodes(for_gpus: bool = True) -> list[Node]:
    """Every node that work may be planned for. Work for CPUs starts no GPU node, if it can."""
    name = os.environ.get("PCMIL_CLUSTER_CONFIG")
    if not name or ray_address() == "local":  # an embedded Ray on the head gets no workers
        return _alive()
    config = read_cluster(name)
    if config.get("provider", {}).get("type") == "local":
        return _lab_nodes(config["max_workers"], Path(name).expanduser().stat().st_ctime)
    alive = _alive()
    absent = startable(config, alive[1:])
    plain = alive + [node for node in absent if not node.gpus]
    return plain if not for_gpus and any(node.cpus for node in plain) else alive + absent


def startable(config: Mapping[str, Any], workers: Sequence[Node]) -> list[Node]:
    """The nodes that the limits leave room for, beside these `workers`. Those with GPUs first."""
    most = config.get("max_workers")
    room = [
        Node.of(each.get("resources", {}))
        for name, each in config.get("available_node_types", {}).items()
        if name != config.get("head_node_type")
        for _ in range(each.get("max_workers", most or 0))
    ]
    room.sort(key=_size, reverse=True)
    most = len(room) if most is None else most
    # A live node does not say its type. One of no known size was joined by hand.
    for worker in workers:
        if alike := next((node for node in room if _size(node) == _size(worker)), None):
            room.remove(alike)
            most -= 1
    return room[: max(most, 0)]


def require_a_worker(for_gpus: bool) -> None:
    if for_gpus and any(node.gpus for node in nodes()):
        require("This command", gpus=1)  # first, since its CPUs may be all that is needed
    require("This command", cpus=1)


def require(purpose: str, cpus: int = 0, gpus: float = 0) -> None:
    """Refuse what no node can ever have. If one has to start, wait for the first, not for ever."""
    import ray

    def any_fits(machines: Sequence[Node]) -> bool:
        return any(node.cpus >= cpus and node.gpus >= gpus for node in machines)

    wanted = " and ".join(name for name, count in (("a CPU", cpus), ("a GPU", gpus)) if count)
    if not any_fits(nodes()):
        raise PcmilError(
            f"{purpose} needs a node with {wanted}, and this cluster has none and can start none. "
            "Add a worker, or raise `max_workers`. If workers start on demand, name their types "
            "in the file at PCMIL_CLUSTER_CONFIG."
        )
    if any_fits(_alive()):
        return
    say(f"Waiting for a worker with {wanted} to start.")
    demand = ray.util.placement_group([{"CPU": cpus, "GPU": gpus}])
    try:
        if not _wait_until(lambda: any_fits(_alive()), time.time()):
            raise PcmilError(
                f"No worker with {wanted} started in {MINUTES_FOR_A_WORKER} minutes. A quota or a "
                "lack of spot capacity is the usual cause, and `ray monitor` shows which."
            )
    finally:
        ray.util.remove_placement_group(demand)


def read_cluster(path: str | Path) -> dict[str, Any]:
    """As Ray reads it, which is with types and anchors."""
    try:
        config = yaml.safe_load(Path(path).expanduser().read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise SettingsError(f"{path} cannot be read as a cluster file ({error}).") from None
    if not isinstance(config, dict) or not {"provider", "available_node_types"} & config.keys():
        raise SettingsError(f"{path} is no cluster file. Give the one that `ray up` was given.")
    return config


def _lab_nodes(workers: int, started: float) -> list[Node]:
    """A lab's machines are unknown until they join, so the late ones are taken as the first."""
    if workers and len(_alive()) == 1 and _is_in_time(started):
        say("Waiting for the first worker to join.")
        _wait_until(lambda: len(_alive()) > 1, started)
    head, *joined = _alive()
    missing = max(workers - len(joined), 0)
    if joined and _is_in_time(started):
        joined += missing * [max(joined, key=_size)]
    elif missing:
        _warn_once(f"{missing} of {workers} workers have not joined. `ray monitor` shows why.")
    return [head, *joined]


def _alive() -> list[Node]:
    """The head first."""
    import ray

    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    resources.sort(key=lambda has: "node:__internal_head__" not in has)
    return [Node.of(has) for has in resources]


def _size(node: Node) -> tuple[int, int]:
    return node.gpus, node.cpus


def _is_in_time(since: float) -> bool:
    return time.time() < since + 60 * MINUTES_FOR_A_WORKER


def _wait_until(is_met: Callable[[], bool], since: float) -> bool:
    while not is_met():
        if not _is_in_time(since):
            return False
        time.sleep(1)
    return True


_warn_once = cache(warn)
