"""Several machines on one: each has its own network, processes, home and /tmp, and no way out.

The rest of the disk is read-only to them, except for one folder that they may be given to share.
"""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
HOME, SHARED = "/mnt", "/srv"
# Reserved for documentation. cluster-lab.yaml has the head's and the worker's.
ADDRESSES = {"laptop": "192.0.2.2", "storage": "192.0.2.3"}
ADDRESSES |= {"head": "192.0.2.10", "worker": "192.0.2.11"}
KINDS = ("net", "pid", "mnt", "uts", "ipc")
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

BOOT = f"""
    hostname "$1"; ip link set lo up; cd "$2"
    mount --bind home {HOME}; mount --bind passwd /etc/passwd; mount --bind hosts /etc/hosts
    mount --bind ../shared {SHARED}; mount --bind tmp /tmp
    mount -t tmpfs tmpfs /dev/shm; mount -t tmpfs tmpfs /run; mkdir /run/sshd
    mount -o remount,bind,ro /
    cd /; echo booted
    while :; do sleep 1000 & wait; done  # as process 1 it reaps the orphans
"""


def require_namespaces(*programs):
    path = f"{os.environ['PATH']}:{SYSTEM_PATH}"
    if lacking := [
        p
        for p in ("unshare", "nsenter", "ip", "pgrep", *programs)
        if not shutil.which(p, path=path)
    ]:
        pytest.skip(f"needs {', '.join(lacking)}")
    trial = ["unshare", "--net", "--mount", "ip", "link", "add", "name", "lan", "type", "bridge"]
    if os.getuid() or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("needs root, and Linux namespaces with a bridge")
    for place in (CHECKOUT, Path(sys.prefix), Path(sys.base_prefix)):
        if any(place.is_relative_to(hidden) for hidden in ("/tmp", HOME, SHARED)):
            pytest.skip(f"{place} would be hidden by the machines' own folders")


class Machine:
    def __init__(self, pid, folder):
        self.pid, self.home, self.tmp = pid, folder / "home", folder / "tmp"
        self.environment = {"HOME": HOME, "PATH": SYSTEM_PATH, "LANG": "C.UTF-8"}

    def start(self, *words, cwd=HOME, variables=None, **options):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--pid", "--mount", "--uts", "--ipc"]
        return subprocess.Popen(
            [*enter, "env", f"--chdir={cwd}", *map(str, words)],
            env=self.environment | (variables or {}),
            text=True,
            start_new_session=True,
            **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE} | options,
        )

    def run(self, *words, status=0, timeout=900, **options):
        """Return all that it printed."""
        process = self.start(*words, stderr=subprocess.STDOUT, **options)
        said, _ = process.communicate(timeout=timeout)
        assert process.returncode == status, said
        return said


class Network(ExitStack):
    """When it closes, every process on its machines ends."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self.shared, self._seen = folder, folder / "shared", [os.getpid()]
        self.shared.mkdir()

    def __enter__(self):
        script = "ip link add name lan type bridge; ip link set lan up; echo booted; exec cat"
        self._switch = self._spawn("--net", "sh", "-ec", script).pid
        return self

    def add(self, name):
        folder = self._folder / name
        for part in ("home", "tmp"):
            (folder / part).mkdir(parents=True)
        accounts = [f"root:*:0:0::{HOME}:/bin/bash", "sshd:*:99:65534::/run/sshd:/bin/false"]
        (folder / "passwd").write_text("".join(f"{line}\n" for line in accounts))
        hosts = ADDRESSES | {"localhost": "127.0.0.1"}
        (folder / "hosts").write_text("".join(f"{ip} {host}\n" for host, ip in hosts.items()))
        flags = ["--net", "--pid", "--mount", "--uts", "--ipc", "--fork", "--kill-child"]
        keeper = self._spawn(*flags, "--mount-proc", "bash", "-ec", BOOT, "boot", name, folder)
        machine = Machine(int(subprocess.check_output(["pgrep", "-P", str(keeper.pid)])), folder)
        plug = f"ip link add name {name} type veth peer name eth0 netns {machine.pid}"
        script = f"{plug}; ip link set {name} master lan up"
        subprocess.run(["nsenter", f"-t{self._switch}", "-n", "sh", "-ec", script], check=True)
        machine.run("sh", "-ec", f"ip a add {ADDRESSES[name]}/24 dev eth0; ip link set eth0 up")
        self._require_isolated(machine)
        return machine

    def _spawn(self, *words):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self.enter_context(subprocess.Popen(["unshare", *words], text=True, **pipes))
        self.callback(process.kill)
        assert process.stdout.readline() == "booted\n"
        return process

    def _require_isolated(self, machine):
        """`ray stop` ends every Ray process that it can see, so this comes before any Ray."""
        own = set(machine.run("readlink", *(f"/proc/self/ns/{kind}" for kind in KINDS)).split())
        others = {
            str(Path(f"/proc/{p}/ns/{kind}").readlink()) for p in self._seen for kind in KINDS
        }
        assert len(own - others) == len(KINDS)
        assert set(machine.run("ps", "-eo", "comm=").split()) <= {"bash", "sleep", "ps"}
        assert machine.run("find", "/tmp", HOME, "-mindepth", 1) == ""
        assert [line.split()[0] for line in machine.run("ip", "route").splitlines()] == [
            "192.0.2.0/24"
        ]
        self._seen.append(machine.pid)
