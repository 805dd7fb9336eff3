"""Files that are written whole or not at all, and fingerprints of what produced them."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from pcmil.errors import PcmilError, StoreError

PathLike = str | os.PathLike[str]

_UNFINISHED = ".pcmil-unfinished"
_UNSAFE_IN_A_NAME = re.compile(r'^\.|[\x00-\x1f\x7f/\\:*?"<>|%]')


def local_path(path: PathLike, follow_link: bool = True) -> Path:
    """An absolute path, since Ray's workers have other working directories."""
    if "://" in str(path):
        raise PcmilError(f"{path} is a URI. Give a path on a local or mounted disk.")
    expanded = Path(path).expanduser()
    return expanded.resolve() if follow_link else expanded.parent.resolve() / expanded.name


def file_name(text: str) -> str:
    """A name that is distinct for each text and cannot leave its folder."""
    return _UNSAFE_IN_A_NAME.sub(lambda match: f"%{ord(match[0]):02X}", text)


@contextmanager
def writing(
    path: Path, verify: Callable[[Path], object] | None = None, durable: bool = True
) -> Iterator[BinaryIO]:
    """Write to a temporary file, which takes `path`'s place once it is complete and verified."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}{_UNFINISHED}")
    try:
        with temporary.open("w+b") as file:
            yield file
            if durable:  # against a power cut; not worth the wait for a scratch file
                file.flush()
                os.fsync(file.fileno())
        if verify:
            verify(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with writing(path) as file:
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


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Be the only command that writes in `folder`. The system frees the lock if we are killed."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise StoreError(f"Another pcmil command is writing in {folder}. Let it end.") from None
    try:
        for leftover in [*folder.glob(f".*{_UNFINISHED}"), *folder.glob(f"*/.*{_UNFINISHED}")]:
            leftover.unlink(missing_ok=True)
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
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def stamp(files: Sequence[Path]) -> str:
    """Changes whenever one of the files is touched."""
    stats = [path.stat() for path in files]
    return fingerprint([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])


def remembered(notes: Path, files: Sequence[Path], compute: Callable[[], str]) -> str:
    """`compute()`, which reads `files`, or its last answer if they have not been touched since."""
    now, note = stamp(files), notes / fingerprint(str(files[0]))
    with suppress(OSError, ValueError):
        then, answer = json.loads(note.read_bytes())
        if then == now:
            return answer
    answer = compute()
    with suppress(OSError):  # a read-only folder is only slower to check
        write_json(note, [now, answer])
    return answer
