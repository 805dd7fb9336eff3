"""Refuse paths that a cluster's nodes do not share, before any work is sent to them."""

import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from pcmil.cluster.capacity import require_a_worker
from pcmil.cluster.session import ray_address, ray_session
from pcmil.cohort.entry import Slide
from pcmil.errors import PcmilError, StorageError, listing, reason_for
from pcmil.storage import is_remote, write_bytes

SAMPLE = 16
ANSWER_SECONDS = 300  # a node's first task may have to set up its environment

T = TypeVar("T")


def on_cluster() -> bool:
    """Whether work may run on other machines. It starts no Ray."""
    if (ray := sys.modules.get("ray")) and ray.is_initialized() and len(ray.nodes()) > 1:
        return True
    return ray_address() != "local"


def on_each_node(
    work: Callable[[], T], having: str | None = None, timeout: float | None = None
) -> dict[str, T]:
    """Run `work` on each live node, or on each that has a resource. Give the results by node."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def guarded() -> T | PcmilError:
        try:
            return work()
        except Exception as error:
            return PcmilError(reason_for(error))

    task = ray.remote(num_cpus=0)(guarded)
    running = {
        f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})": task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote()
        for node in ray.nodes()
        if node["Alive"] and (having is None or node["Resources"].get(having))
    }
    results = {}
    for node, reference in running.items():
        try:
            result = ray.get(reference, timeout=timeout)
        except (ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError):
            continue  # it has left the cluster, so it will get no work
        except ray.exceptions.RayError as error:
            result = PcmilError(f"{reason_for(error)[-300:]} Check its pcmil and its mounts.")
        if isinstance(result, PcmilError):
            raise PcmilError(f"On node {node}: {result}")
        results[node] = result
    return results


def files_of(slides: Sequence[Slide]) -> list[Path]:
    return [path for slide in slides for path in (slide.path, slide.tissue_mask) if path]


def require_shared(
    session: ExitStack,
    written: Sequence[Path] = (),
    read: Sequence[Path] = (),
    for_gpus: bool = True,
) -> None:
    """Each node must see and change a token in the `written` folders, and see the `read` files."""
    if not on_cluster():
        return
    session.enter_context(ray_session())
    require_a_worker(for_gpus)  # a head that is alone would pass, whatever the paths
    tokens = [folder / f".token-{uuid.uuid4().hex}" for folder in written]
    sizes = {path: path.stat().st_size for path in _sample(read) if path.is_file()}
    with ExitStack() as tidy:
        for token in tokens:
            if not token.parent.exists():
                tidy.callback(_remove_if_empty, token.parent)
            write_bytes(token, b"")
            tidy.callback(token.unlink, missing_ok=True)
        found = on_each_node(partial(_unseen, tokens, sizes), timeout=ANSWER_SECONDS)
    if blind := {node: problem for node, problem in found.items() if problem}:
        node, *others = blind
        also = f" {listing(others)} failed this check too." if others else ""
        raise StorageError(f"Node {node} {blind[node]}{also}")


def _sample(files: Sequence[Path]) -> list[Path]:
    """Spread over the folders first, since each may be another mount."""
    folders = list({path.parent: path for path in files}.values())
    spread = (each[:: len(each) // SAMPLE + 1] for each in (folders, list(files)))
    return list(dict.fromkeys(path for each in spread for path in each))


def _unseen(tokens: Sequence[Path], sizes: Mapping[Path, int]) -> str:
    for path, size in {**dict.fromkeys(tokens, 0), **sizes}.items():
        shown = path.parent if path in tokens else path
        try:
            if not path.is_file() or path.stat().st_size != size:
                return f"does not see the {shown} that the driver sees. {_remedy(path)}"
            if path in tokens:
                own = path.with_name(f"{path.name}-{uuid.uuid4().hex}")
                write_bytes(own, b"")
                own.unlink()
            else:
                with path.open("rb") as file:
                    file.read(1)
        except (StorageError, OSError) as error:
            return f"cannot use {shown} ({reason_for(error)}) {_remedy(path)}"
    return ""


def _remedy(path: Path) -> str:
    if is_remote(path):
        return "Give each node credentials, and the driver's AWS_ENDPOINT_URL if it has one."
    return "Mount it at that path on every node, with the same rights, or use an s3:// URI."


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
