"""Submit, follow, list and stop pcmil's jobs, through Ray Jobs."""

import asyncio
import os
import secrets
import shlex
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pcmil.cluster.packing import Package
from pcmil.cluster.remote import jobs_of
from pcmil.errors import PcmilError, listing, reason_for
from pcmil.reports.console import complain, say

INTERRUPTED = 130

_COMMAND = "pcmil.command"  # the key, in a job's metadata, that marks it as ours
# Stopped as by Ctrl-C, a command gives up its locks, and can be submitted again at once.
_STOPPING = {"RAY_JOB_STOP_SIGNAL": "SIGINT", "RAY_JOB_STOP_WAIT_TIME_S": "20"}
_PASSED_ON = ("MLFLOW_EXPERIMENT_NAME",)


def submit(cluster: str, package: Package, wait: bool) -> int:
    """Return the job's exit status, or 0 at once if it is not waited for."""
    job = f"{package.words[0]}-{time.strftime('%m%d-%H%M')}-{secrets.token_hex(2)}"
    variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    with jobs_of(cluster) as client, tempfile.TemporaryDirectory() as scratch:
        archive = package.write(Path(scratch, "job.zip"))
        with _leaving(cluster, job):
            # The arguments travel in the archive, so that no shell ever reads them.
            client.submit_job(
                entrypoint="python -P -m pcmil.cluster.arrival",
                submission_id=job,
                runtime_env={"working_dir": str(archive), "env_vars": _STOPPING | variables},
                metadata={_COMMAND: shlex.join(package.words)},
            )
            if not wait:
                print(job)
                say(_ways_back(cluster, job))
                return 0
            say(f"Submitted {job}. Ctrl-C leaves it running.")
            return _stream(client, job)
    return INTERRUPTED


def follow(cluster: str, job: str | None) -> int:
    """Print a job's log from its start, by default the latest's, and return its exit status."""
    with jobs_of(cluster) as client:
        job = _find(client, job)
        with _leaving(cluster, job):
            return _stream(client, job)
    return INTERRUPTED


def stop(cluster: str, job: str) -> None:
    with jobs_of(cluster) as client:
        if not client.stop_job(_find(client, job)):
            say(f"{job} had already ended.")
            return
        while not client.get_job_status(job).is_terminal():
            time.sleep(0.5)
    say(f"Stopped {job}. What it finished is saved, and submitting it again does the rest.")


def describe(cluster: str) -> list[str]:
    with jobs_of(cluster) as client:
        return [
            f"{job.submission_id:26}{job.status.value.lower():11}{job.metadata[_COMMAND]}"
            for job in _ours(client)
        ]


def _ours(client: Any) -> list[Any]:
    jobs = [job for job in client.list_jobs() if job.submission_id and _COMMAND in job.metadata]
    return sorted(jobs, key=lambda job: job.start_time)


def _find(client: Any, job: str | None) -> str:
    names = [each.submission_id for each in reversed(_ours(client))]
    if not names:
        raise PcmilError("This cluster has had no pcmil job since it was started.")
    if job and job not in names:
        raise PcmilError(f"This cluster has no job {job}. Its latest are {listing(names)}.")
    return job or names[0]


def _stream(client: Any, job: str) -> int:
    async def copy_log() -> None:
        async for text in client.tail_job_logs(job):
            print(text, end="", flush=True)

    asyncio.run(copy_log())
    info = client.get_job_info(job)
    if not info.status.is_terminal():
        raise ConnectionError("the log ended early")
    if (status := info.driver_exit_code) is None:
        complain(f"{job} {info.status.value.lower()}. {info.message or ''}")
        return 1
    if status < 0:
        complain(f"{job} was killed by signal {-status}, perhaps for lack of memory.")
    return status if status >= 0 else 128 - status


@contextmanager
def _leaving(cluster: str, job: str) -> Iterator[None]:
    """Whatever ends our side of it, the job goes on, and the user is told how to find it."""
    from aiohttp import ClientError

    try:
        yield
    except KeyboardInterrupt:
        say(f"\n{job} has not been stopped. {_ways_back(cluster, job)}")
    except (OSError, RuntimeError, ClientError) as error:
        raise PcmilError(
            f"Contact with the cluster was lost ({reason_for(error)[:300]}). If {job} was running, "
            f"it still is. {_ways_back(cluster, job)}"
        ) from error


def _ways_back(cluster: str, job: str) -> str:
    where = shlex.join([cluster, job])
    return f"To follow or stop it:\n  pcmil follow {where}\n  pcmil stop {where}"
