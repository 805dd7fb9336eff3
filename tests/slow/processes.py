"""A running command, and the processes that it started. No other process is ever signalled."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

import pytest

PATIENCE_SECONDS = 600
# Parts of the titles of Ray's processes.
EMBEDDER, TRAINER, RAYLET = "_EmbedChunks", "ray::ImplicitFunc", "raylet/raylet\0"


def wait_until(is_met, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := is_met()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def files(pattern):
    with suppress(FileNotFoundError):  # a folder went while it was listed
        return set(Path().glob(pattern))
    return files(pattern)


def family_of(leader):
    """The titles of the live processes in its session, or below one that is, by their ids."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, parent, _, session = (folder / "stat").read_text().rpartition(")")[2].split()[:4]
            if state != "Z":
                found[int(folder.name)] = (
                    int(parent),
                    int(session),
                    (folder / "cmdline").read_text(),
                )
    family = [pid for pid, (_, session, _) in found.items() if session == leader]
    for member in family:
        family += [p for p, (parent, *_) in found.items() if parent == member and p not in family]
    return {pid: found[pid][2] for pid in family}


def kill(pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


class Running:
    def __init__(self, words, **variables):
        if not Path("/proc/self/stat").exists():
            pytest.skip("needs Linux's /proc")
        self._log = TemporaryFile("a+")  # noqa: SIM115 (closed on exit)
        self._process = subprocess.Popen(
            words,
            env=os.environ | variables,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill(family_of(self.pid))
        self._process.wait()
        self._log.close()

    @property
    def said(self):
        self._log.seek(0)
        return self._log.read()

    def until(self, is_met):
        def check():
            assert self._process.poll() is None, f"it ended too soon:\n{self.said}"
            return is_met()

        return wait_until(check, "the command to get that far")

    def titled(self, part):
        """The ids of its processes with `part` in their titles, once there is one."""
        return self.until(lambda: [p for p, title in family_of(self.pid).items() if part in title])

    def ends_with(self, status):
        assert self._process.wait(PATIENCE_SECONDS) == status, self.said

    def leaves_no_process(self):
        self._process.wait(PATIENCE_SECONDS)
        wait_until(lambda: not family_of(self.pid), "its processes to end")
