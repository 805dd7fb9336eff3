"""An object or a prefix on S3, with the methods of `Path` that pcmil uses.

It has no `__fspath__`, so a library that needs a real file fails at once, and never takes the URI
for a local folder. Give such a library `readable(path)` or a `staged` copy.
"""

import io
import posixpath
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

from pcmil.storage.s3_client import ChangedError, requesting

READ_AHEAD_BYTES = 64 << 10
PART_BYTES = 64 << 20
# A folder may hold a million objects, so it is listed only once several of them are asked for.
LOOKS_BEFORE_LISTING = 4

# By folder: a check that raises if this process may no longer write there.
write_guards: dict["S3Path", Callable[[], None]] = {}


class ObjectStat(NamedTuple):
    st_size: int
    etag: str


@dataclass(frozen=True, order=True)
class S3Path:
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: object) -> "S3Path":
        return replace(self, key=posixpath.normpath(f"/{self._prefix}{name}").lstrip("/"))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key) or self.bucket

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.key).stem

    @property
    def parent(self) -> "S3Path":
        return self / ".."

    def with_name(self, name: str) -> "S3Path":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "S3Path":
        return self.with_name(self.stem + suffix)

    def resolve(self) -> "S3Path":
        return self

    def is_relative_to(self, other: object) -> bool:
        return isinstance(other, S3Path) and f"{self}/".startswith(f"{other}/")

    def relative_to(self, other: "S3Path") -> PurePosixPath:
        return PurePosixPath(self.key).relative_to(other.key)

    def request(self) -> AbstractContextManager[Any]:
        return requesting(self.bucket, str(self))

    @property
    def address(self) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.key}

    def stat(self) -> ObjectStat:
        for listed in _listings[:1]:
            if found := listed.stat(self):
                return found
        with self.request() as s3:
            head = s3.head_object(**self.address)
        return ObjectStat(head["ContentLength"], head["ETag"].strip('"'))

    def is_file(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.key and self.stat())
        return False

    def is_dir(self) -> bool:
        return next(self.objects(), None) is not None or not self.key

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def objects(self, start: str = "", deep: bool = True) -> Iterator[tuple[str, ObjectStat]]:
        """The objects in this folder whose names, from here, begin with `start`."""
        for page in self._pages(start, deep):
            for each in page.get("Contents", ()):
                if not each["Key"].endswith("/"):  # some tools mark folders so
                    stat = ObjectStat(each["Size"], each["ETag"].strip('"'))
                    yield each["Key"].removeprefix(self._prefix), stat

    def iterdir(self) -> Iterator["S3Path"]:
        for page in self._pages("", deep=False):
            keys = [each["Key"] for each in page.get("Contents", ())]
            keys += [each["Prefix"] for each in page.get("CommonPrefixes", ())]
            yield from (replace(self, key=k.rstrip("/")) for k in keys if k != self._prefix)

    def glob(self, pattern: str) -> Iterator["S3Path"]:
        """Only the last part of `pattern` may have wildcards."""
        folder, name = posixpath.split(pattern)
        return (path for path in (self / folder).iterdir() if fnmatchcase(path.name, name))

    def rglob(self, pattern: str) -> Iterator["S3Path"]:
        paths = (self / name for name, _ in self.objects())
        return (path for path in paths if fnmatchcase(path.name, pattern))

    def read_bytes(self) -> bytes:
        with self.request() as s3:
            return s3.get_object(**self.address)["Body"].read()

    def open(self, mode: str) -> BinaryIO:
        """For reading parts of it. Each is of the version that was there when it was opened."""
        if mode != "rb":
            raise ValueError(f"{self} opens only as 'rb'. Write it with `writing`.")
        return io.BufferedReader(_Ranges(self), READ_AHEAD_BYTES)

    def download(self, target: Path, version: ObjectStat) -> None:
        with self.request() as s3, target.open("wb") as file:
            s3.download_fileobj(self.bucket, self.key, file)
        if self.stat() != version:
            raise ChangedError(f"{self} was changed while it was fetched. Run this again.")

    def upload(self, file: BinaryIO) -> None:
        """The object appears whole or not at all."""
        with self._changing() as s3:
            from boto3.s3.transfer import TransferConfig

            config = TransferConfig(multipart_threshold=PART_BYTES, multipart_chunksize=PART_BYTES)
            s3.upload_fileobj(file, self.bucket, self.key, Config=config)

    def write_bytes(self, content: bytes) -> None:
        with self._changing() as s3:
            s3.put_object(**self.address, Body=content)

    def replace(self, target: "S3Path") -> None:
        """A copy and then a deletion, so a kill leaves both and never neither."""
        with target._changing() as s3:
            s3.copy_object(**target.address, CopySource=self.address)
        self.unlink()

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError), self._changing() as s3:
            s3.delete_object(**self.address)

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        """A folder is there exactly while it holds an object."""

    def rmdir(self) -> None:
        """As for `mkdir`."""

    @property
    def _prefix(self) -> str:
        return self.key and f"{self.key}/"

    def _pages(self, start: str, deep: bool) -> Iterator[dict[str, Any]]:
        with self.request() as s3:
            yield from s3.get_paginator("list_objects_v2").paginate(
                Bucket=self.bucket,
                Prefix=self._prefix + start,
                **({} if deep else {"Delimiter": "/"}),
            )

    def _changing(self) -> AbstractContextManager[Any]:
        for folder, guard in list(write_guards.items()):
            if self.is_relative_to(folder):
                guard()
        for listed in _listings[:1]:
            listed.forget(self)
        return self.request()


class _Ranges(io.RawIOBase):
    def __init__(self, path: S3Path) -> None:
        self._path, self._stat, self._at = path, path.stat(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = (0, self._at, self._stat.st_size)[whence] + offset
        if target < 0:
            raise OSError(f"{self._path} is too short")
        self._at = target
        return target

    def readinto(self, buffer: Any) -> int:
        end = min(self._at + len(buffer), self._stat.st_size)
        if end <= self._at:
            return 0
        with self._path.request() as s3:
            wanted = {"Range": f"bytes={self._at}-{end - 1}", "IfMatch": f'"{self._stat.etag}"'}
            content = s3.get_object(**self._path.address, **wanted)["Body"].read()
        buffer[: len(content)], self._at = content, self._at + len(content)
        return len(content)


@dataclass
class _Listings:
    _looks: Counter[S3Path] = field(default_factory=Counter)
    _folders: dict[S3Path, dict[str, ObjectStat]] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def stat(self, path: S3Path) -> ObjectStat | None:
        """None leaves it to the server, as does a file that the listing lacks."""
        folder = path.parent
        with self._lock:
            self._looks[folder] += 1
            if self._looks[folder] == LOOKS_BEFORE_LISTING:
                self._folders[folder] = dict(folder.objects(deep=False))
            return self._folders.get(folder, {}).get(path.name)

    def forget(self, path: S3Path) -> None:
        with self._lock:
            self._folders.get(path.parent, {}).pop(path.name, None)


_listings: list[_Listings] = []


@contextmanager
def listings() -> Iterator[None]:
    """Within this, objects' sizes and ETags come from one listing a folder, in all threads."""
    _listings.append(_Listings())
    try:
        yield
    finally:
        _listings.pop()
