"""Models in MLflow: fetching one, registering one, and serving it through `mlflow.pyfunc`."""

import re
import tempfile
from contextlib import suppress
from importlib.metadata import requires
from pathlib import Path
from typing import Any

import pandas as pd

from pcmil.cluster.mlflow_setup import configure_mlflow, database_file, tracking_uri
from pcmil.errors import PcmilError, StoreError, reason_for
from pcmil.mil.model_files import RECORD_FILE, WEIGHTS_FILE
from pcmil.storage import PathLike, location, sha256_of

_IN_MLFLOW = re.compile(r"(?:runs:/)?(?P<run>[0-9a-f]{32})(?:/best)?/?|models:/.+")


def is_in_mlflow(model: PathLike) -> bool:
    return bool(_IN_MLFLOW.fullmatch(str(model))) and not Path(model).exists()


def fetch_model(name: str, into: Path) -> Path:
    """Only weights and JSON are read from what is fetched, so no code of it runs."""
    (mlflow, client), match = _connect(), _IN_MLFLOW.fullmatch(name)
    try:
        if not (match and (run_id := match["run"])):
            uris = dict.fromkeys(("tracking_uri", "registry_uri"), client.tracking_uri)
            return Path(
                mlflow.artifacts.download_artifacts(name, dst_path=into, **uris), "data/model"
            )
        tags = client.get_run(run_id).data.tags
        if "pcmil.trial" not in tags:
            return Path(client.download_artifacts(run_id, "best", str(into)))
        # MLflow holds the best model only. The others are in the run folder.
        folder = client.get_run(tags["mlflow.parentRunId"]).data.tags["pcmil.folder"]
        return location(folder) / "trials" / tags["pcmil.trial"]
    except (mlflow.MlflowException, OSError) as error:
        raise StoreError(
            f"MLflow has no pcmil model at {name} ({reason_for(error)[:200]}). Check the name, "
            "and MLFLOW_TRACKING_URI."
        ) from error


def register_model(folder: Path, run_id: str, name: str) -> str:
    """Log the model under a run, with a copy of pcmil, and return its `models:/` address."""
    mlflow, client = _connect()
    needs = [each for each in requires("pcmil") or () if "extra ==" not in each]
    with tempfile.TemporaryDirectory() as scratch:
        data, saved = Path(scratch, "model"), Path(scratch, "pyfunc")
        data.mkdir()
        for file in (WEIGHTS_FILE, RECORD_FILE):
            (data / file).write_bytes((folder / file).read_bytes())
        try:
            mlflow.pyfunc.save_model(
                saved,
                loader_module=__name__,
                data_path=str(data),
                code_paths=[str(Path(__file__).parents[1])],
                pip_requirements=needs,
            )
            # Under its own name, so that an earlier version keeps its files.
            place = f"registered/{sha256_of([data / RECORD_FILE])[:16]}"
            client.log_artifacts(run_id, str(saved), place)
            with suppress(mlflow.MlflowException):  # it exists, or the next call says what is wrong
                client.create_registered_model(name)
            source = f"{client.get_run(run_id).info.artifact_uri}/{place}"
            version = client.create_model_version(name, source, run_id).version
        except mlflow.MlflowException as error:
            raise PcmilError(f"MLflow did not register {name!r}: {error.message[:300]}") from error
    return f"models:/{name}/{version}"


class _Served:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Takes paths as `pcmil.predict` does: one, a list, or a DataFrame's `path` column."""
        import pcmil

        is_table = isinstance(model_input, pd.DataFrame)
        return pcmil.predict(self._folder, list(model_input["path"]) if is_table else model_input)


def _load_pyfunc(path: str) -> _Served:
    """MLflow calls this, by its name."""
    return _Served(path)


def _connect() -> tuple[Any, Any]:
    configure_mlflow()
    uri = tracking_uri()
    if (database := database_file()) and not database.exists():
        raise StoreError(f"There is no MLflow database at {uri}. Set MLFLOW_TRACKING_URI.")
    import mlflow

    return mlflow, mlflow.MlflowClient(uri, uri)
