"""Reach a cluster's head from outside. Its services listen on loopback, so the way in is SSH."""

import logging
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pcmil.cluster.capacity import read_cluster
from pcmil.cluster.session import environment
from pcmil.errors import GET_CLUSTER_EXTRA, PcmilError, reason_for

DASHBOARD_PORT = 8265

_READY = "pcmil-tunnel-is-open"
_SSH_OPTIONS = {
    "StrictHostKeyChecking": "accept-new",
    "ExitOnForwardFailure": "yes",
    "ControlPath": "none",  # a shared connection would keep the port open after we end
    "ConnectTimeout": 20,
    "ServerAliveInterval": 10,
    "LogLevel": "ERROR",
}


@contextmanager
def tunnel(cluster: str, port: int, head_port: int) -> Iterator[subprocess.Popen[str]]:
    """Forward a port of this machine's loopback to one of the head's."""
    host, auth = head_of(cluster)
    options = _SSH_OPTIONS | {"User": auth.get("ssh_user")}
    options["ProxyCommand"] = auth.get("ssh_proxy_command")
    command = ["ssh", "-T", *(f"-o{key}={value}" for key, value in options.items() if value)]
    if key := auth.get("ssh_private_key"):
        command += ["-oIdentitiesOnly=yes", "-i", str(Path(key).expanduser())]
    # `cat` ends when our end of its input closes, so the tunnel cannot outlive us.
    command += [f"-L127.0.0.1:{port}:127.0.0.1:{head_port}", "--", host, f"echo {_READY}; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as ssh:
        try:
            if not any(_READY in line for line in ssh.stdout or ()):
                raise PcmilError(
                    f"SSH did not reach the head of {cluster} at {host}, for the reason above. "
                    f"If it is not up, run `ray up {cluster}`."
                )
            yield ssh
        finally:
            ssh.terminate()


def head_of(cluster: str) -> tuple[str, dict[str, str]]:
    """The head's address, and the `auth` block that logs in to it."""
    config = read_cluster(cluster)
    provider = config.get("provider", {})
    # Ray's own record of a lab's head is in a temporary folder, which a reboot empties.
    if host := provider.get("external_head_ip") or provider.get("head_ip"):
        return host, config.get("auth", {})
    _require_extra()
    from ray.autoscaler import sdk

    try:
        with redirect_stdout(sys.stderr):
            return sdk.get_head_node_ip(config), sdk.bootstrap_config(config)["auth"]
    except Exception as error:  # each cloud has its own
        raise PcmilError(
            f"No head of {cluster} was found ({reason_for(error)[:300]}). Check your cloud "
            f"credentials, or run `ray up {cluster}`."
        ) from error


@contextmanager
def jobs_of(cluster: str) -> Iterator[Any]:
    """Ray's job client for a cluster file, or for the address of a dashboard."""
    _require_extra()
    if cluster.startswith(("http://", "https://")):
        yield jobs_at(cluster)
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # A proxy would be sent the token, and could not reach the tunnel.
    direct = ",".join(["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")])
    mode = read_cluster(cluster).get("auth_mode", "token")
    with (
        environment({"no_proxy": direct, "RAY_AUTH_MODE": mode}),
        tunnel(cluster, port, DASHBOARD_PORT),
    ):
        yield jobs_at(f"http://127.0.0.1:{port}", cluster)


def jobs_at(address: str, name: str = "") -> Any:
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient

    for module in ("ray.dashboard.modules", "ray._private.runtime_env"):
        logging.getLogger(module).propagate = False
        logging.getLogger(module).addHandler(logging.NullHandler())
    try:
        # Either of Ray's address variables would silently win over the argument.
        with environment({"RAY_API_SERVER_ADDRESS": address}):
            return JobSubmissionClient(address)
    except AuthenticationError as error:
        raise PcmilError(
            f"{name or address} refused this machine's token. Copy ~/.ray/auth_token from the "
            "machine that started the cluster, or set RAY_AUTH_TOKEN."
        ) from error
    except (OSError, RuntimeError) as error:
        remedy = f"Start it with `ray up {name}`." if name else "Check the address."
        raise PcmilError(f"Ray does not answer at {name or address}. {remedy}") from error


def _require_extra() -> None:
    if not all(map(find_spec, ("aiohttp_cors", "boto3"))):
        raise PcmilError(f"A cluster needs more packages. {GET_CLUSTER_EXTRA}")
