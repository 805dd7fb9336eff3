"""One writer for a folder on S3, which has no locks: a lease, taken by a conditional write.

Its holder renews it, so that of a killed command lapses. Its age is read off the server's clock.
"""

import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime

from pcmil.errors import StorageError, StoreError
from pcmil.storage.s3_client import ChangedError
from pcmil.storage.s3_path import S3Path, write_guards

LEASE_SECONDS = 60.0
RENEWALS_A_LEASE = 6


@contextmanager
def leased(folder: S3Path) -> Iterator[None]:
    lease, done = _Lease(folder), threading.Event()

    def keep() -> None:
        while not done.wait(LEASE_SECONDS / RENEWALS_A_LEASE):
            with suppress(StorageError, StoreError):  # the next write tries again, and says why
                lease.renew()

    lease.take()
    keeper = threading.Thread(target=keep, daemon=True)
    keeper.start()
    write_guards[folder] = lease.require
    try:
        yield
    finally:
        del write_guards[folder]
        done.set()
        keeper.join()
        lease.give_up()


class _Lease:
    def __init__(self, folder: S3Path) -> None:
        self._folder, self._path = folder, folder / ".lock"
        self._owner = f"{socket.gethostname()} {uuid.uuid4().hex}"
        self._etag, self._renewed, self._lock = "", 0.0, threading.Lock()

    def take(self) -> None:
        if not self._put(IfNoneMatch="*"):
            owner, etag, age = self._holder()
            if age <= LEASE_SECONDS or not self._put(IfMatch=etag):
                raise StoreError(
                    f"Another pcmil command is writing in {self._folder}, from "
                    f"{owner.partition(' ')[0][:80] or 'somewhere'}. Let it end. If it was killed, "
                    f"its lock lapses within {LEASE_SECONDS:.0f} s."
                )
        with suppress(ChangedError):
            self._send(IfNoneMatch="*")  # must fail, since the lease is there
            self._path.unlink()
            raise StorageError(
                f"The server of {self._folder} ignores conditional writes, so it could not keep "
                "two commands apart. Upgrade it, or write to a shared disk."
            )

    def renew(self) -> None:
        with self._lock:
            if not self._put(IfMatch=self._etag):
                raise StoreError(
                    f"This command's lock on {self._folder} lapsed or was removed, and another "
                    "command may be writing there. Run this again when that one has ended."
                )

    def require(self) -> None:
        """After a pause or an outage, learn whether it is still ours before anything is written."""
        if time.time() - self._renewed > LEASE_SECONDS / 2:
            self.renew()

    def give_up(self) -> None:
        with suppress(StorageError, StoreError):  # then it is another's, or it will lapse
            self.renew()
            self._path.unlink()

    def _put(self, **condition: str) -> bool:
        start = time.time()
        try:
            self._etag = self._send(**condition)
        except (ChangedError, FileNotFoundError):
            # A request whose answer was lost is sent again, and then meets its own write.
            owner, etag, age = self._holder()
            if not owner.startswith(self._owner):
                self._renewed = 0
                return False
            self._etag, start = etag, start - age
        self._renewed = start
        return True

    def _send(self, **condition: str) -> str:
        content = f"{self._owner} {uuid.uuid4().hex}"  # so that each renewal has its own ETag
        with self._path.request() as s3:
            return s3.put_object(**self._path.address, Body=content.encode(), **condition)["ETag"]

    def _holder(self) -> tuple[str, str, float]:
        """Who holds it, its ETag, and its age in seconds."""
        with suppress(FileNotFoundError), self._path.request() as s3:
            found = s3.get_object(**self._path.address)
            now = parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"])
            age = (now - found["LastModified"]).total_seconds()
            return found["Body"].read(200).decode(errors="replace"), found["ETag"], age
        return "", "", 0
