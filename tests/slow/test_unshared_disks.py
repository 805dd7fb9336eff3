"""Two Ray nodes. The second has the only (logical) GPU, and cannot see the driver's folder."""

import os
import re
import select
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import ray
from builders import TINY, slide_cohort, write_text
from mlflow import MlflowClient
from s3_server import contents, upload
from test_backbones import feather_state, saved

import pcmil
from pcmil.cluster.session import ray_session
from pcmil.cluster.visibility import on_each_node
from pcmil.errors import StorageError

HIDING = 'mount -t tmpfs none "$0" && cd / && exec "$@"'
NODE = """
import sys, time
from ray._private import node, parameter
joined = node.Node(
    parameter.RayParams(
        gcs_address=sys.argv[1], node_ip_address="127.0.0.1", num_cpus=2, num_gpus=1,
        object_store_memory=500 << 20, node_manager_port=0, min_worker_port=0, max_worker_port=0,
        include_log_monitor=False, dashboard_agent_listen_port=None,
    ),
    head=False,
)
time.sleep(3600)
"""


@contextmanager
def watching(endpoint):
    """A relay to the server. Yield its address, and the slides that were fetched through it."""
    fetched = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            port = int(endpoint.rpartition(":")[2])
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
                other = {server: self.request, self.request: server}
                while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 20):
                    if b"\r\nRange: " not in data:  # a node's check reads a slide's start
                        fetched.extend(re.findall(rb"^GET \S+/(s\d\.tif) ", data))
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{relay.server_address[1]}", fetched
        relay.shutdown()


@contextmanager
def two_nodes(hidden):
    apart = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    apart += ["sh", "-c", HIDING, hidden]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"]).returncode:
        pytest.skip("needs Linux namespaces, and the right to make them")
    with ray_session(gpus=0):
        address = ray.get_runtime_context().gcs_address
        with subprocess.Popen([*apart, sys.executable, "-c", NODE, address]) as node:
            try:
                while len(ray.nodes()) < 2:
                    assert node.poll() is None
                    time.sleep(0.2)
                yield
            finally:
                node.kill()


def test_nodes_that_share_no_disk_refuse_a_path_and_sweep_on_s3(
    bucket, weights, tmp_path, monkeypatch
):
    cohort = slide_cohort(tmp_path / "in")
    upload("in", f"{bucket}/in")
    text = re.sub(r"s\d\.(tif|geojson)", rf"{bucket}/in/\g<0>", cohort.read_text())
    remote = write_text("remote.csv", text)
    sweep = write_text("sweep.yaml", "base: {epochs: 1}\ngrid: {backbone: [abmil, abmil-feather]}")
    options = TINY | {"weights": shutil.copy(weights, tmp_path)}
    feather = saved(feather_state(512), tmp_path / "feather" / "model.safetensors")
    largest = max(path.stat().st_size for path in Path("in").glob("*.tif"))
    monkeypatch.setenv("PCMIL_CACHE_GB", str(1.01 * largest / 1e9))
    monkeypatch.setenv("PCMIL_SCRATCH", str(scratch := tmp_path / "scratch"))
    store, out = f"{bucket}/store", f"{bucket}/run"

    with watching(os.environ["AWS_ENDPOINT_URL"]) as (endpoint, fetched), ExitStack() as stack:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        stack.enter_context(two_nodes(tmp_path))
        for unseen, arguments in (
            ("in/s", (cohort, store, out)),
            ("store", (remote, "store", out)),
            ("run", (remote, store, "run")),
        ):
            words = rf"Node 127\S+ \(\w+\) does not see the {tmp_path / unseen}.* Mount it"
            with pytest.raises(StorageError, match=words):
                pcmil.sweep(sweep, *arguments, **options)
        assert not (contents(store) or contents(out) or any(map(os.path.exists, ("store", "run"))))

        table = pcmil.sweep(sweep, remote, store, out, backbone_weights=feather, **options)

        left = on_each_node(lambda: sorted(p.parent.name for p in scratch.glob("*/*/*/")))

    assert set(table["backbone"]) == {"abmil", "abmil-feather"}
    assert sorted(fetched) == [f"s{n}.tif".encode() for n in range(8)]
    assert sorted(names.count("weights") for names in left.values()) == [0, 2]
    assert all(names.count("slides") <= 1 and "runs" not in names for names in left.values())
    client = MlflowClient(f"sqlite:///{tmp_path / 'mlflow.db'}")
    runs = client.search_runs([client.get_experiment_by_name("pcmil").experiment_id])
    (parent,) = (run for run in runs if run.data.tags.get("pcmil.folder") == out)
    assert len(runs) == 3
    assert len(client.list_artifacts(parent.info.run_id, "best")) == 2
