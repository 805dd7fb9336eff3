"""MLflow's web pages, served to this machine only."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import webbrowser
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

from pcmil.cluster.mlflow_setup import configure_mlflow, experiment_name, tracking_uri
from pcmil.cluster.remote import tunnel
from pcmil.errors import PcmilError
from pcmil.reports.console import say

HOST = "127.0.0.1"
HEAD_PORT = 5000  # as in deploy/env.sh
_SERVER_ENVIRONMENT = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "PYTHONWARNINGS": "ignore",
}


def show(port: int, browser: bool, cluster: str | None = None) -> None:
    """Serve, or tunnel to a cluster's head, until Ctrl-C. A tracking server is only opened."""
    if cluster and cluster.startswith(("http://", "https://")):
        raise PcmilError(f"{cluster} is an address. Open it in a browser, or give a cluster file.")
    uri = tracking_uri()
    if not cluster and uri.startswith(("http://", "https://")):
        _open(uri, browser)
        return
    database = uri.removeprefix("sqlite:///")
    if not cluster and database != uri and not Path(database).is_file():
        raise PcmilError(
            f"There is no {database}. Run `pcmil ui` in the folder where the sweep was started, "
            "or set MLFLOW_TRACKING_URI. For a cluster's runs, give its file."
        )
    if answers(port):
        raise PcmilError(f"Port {port} is in use. Choose another with --port.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that the server ends with us
    with tunnel(cluster, port, HEAD_PORT) if cluster else serving(uri, port) as process:
        try:
            page = _our_page(port)
        except (OSError, ValueError) as error:
            remedy = f"Start it with `ray up {cluster}`." if cluster else "Its message is above."
            raise PcmilError(f"MLflow does not answer. {remedy}") from error
        _open(f"http://{HOST}:{port}/#/experiments{page}", browser, " (Ctrl-C stops it)")
        with suppress(KeyboardInterrupt):
            if process.wait():
                what = "The connection to the cluster" if cluster else "MLflow's server"
                raise PcmilError(f"{what} stopped. Its own message is above.")


def _open(address: str, browser: bool, remark: str = "") -> None:
    say(f"MLflow is at {address}{remark}")
    if browser:
        webbrowser.open(address)


@contextmanager
def serving(uri: str, port: int, artifacts: str | None = None) -> Iterator[subprocess.Popen[bytes]]:
    """Yield the server once it answers, and stop it afterwards."""
    configure_mlflow()
    options = {"backend-store-uri": uri, "host": HOST, "port": port, "workers": 1}
    options["uvicorn-opts"] = "--log-level warning"
    if artifacts:
        options["artifacts-destination"] = artifacts
    server = subprocess.Popen(
        [sys.executable, "-m", "mlflow", "server", *(f"--{k}={v}" for k, v in options.items())],
        env=os.environ | _SERVER_ENVIRONMENT,
        stdout=subprocess.DEVNULL,
    )
    try:
        while not answers(port):
            if server.poll() is not None:
                raise PcmilError("MLflow's server did not start. Its own message is above.")
            time.sleep(0.2)
        yield server
    finally:
        server.terminate()
        server.wait()


def _our_page(port: int) -> str:
    """Our experiment's runs, in the view for model training. MLflow starts on language models."""
    query = urlencode({"experiment_name": experiment_name()})
    with closing(HTTPConnection(HOST, port)) as connection:
        connection.request("GET", f"/api/2.0/mlflow/experiments/get-by-name?{query}")
        found = json.load(connection.getresponse()).get("experiment")
    return f"/{found['experiment_id']}/runs?workflowType=machine_learning" if found else ""


def answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
