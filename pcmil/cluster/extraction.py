"""The Ray Data graphs of `extract`: plan every slide, then embed every chunk.

With GPUs, CPU tasks decode and GPU actors embed. Without, each actor does both on its own core,
since a core kept for decoding would be idle nearly all the time. Errors travel as rows: one that
was raised would end the whole graph.
"""

import logging
import math
import pickle
import shutil
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import ray.data

from pcmil.cluster.capacity import Node, nodes, require
from pcmil.cluster.session import worker_device
from pcmil.cohort.entry import Slide
from pcmil.errors import PcmilError, reason_for
from pcmil.features.attempts import attempt
from pcmil.features.recipe import Recipe
from pcmil.features.staging import Stage, staging_folder
from pcmil.features.weights import encoder_of
from pcmil.reports.console import progress
from pcmil.workflows.extraction import CHUNK_TILES, CHUNKS_AT_ONCE, ChunkReader, Ledger, plan_slide

WORKER_GB = 1.0  # beside the encoder's weights
CHUNKS_A_GRAPH = 20_000  # each is an object that the driver holds until its graph ends

Batch = dict[str, Any]


def run_extraction(
    slides: Sequence[Slide],
    recipe: Recipe,
    weights: Path | None,
    ledger: Ledger,
    trust_remote_code: bool,
) -> None:
    configure_data()
    attempts = staging_folder(ledger.store) / "attempts"
    shutil.rmtree(attempts, ignore_errors=True)  # a killed run's tallies are no crashes
    attempts.mkdir(parents=True)
    has_gpus = any(node.gpus for node in nodes())
    if has_gpus:  # first, since its CPUs can find the tissue too
        require("Embedding", gpus=1)
    require("Reading slides", cpus=1)
    _plan(slides, recipe, CHUNK_TILES["cuda" if has_gpus else "cpu"], ledger, attempts)
    chunks: list[Batch] = [
        {"stage": str(stage.folder), "chunk": chunk, "count": count}
        for stage, chunk, count in ledger.chunks_to_do()
    ]
    with progress("Embedding", sum(row["count"] for row in chunks), "tiles") as advance:
        for start in range(0, len(chunks), CHUNKS_A_GRAPH):
            part = chunks[start : start + CHUNKS_A_GRAPH]
            for row in rows_of(_embedding(part, recipe, weights, trust_remote_code, attempts)):
                ledger.chunk_done(Stage(Path(row["stage"])), row["chunk"], row["error"])
                advance(row["count"])
    shutil.rmtree(attempts)


def _embedding(
    chunks: list[Batch],
    recipe: Recipe,
    weights: Path | None,
    trust_remote_code: bool,
    attempts: Path,
) -> ray.data.Dataset:
    machines = nodes()
    dataset = ray.data.from_items(chunks, override_num_blocks=len(chunks))
    if gpus := sum(node.gpus for node in machines):
        dataset = dataset.map_batches(_decode, fn_args=(attempts,), batch_size=None, num_cpus=1)
        # The actors take no CPU, so that the decoding tasks can never be starved of one.
        actors, threads, resources = gpus, 1, {"num_gpus": 1, "num_cpus": 0}
    else:
        weights_gb = 4 * encoder_of(recipe).million_parameters / 1000
        actors, threads = cpu_actors(machines, weights_gb + WORKER_GB)
        resources = {"num_cpus": threads}
    actors, at_once = min(actors, len(chunks)), CHUNKS_AT_ONCE["cuda" if gpus else "cpu"]
    tiles_each = sum(row["count"] for row in chunks) // actors
    return dataset.map_batches(
        _EmbedChunks,
        fn_constructor_args=(recipe, weights, trust_remote_code, threads, tiles_each),
        fn_args=(attempts,),
        compute=ray.data.ActorPoolStrategy(
            size=actors,  # those that wait for a node make the autoscaler start one
            max_tasks_in_flight_per_actor=2 * at_once,
            max_concurrent_calls_per_actor=at_once,
            enable_true_multi_threading=at_once > 1,
        ),
        batch_size=1,
        **resources,
    )


def cpu_actors(machines: Sequence[Node], actor_gb: float) -> tuple[int, int]:
    """How many actors, of how many threads: one a core, unless memory allows fewer."""
    machines = [node for node in machines if node.cpus]
    if not machines:
        raise PcmilError("No node of this Ray cluster offers a CPU. Start a worker first.")
    threads = max(math.ceil(node.cpus / max(node.memory_gb // actor_gb, 1)) for node in machines)
    return sum(node.cpus // threads for node in machines), threads


def configure_data() -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    # One chunk a block: merged blocks would hold tiles back from the GPUs.
    context.target_max_block_size = None
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _plan(
    slides: Sequence[Slide], recipe: Recipe, chunk_tiles: int, ledger: Ledger, attempts: Path
) -> None:
    items = [{"slide_id": slide.slide_id, "slide": pickle.dumps(slide)} for slide in slides]
    plan = partial(plan_slide, store=ledger.store, recipe=recipe, chunk_tiles=chunk_tiles)

    def find_tissue(row: Batch) -> Batch:
        cv2.setNumThreads(1)
        try:
            with attempt(attempts, row["slide_id"], "plan"):
                stage, error = str(plan(pickle.loads(row["slide"])).folder), ""
        except Exception as failure:
            stage, error = "", reason_for(failure)
        return {"slide_id": row["slide_id"], "stage": stage, "error": error}

    dataset = ray.data.from_items(items, override_num_blocks=len(items)).map(find_tissue)
    with progress("Finding tissue", len(slides), "slides") as advance:
        for row in rows_of(dataset):
            if row["error"]:
                ledger.fail(row["slide_id"], row["error"])
            else:
                ledger.planned(Stage(Path(row["stage"])))
            advance(1)


def rows_of(dataset: ray.data.Dataset) -> Iterator[Batch]:
    for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        yield from batch.to_pylist()


@lru_cache(maxsize=1)
def _reader(folder: str) -> ChunkReader:
    cv2.setNumThreads(1)
    return ChunkReader(Stage(Path(folder)))


def _decode(batch: Batch, attempts: Path) -> Batch:
    """Add the pixels to a batch of one chunk."""
    folder, chunk = batch["stage"][0], batch["chunk"][0]
    try:
        with attempt(attempts, folder, chunk):
            (tiles, readable), error = _reader(folder).read(chunk), ""
    except Exception as failure:
        tiles, readable, error = np.empty(0, np.uint8), np.empty(0, bool), reason_for(failure)
    return {**batch, "tiles": tiles[None], "readable": readable[None], "error": [error]}


class _EmbedChunks:
    def __init__(
        self,
        recipe: Recipe,
        weights: Path | None,
        trust_remote_code: bool,
        threads: int,
        tiles: int,
    ) -> None:
        from pcmil.features.embedding import load_embedder

        self._failure = ""
        try:
            device = worker_device(threads)
            self._embed = load_embedder(
                recipe, weights, device, trust_remote_code, expected_tiles=tiles
            )
        except Exception as failure:
            self._failure = f"A worker could not load the encoder. {reason_for(failure)}"

    def __call__(self, batch: Batch, attempts: Path) -> Batch:
        if not self._failure and "tiles" not in batch:
            batch = _decode(batch, attempts)
        error = self._failure or batch["error"][0]
        if not error:
            try:
                features = self._embed(batch["tiles"][0])
                stage = Stage(Path(batch["stage"][0]))
                stage.write_chunk(batch["chunk"][0], batch["readable"][0], features)
            except Exception as failure:
                error = reason_for(failure)
        return {key: batch[key] for key in ("stage", "chunk", "count")} | {"error": [error]}
