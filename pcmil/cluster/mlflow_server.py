"""The head's MLflow server. `start` runs `serve` as a Ray job, so that it ends when Ray does.

If ~/.pcmil/mlflow-copy names an s3:// folder, artifacts go there, and so does a copy of the
database, from which a new head starts.
"""

import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

from pcmil.cluster.ui import HEAD_PORT, answers, serving
from pcmil.errors import PcmilError, reason_for
from pcmil.reports.console import complain, say, warn
from pcmil.storage import location, stamp, write_bytes

JOB = "mlflow"
SECONDS_BETWEEN_COPIES = 10


class Copy:
    """A database's copy in lasting storage."""

    def __init__(self, database: Path, folder: str) -> None:
        self._database, self._copy, self._saved = database, location(folder) / database.name, ""

    def restore(self) -> None:
        """A copy that cannot be read is an error, or an empty database would take its place."""
        if not self._database.exists() and self._copy.is_file():
            write_bytes(self._database, self._copy.read_bytes())

    def save(self) -> None:
        if (now := stamp([self._database])) == self._saved:
            return
        try:
            with closing(sqlite3.connect(self._database)) as live:
                live.execute("begin")  # so that the server cannot write meanwhile
                live.execute("select count(*) from sqlite_master").fetchall()
                content = live.serialize()
            write_bytes(self._copy, content)
            self._saved = now
        except (PcmilError, OSError, sqlite3.Error) as error:  # the next round tries again
            warn(f"{self._copy} could not be written. {reason_for(error)}")


def serve() -> None:
    home = Path.home() / ".pcmil"
    database, setting = home / "mlflow" / "mlflow.db", home / "mlflow-copy"
    database.parent.mkdir(parents=True, exist_ok=True)
    remote = setting.read_text().strip().rstrip("/") if setting.exists() else ""
    if copy := Copy(database, remote) if remote else None:
        copy.restore()
    artifacts = f"{remote or database.parent}/artifacts"
    with serving(f"sqlite:///{database}", HEAD_PORT, artifacts) as server:
        while server.poll() is None:
            if copy:
                copy.save()
            time.sleep(SECONDS_BETWEEN_COPIES)
    raise PcmilError("MLflow's server stopped. Its own message is above.")


def start() -> None:
    from pcmil.cluster.remote import DASHBOARD_PORT, jobs_at

    if answers(HEAD_PORT):
        raise PcmilError(f"MLflow needs the head's port {HEAD_PORT}. Stop what listens there.")
    jobs = jobs_at(f"http://127.0.0.1:{DASHBOARD_PORT}")
    jobs.submit_job(entrypoint="python -P -m pcmil.cluster.mlflow_server serve", submission_id=JOB)
    while not answers(HEAD_PORT):
        if (job := jobs.get_job_info(JOB)).status.is_terminal():
            raise PcmilError(f"MLflow did not start. {job.message}")
        time.sleep(1)
    say("MLflow is up. `pcmil ui CLUSTER.yaml` opens it.")


if __name__ == "__main__":
    try:
        {"start": start, "serve": serve}[sys.argv[1]]()
    except PcmilError as refusal:
        complain(str(refusal))
        sys.exit(1)
