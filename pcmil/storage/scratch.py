"""The folder on each machine's own disk for what can be made again."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from pcmil.errors import StorageError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
MORE_SPACE = "Free some space, or set PCMIL_SCRATCH to a folder on a larger disk."
_OWNER_LOCK, _OWNED = "pcmil-owner.lock", "pcmil-owned"


@contextmanager
def owned_folder(parent: str | None = None) -> Iterator[Path]:
    """A temporary folder. If this process is killed, the next to make one there removes it."""
    folder = Path(tempfile.mkdtemp(prefix="pcmil", dir=parent))
    try:
        with FileLock(folder / _OWNER_LOCK):
            (folder / _OWNED).touch()  # only now, or it could pass for abandoned
            _remove_abandoned(folder.parent)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    """By their locks, since a process id is used again and means nothing in another container."""
    for folder in parent.glob("pcmil*"):
        with suppress(OSError):  # which a lock that is held raises too
            is_ours = folder.lstat().st_uid == os.getuid() and not folder.is_symlink()
            if is_ours and (folder / _OWNED).exists():
                with FileLock(folder / _OWNER_LOCK, timeout=0):
                    shutil.rmtree(folder)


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
