"""Files that are written whole or not at all, and fingerprints of what produced them."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from pcmil.errors import DiskFullError, PcmilError, StorageError, StoreError
from pcmil.storage.lease import leased
from pcmil.storage.s3_path import PART_BYTES, ObjectStat, S3Path
from pcmil.storage.scratch import DISK_FULL, MORE_SPACE, node_folder

_UNFINISHED = ".pcmil-unfinished"
_UNSAFE_IN_A_NAME = re.compile(r'^\.|[\x00-\x1f\x7f/\\:*?"<>|%]')


def file_name(text: str) -> str:
    """A name that is distinct for each text and cannot leave its folder."""
    return _UNSAFE_IN_A_NAME.sub(lambda match: f"%{ord(match[0]):02X}", text)


@contextmanager
def writing(
    path: Path, verify: Callable[[Path], object] | None = None, durable: bool = True
) -> Iterator[BinaryIO]:
    """Write to a temporary file, which takes `path`'s place once it is complete and verified."""
    remote = path if isinstance(path, S3Path) else None
    folder = node_folder("uploads") if remote else path.parent
    temporary = folder / f".{uuid.uuid4().hex}{_UNFINISHED}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with temporary.open("w+b") as file:
            yield file
            if durable and not remote:  # against a power cut; not worth the wait for a scratch file
                file.flush()
                os.fsync(file.fileno())
        if verify:
            verify(temporary)
        if remote:
            with temporary.open("rb") as whole:
                remote.upload(whole)
        else:
            temporary.replace(path)
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        remedy = MORE_SPACE if remote else "Free some space, and run this again."
        raise DiskFullError.of(folder, path, remedy) from None
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes, durable: bool = True) -> None:
    if isinstance(path, S3Path):
        path.write_bytes(content)
        return
    with writing(path, durable=durable) as file:
        file.write(content)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False).encode())


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Read one of our JSON records, whose `format` must be one that this release knows."""
    try:
        record = json.loads(path.read_bytes())
        found = record["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise StoreError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error
    require_format(path, found, version)
    return record


def require_format(path: Path, found: object, version: int) -> None:
    if found != version:
        raise PcmilError(
            f"{path} has format {found}, and this pcmil reads format {version}. Upgrade pcmil."
        )


def remove_unfinished(folder: Path) -> None:
    """What killed writers left in `folder` and the folders directly in it. S3 never has any."""
    if not isinstance(folder, S3Path):
        for leftover in [*folder.glob(f".*{_UNFINISHED}"), *folder.glob(f"*/.*{_UNFINISHED}")]:
            leftover.unlink(missing_ok=True)


def exclusive(folder: Path) -> AbstractContextManager[None]:
    """Be the only command that writes in `folder`. A killed command's claim does not last."""
    return leased(folder) if isinstance(folder, S3Path) else _locked(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise StoreError(f"Another pcmil command is writing in {folder}. Let it end.") from None
    try:
        remove_unfinished(folder)
        yield
    finally:
        lock.release()


def fingerprint(*parts: Any) -> str:
    """A short name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def sha256_of(files: Sequence[Path]) -> str:
    """SHA-256 of the files' bytes, one after another."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            while block := file.read(PART_BYTES if isinstance(path, S3Path) else 1 << 20):
                digest.update(block)
    return digest.hexdigest()


def stamp(files: Sequence[Path]) -> str:
    """Changes whenever one of the files is touched."""
    return fingerprint([_version(path.stat()) for path in files])


def _version(stat: os.stat_result | ObjectStat) -> tuple[object, ...]:
    if isinstance(stat, ObjectStat):
        return stat
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def remembered(notes: Path, files: Sequence[Path], compute: Callable[[], str]) -> str:
    """`compute()`, which reads `files`, or its last answer if they have not been touched since."""
    now, note = stamp(files), notes / fingerprint(str(files[0]))
    with suppress(OSError, ValueError):
        then, answer = json.loads(note.read_bytes())
        if then == now:
            return answer
    answer = compute()
    with suppress(OSError, StorageError):  # a read-only folder is only slower to check
        write_bytes(note, json.dumps([now, answer]).encode(), durable=False)
    return answer
