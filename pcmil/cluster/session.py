"""The one place that starts Ray or joins a cluster.

Left to itself, a Ray head listens on the LAN and asks cloud metadata addresses where it is, even
with usage statistics off. Embedded Ray does neither. Import Ray only inside a session.
"""

import gc
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import DEFAULT, patch

from pcmil.errors import PcmilError, SettingsError
from pcmil.storage import owned_folder

# Ray's sockets add about 70 bytes to their folder, and the system allows 107.
MAX_TEMP_PATH_BYTES = 20

RETRIES_AFTER_A_LOST_WORKER = 3
KEPT_DYING = "Its worker kept dying, perhaps for lack of memory."

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # or Tune would swallow Ctrl-C
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # each lists every trial so far, and none is read
}
_EMBEDDED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # gives loopback on Linux too
    # Otherwise glibc hands each batch's buffers back to the kernel and faults them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


@contextmanager
def ray_session(gpus: int | None = None) -> Iterator[None]:
    """Use the Ray that is running in this process, or RAY_ADDRESS's, or an embedded one.

    `gpus` is how many an embedded Ray claims to have: by default, those that torch can use.
    """
    address = ray_address()
    with ExitStack() as stack:
        # Ray's core reports routine events as errors. Setting the level yourself brings them back.
        quiet = {"RAY_BACKEND_LOG_LEVEL": os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")}
        stack.enter_context(
            environment(_ALWAYS | quiet | (_EMBEDDED if address == "local" else {}))
        )
        import ray

        if not ray.is_initialized():
            if address == "local":
                _start_embedded(stack, gpus)
            else:
                _join(address)
            stack.callback(ray.shutdown)
        yield


def ray_address() -> str:
    return os.environ.get("RAY_ADDRESS") or "local"


def require_gpu_share(share: float) -> None:
    if not 0.01 <= share <= 1:
        raise SettingsError(f"`gpus_per_trial` is {share}. Give a share from 0.01 to 1.")


def local_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def worker_device(threads: int) -> str:
    """Set this worker's threads, and name the device that Ray has given it."""
    import ray
    import torch

    torch.set_num_threads(threads)
    return local_device() if ray.get_gpu_ids() else "cpu"


@contextmanager
def environment(values: dict[str, str]) -> Iterator[None]:
    """Restore only these variables afterwards: Ray keeps others of its own."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def loading_libraries() -> Iterator[None]:
    """They make a million lasting objects, which Python would keep searching for garbage."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _start_embedded(stack: ExitStack, gpus: int | None) -> None:
    import ray
    import torch
    from ray._private import node, ray_constants

    is_short = len(os.fsencode(tempfile.gettempdir())) <= MAX_TEMP_PATH_BYTES
    folder = stack.enter_context(owned_folder(None if is_short else "/tmp"))
    # Read when Ray is imported, which the caller may have done before we set the environment.
    stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    stack.enter_context(patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
    # The server makes the metadata requests, and no setting turns them off. The monitors take
    # seconds of CPU to start, for an autoscaler and a relay of logs that are not used.
    with patch.multiple(
        node.Node, start_api_server=DEFAULT, start_monitor=DEFAULT, start_log_monitor=DEFAULT
    ):
        ray.init(
            address="local",
            num_gpus=torch.cuda.device_count() if gpus is None else gpus,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _temp_dir=str(folder),
        )


def _join(address: str) -> None:
    import ray

    if address.startswith("ray://"):
        raise PcmilError(
            f"RAY_ADDRESS is {address}, but Ray Data does not work through Ray Client. Run pcmil "
            "on a node of the cluster, with RAY_ADDRESS=auto."
        )
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise PcmilError(
            f"No Ray cluster answers at RAY_ADDRESS={address} ({error}). Correct it, or unset it "
            "to run on this machine."
        ) from error
