"""Local copies of remote files, within a disk budget that a machine's processes share.

An entry is a folder named after its files' versions and their size. Each reader holds a shared
lock on it, which the system frees if the reader is killed, and only an entry that can be locked
alone is evicted.
"""

import math
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import cast

from pcmil.errors import PcmilError, StorageError
from pcmil.storage.files import fingerprint
from pcmil.storage.locations import is_remote
from pcmil.storage.s3_path import ObjectStat, S3Path
from pcmil.storage.scratch import DISK_FULL, MORE_SPACE, kept_folder, node_folder

DEFAULT_SHARE = 0.5  # of the space that would be free without the cache
POLL_SECONDS = 0.2
_WHOLE = "whole"


@contextmanager
def staged(files: Sequence[Path], wait: bool = True) -> Iterator[Path]:
    """The first file on this machine's disk, with the others where they lie from its folder.

    It waits for room while others read. Whoever already holds a copy must not `wait`, or two such
    could wait for each other: then the budget may be exceeded.
    """
    if not is_remote(files[0]):
        yield files[0]
        return
    versions, name = _versions(files)
    size = sum(version.st_size for version in versions.values())
    entry = node_folder("slides") / f"{name}-{size}"
    copy = entry / _WHOLE / files[0].name
    with ExitStack() as reading:
        try:
            while not _reserve(entry, files[0], wait, reading):
                time.sleep(POLL_SECONDS)
            _fill(entry, versions)
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            raise _no_space(files[0], entry) from None
        try:
            yield copy
        except PcmilError as error:  # the user knows it by its URI
            error.args = (str(error).replace(str(copy), str(files[0])),)
            raise


def kept(files: Sequence[Path]) -> Path:
    """As `staged`, for weights: files of one folder that are outside the budget, and stay."""
    if not is_remote(files[0]):
        return files[0]
    versions, name = _versions(files)

    def fill(folder: Path) -> None:
        for path, version in versions.items():
            path.download(folder / path.name, version)

    return kept_folder(name, fill) / files[0].name


def free_cache() -> None:
    """Evict all that nobody is reading."""
    root = node_folder("slides")
    with _locked(root):
        for entry in root.glob("*-*"):
            _evict(entry)


def _versions(files: Sequence[Path]) -> tuple[dict[S3Path, ObjectStat], str]:
    versions = {path: path.stat() for path in cast(Sequence[S3Path], files)}
    return versions, fingerprint([(str(path), version) for path, version in versions.items()])


def _reserve(entry: Path, wanted: Path, wait: bool, reading: ExitStack) -> bool:
    with _locked(entry.parent):
        if not entry.exists():
            if not _make_room(entry, wanted, wait):
                return False
            entry.mkdir()
        reading.enter_context(_locked(entry, shared=True))
        os.utime(entry, ns=(time.time_ns(),) * 2)  # the kernel's own clock moves in coarse steps
        return True


def _make_room(new: Path, wanted: Path, wait: bool) -> bool:
    root, size = new.parent, _size(new)
    entries = sorted(root.glob("*-*"), key=lambda entry: entry.stat().st_mtime_ns)
    used = sum(map(_size, entries))
    fetched = sum(_size(entry) for entry in entries if (entry / _WHOLE).exists())
    space = shutil.disk_usage(root).free + fetched
    budget = _budget(space)
    if wait and size > budget:
        raise StorageError(
            f"{wanted} is {size / 1e9:.3g} GB, and the cache in {root} may hold {budget / 1e9:.3g}"
            " GB. Raise PCMIL_CACHE_GB, or set PCMIL_SCRATCH to a folder on a larger disk."
        )
    for entry in entries:
        if used + size > min(budget, space) and _evict(entry):
            used -= _size(entry)
    if used + size <= min(budget, space):
        return True
    if size > shutil.disk_usage(root).free and not (used and wait):
        raise _no_space(wanted, new)
    return not wait


def _budget(space: int) -> float:
    if not (text := os.environ.get("PCMIL_CACHE_GB")):
        return DEFAULT_SHARE * space
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text) * 1e9
    raise StorageError(f"PCMIL_CACHE_GB is {text!r}. Give a number of gigabytes, such as 50.")


def _fill(entry: Path, versions: dict[S3Path, ObjectStat]) -> None:
    folder, part = next(iter(versions)).parent, entry / "part"
    (entry / "fetching").touch()
    with _locked(entry / "fetching"):
        if (entry / _WHOLE).exists():
            return
        try:
            for path, version in versions.items():
                target = part / path.relative_to(folder)
                target.parent.mkdir(parents=True, exist_ok=True)
                path.download(target, version)
            part.rename(entry / _WHOLE)
        finally:
            shutil.rmtree(part, ignore_errors=True)


def _evict(entry: Path) -> bool:
    with suppress(BlockingIOError), _locked(entry, wait=False):
        with suppress(FileNotFoundError):  # first, so that a kill leaves nothing that seems whole
            (entry / _WHOLE).rename(entry / "part")
        shutil.rmtree(entry)
        return True
    return False


def _size(entry: Path) -> int:
    return int(entry.name.partition("-")[2])


def _no_space(wanted: Path, entry: Path) -> StorageError:
    return StorageError(
        f"The disk of {entry.parent} has no room for {wanted} ({_size(entry) / 1e9:.3g} GB). "
        f"{MORE_SPACE}"
    )


@contextmanager
def _locked(path: Path, shared: bool = False, wait: bool = True) -> Iterator[None]:
    import fcntl  # here, since Windows lacks it

    descriptor = os.open(path, os.O_RDONLY)
    try:
        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.flock(descriptor, kind if wait else kind | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
