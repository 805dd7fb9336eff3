"""A real S3-compatible server for tests: SeaweedFS, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import pytest

KEYS = {"AWS_ACCESS_KEY_ID": "pcmil-writer", "AWS_SECRET_ACCESS_KEY": "dummy-secret-1"}
READ_ONLY_KEYS = {"AWS_ACCESS_KEY_ID": "pcmil-reader", "AWS_SECRET_ACCESS_KEY": "dummy-secret-2"}
START_SECONDS = 90


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def client_for(environment):
    return _client(
        *(environment[name] for name in (*KEYS, "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL"))
    )


@cache
def _client(key, secret, region, endpoint):
    import boto3
    from botocore.config import Config

    return boto3.Session(key, secret, region_name=region).client(
        "s3",
        endpoint_url=endpoint,
        config=Config(retries={"total_max_attempts": 1}, read_timeout=60),
    )


@contextmanager
def seaweedfs(folder, host="127.0.0.1"):
    """Run a server that keeps its data in `folder`. Yield the variables that clients need."""
    folder = Path(folder)
    identities = [
        {
            "name": keys["AWS_ACCESS_KEY_ID"],
            "credentials": [dict(zip(("accessKey", "secretKey"), keys.values(), strict=True))],
            "actions": actions,
        }
        for keys, actions in (
            (KEYS, ["Admin", "Read", "Write", "List"]),
            (READ_ONLY_KEYS, ["Read", "List"]),
        )
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    options = dict(zip(names, free_ports(len(names)), strict=True)) | {
        "dir": folder,
        "ip": host,
        "ip.bind": host,
        "master.telemetry": "false",
        "master.peers": "none",  # spares an election
        "volume.max": 1000,
        "volume.minFreeSpace": "0",
        "filer.localSocket": "filer.sock",
        "s3.localSocket": "s3.sock",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
    }
    environment = KEYS | {
        "AWS_ENDPOINT_URL": f"http://{host}:{options['s3.port']}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    command = ["weed", "server", "-s3", *(f"-{key}={value}" for key, value in options.items())]
    with (folder / "log").open("w") as log:
        own = {"PATH": os.environ["PATH"], "HOME": str(folder)}
        own["WEED_MASTER_VOLUME_GROWTH_COPY_1"] = "1"  # a second volume takes it 15 s
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=own)
    try:
        _wait_until_writable(client_for(environment), server, folder / "log")
        yield environment
    finally:
        server.kill()
        server.wait()
        for part in ("s3", "master", "volume", "filer"):  # no option moves these
            port = options[f"{part}.port.grpc"]
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)


def _wait_until_writable(client, server, log):
    from botocore.exceptions import BotoCoreError, ClientError

    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            if not client.list_buckets().get("Buckets"):
                client.create_bucket(Bucket="tests")
            client.put_object(Bucket="tests", Key="ready", Body=b"ready")
            return
        except (BotoCoreError, ClientError):
            time.sleep(0.1)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The server's variables. They replace the developer's own until the tests end."""
    pytest.importorskip("boto3")
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's `weed` is not on PATH (conda-forge has seaweedfs)")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("PCMIL_SCRATCH", str(tmp_path_factory.mktemp("scratch")))
        patch.delenv("PCMIL_CACHE_GB", raising=False)
        with seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as environment:
            for name, value in environment.items():
                patch.setenv(name, value)
            yield environment


@pytest.fixture
def bucket(s3_server):
    """The URI of an empty folder on the server."""
    return f"s3://tests/{uuid.uuid4().hex[:8]}"


def upload(folder, uri):
    """Copy a folder's files with boto3 alone, as a user's own tools would."""
    client, (name, _, prefix) = client_for(os.environ), uri.removeprefix("s3://").partition("/")
    for path in Path(folder).rglob("*"):
        if path.is_file():
            key = f"{prefix}/{path.relative_to(folder)}"
            client.put_object(Bucket=name, Key=key, Body=path.read_bytes())


def contents(uri):
    """Every object under `uri`, by its name from there."""
    client, (name, _, prefix) = client_for(os.environ), uri.removeprefix("s3://").partition("/")
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=name, Prefix=f"{prefix}/")
    return {
        key.removeprefix(f"{prefix}/"): client.get_object(Bucket=name, Key=key)["Body"].read()
        for key in pages.search("Contents[].Key")
        if key and not key.endswith("/")
    }
