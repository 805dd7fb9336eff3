"""The folder on each machine's own disk for what can be made again."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from pcmil.errors import StorageError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
MORE_SPACE = "Free some space, or set PCMIL_SCRATCH to a folder on a larger disk."


def node_folder(name: str) -> Path:
    """Private to this user, since it holds patients' slides and files that we trust."""
    parent = os.environ.get("PCMIL_SCRATCH") or tempfile.gettempdir()
    if "://" in parent:
        raise StorageError("PCMIL_SCRATCH is a URI. Give a folder on this machine's own disk.")
    root = Path(parent).expanduser().resolve() / f"pcmil-{os.getuid()}"
    root.mkdir(0o700, parents=True, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise StorageError(f"{root} is another user's. Set PCMIL_SCRATCH to a folder of yours.")
    (root / name).mkdir(exist_ok=True)
    return root / name


def kept_folder(name: str, fill: Callable[[Path], object]) -> Path:
    """A folder of weights, which `fill` writes once on this machine. `name` says what it holds."""
    folder = node_folder("weights") / name
    part = folder.with_name(f"{name}.part")
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            try:
                part.mkdir(exist_ok=True)
                fill(part)
                part.rename(folder)
            except OSError as error:
                if error.errno not in DISK_FULL:
                    raise
                raise StorageError(f"{folder} has no room for the weights. {MORE_SPACE}") from None
            finally:
                shutil.rmtree(part, ignore_errors=True)
    return folder
