"""A laptop, a head and a worker, as they are before the first `ray up`."""

import json
import os
import shlex
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from builders import write_text
from machines import ADDRESSES, CHECKOUT, HOME, SYSTEM_PATH, Machine

CLUSTER = f"{HOME}/lab.yaml"
HUB_TOKEN = "hf_NotARealTokenButEasyToSearchFor"
# On a busy machine, Ray's workers would get next to no time, and its nodes would give up starting.
PATIENT = {"RAY_worker_niceness": "0", "RAY_raylet_start_wait_time_s": "300"}
STORAGE = f"""
import json, signal
from s3_server import seaweedfs
with seaweedfs("{HOME}", "{ADDRESSES["storage"]}") as variables:
    print(json.dumps(variables))
    signal.pause()
"""
SSHD = {
    "HostKey": f"{HOME}/.ssh/host",
    "PidFile": "/run/sshd.pid",
    "PermitRootLogin": "prohibit-password",
    "StrictModes": "no",
    "UsePAM": "no",
}


@dataclass
class Lab:
    laptop: Machine
    head: Machine
    worker: Machine
    shared: Path

    def ray(self, verb, *words):
        return self.laptop.run("ray", verb, CLUSTER, *words, cwd=CHECKOUT)

    def pcmil(self, *words, **options):
        return self.laptop.run("python", "-m", "pcmil", *words, **options)

    def submit(self, *words, **options):
        return self.pcmil("submit", CLUSTER, "--", *words, **options)

    def on_head(self, script, **options):
        return self.head.run(
            "bash", "-c", f". .bashrc; . .pcmil/src/deploy/env.sh; {script}", **options
        )


def with_python(machine):
    """Let it run this checkout, with the tests' own Python and programs."""
    machine.environment["PATH"] = (
        f"{Path(sys.executable).parent}:{os.environ['PATH']}:{SYSTEM_PATH}"
    )
    machine.environment["PYTHONPATH"] = f"{CHECKOUT}:{CHECKOUT / 'tests'}"
    return machine


def start_storage(network):
    """An S3 server on a machine of its own. Return the variables that reach it."""
    server = with_python(network.add("storage")).start("python", "-uc", STORAGE)
    return json.loads(server.stdout.readline())


def make_lab(network, variables):
    """`variables` go in each node's ~/.bashrc, and in the laptop's environment."""
    wheels = ["download", "--quiet", "hatchling", "--dest", network.shared / "wheels"]
    if subprocess.run([sys.executable, "-m", "pip", *wheels], capture_output=True).returncode:
        pytest.skip("hatchling, which builds pcmil on the nodes, cannot be downloaded")
    laptop = with_python(network.add("laptop"))
    laptop.environment |= variables
    _make_key(laptop, "pcmil")
    write_text(laptop.home / ".cache/huggingface/token", HUB_TOKEN)
    config = yaml.safe_load((CHECKOUT / "cluster-lab.yaml").read_text())
    assert config["provider"]["worker_ips"] == [ADDRESSES["worker"]]
    config["auth"]["ssh_user"] = "root"  # the only change
    write_text(laptop.home / "lab.yaml", yaml.safe_dump(config))
    key = (laptop.home / ".ssh/pcmil.pub").read_text()
    head, worker = (_make_node(network.add(name), key, variables) for name in ("head", "worker"))
    return Lab(laptop, head, worker, network.shared)


def _make_key(machine, name):
    (machine.home / ".ssh").mkdir()
    machine.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", f".ssh/{name}")


def _make_node(machine, public_key, variables):
    """There is no package index here, so its environment sees the tests' own packages."""
    folder = machine.home / ".pcmil/venv"
    venv.create(folder, symlinks=True)
    write_text(
        next(folder.glob("lib/*/site-packages")) / "tests.pth", sysconfig.get_path("purelib")
    )
    ray = f"#!{HOME}/.pcmil/venv/bin/python\nfrom ray.scripts.scripts import main\nmain()\n"
    write_text(folder / "bin/ray", ray).chmod(0o755)
    variables = (
        variables
        | PATIENT
        | {
            "PIP_CONFIG_FILE": "/dev/null",
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": "/srv/wheels",
            "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}',
        }
    )
    exports = (f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    write_text(machine.home / ".bashrc", "".join(exports))
    _make_key(machine, "host")
    write_text(machine.home / ".ssh/authorized_keys", public_key)
    options = (f"-o{name}={value}" for name, value in SSHD.items())
    machine.run("sh", "-c", 'exec "$(command -v sshd)" "$@"', "sh", "-f/dev/null", *options)
    return machine
