"""Using a trained model."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from pcmil.cluster.gathering import Embedding, gather_features
from pcmil.cluster.predict_job import predict_slides
from pcmil.cluster.registry import fetch_model, is_in_mlflow, register_model
from pcmil.cluster.session import local_device
from pcmil.errors import CohortError, IncompleteError, SettingsError, listing
from pcmil.features.store import Store
from pcmil.reports.console import warn
from pcmil.reports.maps.slide_map import MapSettings
from pcmil.storage import PathLike, exclusive, location
from pcmil.workflows.model_choice import Chosen
from pcmil.workflows.prediction_folder import PredictionFolder
from pcmil.workflows.prediction_inputs import Input, read_inputs
from pcmil.workflows.scouting import Scout

if TYPE_CHECKING:
    from pcmil.mil.model import Model


def predict(
    model: "Model | PathLike | Sequence[Model | PathLike]",
    slides: Input | Sequence[Input],
    out: PathLike | None = None,
    *,
    ensemble: bool = False,
    split: str | None = None,
    mpp: float | None = None,
    fast: bool = False,
    maps: bool = True,
    context: str = "2mm",
    threshold: float = 0.9,
    weights: PathLike | None = None,
    trust_remote_code: bool = False,
) -> pd.DataFrame:
    """One row a slide. With `out`, also write regions, attention and maps there, and resume.

    `model` is a model, its folder, a run folder or an MLflow address; several are averaged, as are
    a run's winning seeds and folds with `ensemble`. `slides` are files, folders, cohorts or stores.
    With `fast`, only the regions that the model's `scout` doubts at 5x are embedded at 20x.
    """
    drawing = MapSettings.parse({"context": context, "threshold": threshold}, "predict")
    with ExitStack() as stack:
        chosen = Chosen.of([_folder_of(each, stack) for each in _listed(model)], ensemble)
        scout = Scout.of(chosen) if fast else None
        folder = PredictionFolder(location(out or _scratch(stack)))
        inputs = read_inputs(_listed(slides), folder.path, split, chosen.splits, mpp)
        embedding = _embedding(folder.path, weights, trust_remote_code)
        wanted = drawing if maps and out else None
        return predict_slides(chosen, inputs, folder, embedding, wanted, scout)


def compare(
    models: "Model | PathLike | Sequence[Model | PathLike]",
    slides: Input | Sequence[Input],
    out: PathLike,
    *,
    outlines: PathLike | None = None,
    ensemble: bool = False,
    split: str | None = None,
    context: str = "2mm",
    threshold: float = 0.9,
    weights: PathLike | None = None,
    trust_remote_code: bool = False,
) -> pd.DataFrame:
    """Draw models side by side, and return their agreement with exhaustive outlines by context.

    One run folder stands for its best slide-only model and its best regional one.
    """
    from pcmil.workflows import comparison

    drawing = MapSettings.parse({"context": context, "threshold": threshold}, "compare")
    with ExitStack() as stack:
        folders, out = [_folder_of(each, stack) for each in _listed(models)], location(out)
        if len(folders) == 1 and (folders[0] / "run.json").exists():
            chosen = comparison.slide_only_and_winner(folders[0], ensemble)
        else:
            chosen = [Chosen.of([folder], ensemble) for folder in folders]
        for each in chosen:
            chosen[0].require_recipe(each.recipe, each.folders[0])
            if len(each.task.contexts) == 1:
                raise SettingsError(
                    f"{each.folders[0]} scores no regions, so it cannot be compared."
                )
        inputs = read_inputs(_listed(slides), out, split, chosen[0].splits)
        outlined = comparison.with_outlines(inputs.slides, location(outlines) if outlines else None)
        stack.enter_context(exclusive(out))
        comparison.require_ours(out, outlined)
        embedding = _embedding(out, weights, trust_remote_code)
        found, failures = gather_features(
            chosen[0], replace(inputs, slides=outlined), embedding, stack
        )
        if failures:
            raise IncompleteError.of_slides(failures, len(outlined))
        seen = [
            r.slide.slide_id for r in found if any(c.seen(r.slide, r.info.identity) for c in chosen)
        ]
        if len(seen) == len(found):
            raise CohortError(
                "The models learnt from all of these slides or patients. Give others."
            )
        if seen:
            warn(f"Left out, since a model learnt from them or their patients: {listing(seen)}.")
        unseen = [request for request in found if request.slide.slide_id not in seen]
        return comparison.compare_models(chosen, unseen, out, drawing, local_device)


def register(out: PathLike, name: str) -> str:
    """Register a run folder's best model in MLflow. Return its address, for `mlflow.pyfunc`."""
    from pcmil.cluster.tracking import Mirror
    from pcmil.workflows.report import refresh_report
    from pcmil.workflows.results import Results
    from pcmil.workflows.run_folder import RunFolder

    results = Results(RunFolder(out))
    mirror = Mirror(results.folder)
    mirror.log_results(results, refresh_report(results))
    return register_model(results.folder.trials / results.winner.id, mirror.run_id, name)


def _listed(given: Any) -> list[Any]:
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if not listed:
        raise SettingsError("A list of models or slides is empty. Give at least one.")
    return listed


def _scratch(stack: ExitStack) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory()))


def _folder_of(model: Any, stack: ExitStack) -> Path:
    if hasattr(model, "save"):
        model.save(folder := _scratch(stack))
        return folder
    return fetch_model(model, _scratch(stack)) if is_in_mlflow(model) else location(model)


def _embedding(out: Path, weights: PathLike | None, trust_remote_code: bool) -> Embedding:
    path = location(weights, follow_link=False) if weights else None
    return Embedding(Store(out / "predicted-features"), path, trust_remote_code)
