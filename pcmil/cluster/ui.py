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
from contextlib import closing, contextmanager, nullcontext, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

from pcmil.cluster.mlflow_setup import configure_mlflow, experiment_name, tracking_uri
from pcmil.errors import PcmilError
from pcmil.reports.console import say

HOST = "127.0.0.1"
_SERVER_ENVIRONMENT = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "PYTHONWARNINGS": "ignore",
}


def show(port: int, browser: bool) -> None:
    """Serve until Ctrl-C. A tracking server has its own pages, which are only opened."""
    uri = tracking_uri()
    is_remote = uri.startswith(("http://", "https://"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that the server ends with us
    with nullcontext() if is_remote else _serving(uri, port) as server:
        address = uri if is_remote else f"http://{HOST}:{port}/#/experiments{_our_page(port)}"
        say(f"MLflow is at {address}" + (" (Ctrl-C stops it)" if server else ""))
        if browser:
            webbrowser.open(address)
        with suppress(KeyboardInterrupt):
            if server and server.wait():
                raise PcmilError("MLflow's server stopped. Its own message is above.")


@contextmanager
def _serving(uri: str, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Yield the server once it answers, and stop it afterwards."""
    database = uri.removeprefix("sqlite:///")
    if database != uri and not Path(database).is_file():
        raise PcmilError(
            f"There is no {database}. Run `pcmil ui` in the folder where the sweep was started, "
            "or set MLFLOW_TRACKING_URI."
        )
    if _answers(port):
        raise PcmilError(f"Port {port} is in use. Choose another with --port.")
    configure_mlflow()
    options = {"backend-store-uri": uri, "host": HOST, "port": port, "workers": 1}
    options["uvicorn-opts"] = "--log-level warning"
    server = subprocess.Popen(
        [sys.executable, "-m", "mlflow", "server", *(f"--{k}={v}" for k, v in options.items())],
        env=os.environ | _SERVER_ENVIRONMENT,
        stdout=subprocess.DEVNULL,
    )
    try:
        while not _answers(port):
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


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
