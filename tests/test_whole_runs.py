"""The installed command, from slides to the table: cut off from the network, and the demo."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path

import pandas as pd
import pytest
from builders import command, run_pcmil, slide_cohort, write_text

SWEEP = "base: {epochs: 6}\ngrid: {alpha: [slide-only, 50/0/0/50], seed: [0, 1, 2]}"
LAN_ADDRESS = "192.0.2.1"  # reserved for documentation, and only inside our own namespace
NETWORK = (
    "ip link set lo up; ip link add lan type veth peer name other; ip link set other up; "
    f"ip address add {LAN_ADDRESS}/24 dev lan; ip link set lan up"
)
NAMESPACE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
NAMESPACE += ["--map-root-user"] if os.getuid() else []


@pytest.fixture(scope="module")
def arguments(tmp_path_factory, weights):
    folder = tmp_path_factory.mktemp("cohort")
    files = [write_text(folder / "sweep.yaml", SWEEP), slide_cohort(folder), "store", "out"]
    return ["sweep", *files, "--encoder", "resnet18", "--weights", weights, "--input-px", 96]


def isolated(script, **environment):
    """Run a shell script with a LAN interface but no way out, and a user's plain environment."""
    if not all(map(shutil.which, ("unshare", "ip", "strace"))):
        pytest.skip("needs Linux's unshare, ip and strace")
    if subprocess.run([*NAMESPACE, "sh", "-ec", NETWORK], capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made here")
    # MLflow stays quiet by itself under CI or pytest, which would hide a missing opt-out.
    plain = {"PATH": os.environ["PATH"], "HOME": str(Path.cwd()), "LANG": "C.UTF-8", **environment}
    # These choose the kernels, and so the last digits of the runs that are compared.
    plain |= {name: value for name, value in os.environ.items() if name.startswith("OPENBLAS_")}
    outcome = subprocess.run(
        [*NAMESPACE, "sh", "-ec", f"{NETWORK}\n{script}"],
        env=plain,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert outcome.returncode == 0, outcome.stderr
    return outcome


def addresses_used(words):
    """By call, every IP address that the command or its children bound or tried to reach."""
    trace = "strace -f --seccomp-bpf -qq -e trace=bind,connect,sendto,sendmsg,sendmmsg -s0 -o trace"
    isolated(f"{trace} {shlex.join(words)}")
    pattern = r'(bind|connect|send)\w*\(.*?(?:inet_addr\(|AF_INET6, )"([^"]+)".*'
    calls = re.findall(pattern, Path("trace").read_text(errors="replace"))
    parsed = [(call, ip_address(text)) for call, text in calls]
    return {(call, getattr(ip, "ipv4_mapped", None) or ip) for call, ip in parsed}


def outputs(folder):
    """All that a user would look at, less run.json, which names its own folders."""
    files = [path for top in ("store", "out") for path in sorted((folder / top).rglob("*"))]
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in files
        if path.is_file()
        and path.name not in ("run.json", ".lock", ".mirrored")
        and ".checked" not in path.parts
    }


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, arguments):
    folder = tmp_path_factory.mktemp("unbroken")
    outcome = run_pcmil(*arguments, cwd=folder)
    assert outcome.returncode == 0, outcome.stderr
    assert sum("tables/" not in name for name in outputs(folder)) == 2 * 8 + 1 + 4 * 6 + 7
    assert {"out/report.html", "out/tables/intervals.csv"} <= outputs(folder).keys()
    return outputs(folder)


def test_the_recorder_sees_a_program_that_uses_the_lan():
    program = (
        "import socket; server = socket.create_server(('0.0.0.0', 7000)); "
        f"socket.create_connection(('{LAN_ADDRESS}', 7000))"
    )
    expected = {("bind", ip_address("0.0.0.0")), ("connect", ip_address(LAN_ADDRESS))}
    assert addresses_used([sys.executable, "-c", program]) == expected


def test_embedded_mode_listens_on_and_reaches_for_loopback_only(arguments):
    used = addresses_used(command(*arguments))
    assert {call for call, _ in used} >= {"bind", "connect"}
    assert [(call, ip) for call, ip in used if not ip.is_loopback] == []
    assert Path("mlflow.db").exists()
    assert Path("out/results.csv").exists()


@pytest.mark.slow
def test_ray_address_and_a_tracking_server_are_used_when_set(arguments, unbroken):
    # Without this file and these variables, a head that is started by hand calls out.
    write_text("ray_bootstrap_config.yaml", "{}")
    ray = shlex.quote(str(Path(sys.executable).with_name("ray")))
    script = f"""
        mkdir server; touch server/mlflow.db
        (cd server; {shlex.join(command("ui", "--port", 5001, "--no-browser"))} 2> log) &
        mount -t tmpfs tmpfs /dev/shm
        {ray} start --head --port 6390 --include-dashboard false --temp-dir /dev/shm/ray
        until grep -q "MLflow is at" server/log; do sleep 0.2; done
        export RAY_ADDRESS=127.0.0.1:6390 MLFLOW_TRACKING_URI=http://127.0.0.1:5001
        {shlex.join(command(*arguments))}
        ls /dev/shm/ray/session_latest/logs > logs
    """
    isolated(
        script,
        RAY_AUTH_TOKEN="test-token",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
    )
    assert re.search(r"worker-\w+-01000000-", Path("logs").read_text())  # the head's first job
    assert outputs(Path.cwd()) == unbroken
    assert not Path("mlflow.db").exists()
    assert len(list(Path("server").rglob("results.csv"))) == 1


def test_the_demo_reaches_the_table_and_says_that_it_is_synthetic(hub_weights):
    hub_weights("resnet18")
    outcome = run_pcmil("demo")
    assert outcome.returncode == 0, outcome.stderr
    assert "synthetic" in outcome.stdout
    assert "60/24/8/8" in outcome.stdout
    results = pd.read_csv("pcmil-demo/runs/synthetic-demo/results.csv")
    assert results["value"].notna().all()
    assert results.query("split == 'test' and metric == 'auc'")["value"].mean() > 0.8
    predicted = pd.read_csv("pcmil-demo/maps/predictions.csv")
    assert (predicted["decision"] == predicted["label"]).tolist() == [True] * 8
    assert len(list(Path("pcmil-demo/maps").glob("*.png"))) == 8
