"""From what a user wrote to a path on a disk or on S3, and what the two do differently."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, cast

from pcmil.errors import StorageError
from pcmil.storage.s3_client import CONNECTIONS
from pcmil.storage.s3_path import S3Path

PathLike = str | os.PathLike[str]

# One slash will do, since that is what `Path("s3://...")` leaves.
_S3 = re.compile(r"s3:/+([^/]*)(.*)", re.IGNORECASE | re.DOTALL)
_BUCKET = re.compile(r"[\w.-]{3,255}", re.ASCII)


def location(path: PathLike, follow_link: bool = True) -> Path:
    """An absolute path, since Ray's workers have other working directories.

    For a URI it is an `S3Path`, which stands in for a `Path`.
    """
    if remote := _uri(str(path)):
        return remote
    expanded = Path(path).expanduser()
    return expanded.resolve() if follow_link else expanded.parent.resolve() / expanded.name


def local_path(path: PathLike, follow_link: bool = True) -> Path:
    """For what cannot be on S3."""
    if is_remote(found := location(path, follow_link)):
        raise StorageError(f"{path} is a URI, and this must be on a local or mounted disk.")
    return found


def joined(folder: Path, name: str) -> Path:
    """`name` in `folder`, unless it is a URI or an absolute path."""
    return _uri(name) or (Path(name) if name.startswith("/") else folder / name)


def is_remote(path: object) -> bool:
    return isinstance(path, S3Path)


def readable(path: Path) -> Path | BinaryIO:
    """For a library that takes a path or an open file."""
    return path.open("rb") if is_remote(path) else path


def remote_names(root: Path, start: str, deep: bool) -> list[str] | None:
    """The names from `root` that begin with `start`, without hidden ones. None on a disk."""
    head, slash, tail = start.rpartition("/")
    folder: object = joined(root, head + slash)
    if not isinstance(folder, S3Path):
        return None
    names = (name for name, _ in folder.objects(tail, deep))
    return [head + slash + name for name in names if "/." not in f"/{name}"[len(tail) :]]


def remove_tree(folder: object) -> None:
    """Remove a folder if it is there."""
    if isinstance(folder, S3Path):
        with ThreadPoolExecutor(CONNECTIONS) as threads:
            list(threads.map(S3Path.unlink, list(folder.rglob("*"))))
    else:
        shutil.rmtree(cast(Path, folder), ignore_errors=True)


def _uri(text: str) -> Path | None:
    """These errors do not repeat the URI, which may hold a password or a signature."""
    if match := _S3.fullmatch(text):
        if not _BUCKET.fullmatch(match[1]):
            raise StorageError(
                "An s3:// URI must begin with a bucket's plain name: s3://bucket/folder. The "
                "server goes in AWS_ENDPOINT_URL, and credentials in the other AWS variables."
            )
        return cast(Path, S3Path(match[1], "") / match[2])
    if "://" in text:
        raise StorageError(
            f"pcmil cannot use {text.partition('://')[0][:40]}:// URIs. Give an s3:// URI, or a "
            "path on a local or mounted disk."
        )
    return None
