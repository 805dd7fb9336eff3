"""The Ray Data graph of `predict`: actors load the models once, then score and draw slides."""

import json
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path

import ray.data

from pcmil.cluster.capacity import nodes
from pcmil.cluster.extraction import Batch, configure_data, cpu_actors, rows_of
from pcmil.cluster.session import worker_device
from pcmil.errors import reason_for
from pcmil.features.attempts import attempt
from pcmil.storage import remove_tree
from pcmil.workflows.prediction import Predictor, Request
from pcmil.workflows.prediction_folder import Row

WORKER_GB = 1.5
GB_A_MILLION_VALUES = 0.02  # of a slide's features, with the backbone that needs most


def predict_on_ray(
    predictor: Predictor, models: Sequence[Path], requests: Sequence[Request]
) -> Iterator[tuple[str, Row, str]]:
    """On CPUs even where there are GPUs, since drawing a slide takes longer than scoring it."""
    configure_data()
    attempts = predictor.folder.path / ".attempts"
    remove_tree(attempts)
    attempts.mkdir()
    largest = max(request.info.tiles * request.info.recipe.width for request in requests)
    actor_gb = WORKER_GB + GB_A_MILLION_VALUES * largest / 1e6
    actors, threads = cpu_actors(nodes(for_gpus=False), actor_gb)
    items = [{"request": pickle.dumps(request)} for request in requests]
    dataset = ray.data.from_items(items, override_num_blocks=len(items)).map(
        _PredictSlides,
        fn_constructor_args=(predictor, models, threads, attempts),
        compute=ray.data.ActorPoolStrategy(size=min(actors, len(items))),
        num_cpus=threads,
    )
    for row in rows_of(dataset):
        yield row["slide_id"], json.loads(row["row"]), row["error"]
    remove_tree(attempts)


class _PredictSlides:
    def __init__(
        self, predictor: Predictor, models: Sequence[Path], threads: int, attempts: Path
    ) -> None:
        self._predictor, self._attempts = predictor, attempts
        self._models = predictor.load(models, worker_device(threads))

    def __call__(self, item: Batch) -> Batch:
        request = pickle.loads(item["request"])
        try:
            with attempt(self._attempts, request.slide.slide_id, "predict"):
                row, error = self._predictor.run(request, self._models), ""
        except Exception as failure:
            row, error = {}, reason_for(failure)
        return {"slide_id": request.slide.slide_id, "row": json.dumps(row), "error": error}
