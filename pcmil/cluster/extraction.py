"""The Ray Data graphs of `extract`: plan every slide, then embed every chunk.

With GPUs, CPU tasks decode and GPU actors embed. Without, each actor does both on its own core,
since a core kept for decoding would be idle nearly all the time. Errors travel as rows: one that
was raised would end the whole graph.

Remote slides take one graph, in which a task fetches, plans and decodes a whole slide. So each is
downloaded once, by one node, whatever the cache's budget, and the actors start once.
"""

import logging
import math
import pickle
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import ray.data
from ray.data.exceptions import ExecutionTimeoutError

from pcmil.cluster.capacity import Node, nodes
from pcmil.cluster.parcels import Parcel
from pcmil.cluster.session import loading_libraries, worker_device
from pcmil.cohort.entry import Slide
from pcmil.errors import PcmilError, reason_for
from pcmil.features.attempts import attempt
from pcmil.features.recipe import Recipe
from pcmil.features.staging import Stage, staging_folder
from pcmil.features.store import Store
from pcmil.features.weights import encoder_of
from pcmil.reports.console import progress
from pcmil.slides.slide import slide_on_disk
from pcmil.storage import is_remote, joined, listings, remove_tree
from pcmil.workflows.bottleneck import StageSeconds
from pcmil.workflows.extraction import CHUNK_TILES, CHUNKS_AT_ONCE, ChunkReader, Ledger, plan_slide

WORKER_GB = 1.0  # beside the encoder's weights
BLOCKS_A_GRAPH = 20_000  # each is an object that the driver holds until its graph ends
# A task costs the driver milliseconds and memory, so small pieces of work share one.
MOST_IN_A_TASK = 16
TASKS_A_CORE = 16  # at least, before slides share one: then all cores still finish together
DEATHS_WHILE_LOADING = 3  # of actors in a row, before the graph gives up
CORES_A_READER = 8  # without GPUs, decoding is a small part of the work
BYTES_A_TILE = 50_000  # of a slide's file: a guess at the work, before any slide is fetched
NO_CHUNK = -1

Batch = dict[str, Any]


@dataclass(frozen=True)
class _Work:
    recipe: Recipe
    weights: Parcel
    trust_remote_code: bool
    store: Store
    attempts: Path
    chunk_tiles: int


def run_extraction(
    slides: Sequence[Slide],
    recipe: Recipe,
    weights: Path,
    ledger: Ledger,
    trust_remote_code: bool,
    start: float,
) -> str:
    """Return what limited its speed, in words. That is empty if nothing was embedded.

    `start` is the monotonic time at which the command began.
    """
    attempts = staging_folder(ledger.store) / "attempts"
    remove_tree(attempts)  # a killed run's tallies are no crashes
    attempts.mkdir(parents=True)
    tiles = CHUNK_TILES["cuda" if any(node.gpus for node in nodes()) else "cpu"]
    work = _Work(recipe, Parcel.of(weights), trust_remote_code, ledger.store, attempts, tiles)
    seconds = StageSeconds()
    if on_disk := [slide for slide in slides if not is_remote(slide.path)]:
        _extract_by_chunk(on_disk, work, ledger, seconds)
    if remote := [slide for slide in slides if is_remote(slide.path)]:
        _extract_by_slide(remote, work, ledger, seconds)
    remove_tree(attempts)
    has = Node.of(ray.cluster_resources())
    return seconds.limit(has.cpus, has.gpus, time.monotonic() - start) if seconds.embedding else ""


def _extract_by_chunk(
    slides: Sequence[Slide], work: _Work, ledger: Ledger, seconds: StageSeconds
) -> None:
    configure_data()
    _plan(slides, work, ledger, seconds)
    has_gpus = any(node.gpus for node in nodes())
    # A block of pixels holds one chunk, since chunks differ in size.
    blocks = _blocks(ledger, work.chunk_tiles, 1 if has_gpus else _sharing_a_task(len(slides)))
    with progress(
        "Embedding", sum(count for *_, count in ledger.chunks_to_do()), "tiles"
    ) as advance:
        while part := list(islice(blocks, BLOCKS_A_GRAPH)):
            dataset = ray.data.from_blocks([pa.Table.from_pylist(block) for block in part])
            if has_gpus:
                dataset = dataset.map_batches(
                    _decode, fn_args=(work.attempts,), batch_size=None, num_cpus=1
                )
            tiles = sum(row["count"] for block in part for row in block)
            for row in rows_of(_embedding(dataset, work, len(part), tiles)):
                with _counted(row, seconds):
                    ledger.chunk_done(_stage(row["stage"]), row["chunk"], row["error"])
                advance(row["count"])


def _blocks(ledger: Ledger, most_tiles: int, most_chunks: int) -> Iterator[list[Batch]]:
    block: list[Batch] = []
    for stage, chunk, count in ledger.chunks_to_do():
        if len(block) == most_chunks or count + sum(row["count"] for row in block) > most_tiles:
            yield block
            block = []
        block.append({"stage": str(stage.folder), "chunk": chunk, "count": count})
    if block:
        yield block


def _sharing_a_task(slides: int) -> int:
    cores = max(sum(node.cpus for node in nodes()), 1)
    return min(max(slides // (TASKS_A_CORE * cores), 1), MOST_IN_A_TASK)


@contextmanager
def _counted(row: Batch, seconds: StageSeconds) -> Iterator[None]:
    """Add up the workers' times for a row, and the driver's."""
    start = time.monotonic()
    yield
    seconds.reading += row["reading"]
    seconds.embedding += row["embedding"]
    seconds.saving += time.monotonic() - start


def _extract_by_slide(
    slides: Sequence[Slide], work: _Work, ledger: Ledger, seconds: StageSeconds
) -> None:
    configure_data()
    # Or a task's chunks would be held back until its slide's last.
    ray.data.DataContext.get_current().target_max_block_size = 1
    machines = nodes()
    if any(node.gpus for node in machines):
        readers: dict[str, Any] = {"num_cpus": 1}
    else:
        # The actors hold every core. One reader more than they need fetches the next slide.
        count = sum(math.ceil(node.cpus / CORES_A_READER) + 1 for node in machines if node.cpus)
        readers = {"num_cpus": 0, "compute": ray.data.TaskPoolStrategy(size=max(count, 1))}
    dataset = _as_rows(slides).map_batches(_read_slide, fn_args=(work,), batch_size=None, **readers)
    with listings():
        size = sum(s.path.stat().st_size for s in slides if s.path and s.path.is_file())
    tiles = size // BYTES_A_TILE
    chunks = max(tiles // work.chunk_tiles, len(slides))
    begun, ended = set(), len(ledger.written) + len(ledger.failed)
    with progress("Embedding", len(slides), "slides") as advance:
        for row in rows_of(_embedding(dataset, work, chunks, tiles)):
            if row["stage"] and row["stage"] not in begun:
                begun.add(row["stage"])
                ledger.planned(_stage(row["stage"]))
            if row["stage"]:
                with _counted(row, seconds):
                    ledger.chunk_done(_stage(row["stage"]), row["chunk"], row["error"])
            else:
                ledger.fail(row["slide_id"], row["error"])
            if more := len(ledger.written) + len(ledger.failed) - ended:
                ended += more
                advance(more)


def _embedding(dataset: ray.data.Dataset, work: _Work, chunks: int, tiles: int) -> ray.data.Dataset:
    machines = nodes()
    if gpus := sum(node.gpus for node in machines):
        # The actors take no CPU, so that the decoding tasks can never be starved of one.
        actors, threads, resources = gpus, 1, {"num_gpus": 1, "num_cpus": 0}
    else:
        weights_gb = 4 * encoder_of(work.recipe).million_parameters / 1000
        actors, threads = cpu_actors(machines, weights_gb + WORKER_GB)
        resources = {"num_cpus": threads}
    actors, at_once = min(actors, chunks), CHUNKS_AT_ONCE["cuda" if gpus else "cpu"]
    return dataset.map_batches(
        _EmbedChunks,
        fn_constructor_args=(work, threads, tiles // actors),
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
    context.max_consecutive_actor_init_deaths = DEATHS_WHILE_LOADING
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # `rows_of` reports what ends a graph


def _as_rows(slides: Sequence[Slide], in_a_block: int = 1) -> ray.data.Dataset:
    items = [{"slide_id": slide.slide_id, "slide": pickle.dumps(slide)} for slide in slides]
    return ray.data.from_items(items, override_num_blocks=math.ceil(len(items) / in_a_block))


def _stage(folder: str) -> Stage:
    return Stage(joined(Path(), folder))


def _plan(slides: Sequence[Slide], work: _Work, ledger: Ledger, seconds: StageSeconds) -> None:
    plan = partial(plan_slide, store=work.store, recipe=work.recipe, chunk_tiles=work.chunk_tiles)
    attempts = work.attempts

    def find_tissue(row: Batch) -> Batch:
        cv2.setNumThreads(1)
        start = time.monotonic()
        try:
            with attempt(attempts, row["slide_id"], "plan"):
                stage, error = str(plan(pickle.loads(row["slide"])).folder), ""
        except Exception as failure:
            stage, error = "", reason_for(failure)
        reading = time.monotonic() - start
        return {"slide_id": row["slide_id"], "stage": stage, "error": error, "reading": reading}

    dataset = _as_rows(slides, _sharing_a_task(len(slides))).map(find_tissue)
    with progress("Finding tissue", len(slides), "slides") as advance:
        for row in rows_of(dataset):
            seconds.reading += row["reading"]
            if row["error"]:
                ledger.fail(row["slide_id"], row["error"])
            else:
                ledger.planned(_stage(row["stage"]))
            advance(1)


def rows_of(dataset: ray.data.Dataset) -> Iterator[Batch]:
    batches = dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
    try:
        for batch in batches:
            yield from batch.to_pylist()
    except (ray.exceptions.RayError, ExecutionTimeoutError) as error:
        raise PcmilError(
            f"Ray's workers could not go on ({reason_for(error)[:300]}). They may lack memory, or "
            "their nodes may be gone. What was finished is saved, so run this again."
        ) from error


@lru_cache(maxsize=1)
def _reader(folder: str) -> ChunkReader:
    cv2.setNumThreads(1)
    return ChunkReader(_stage(folder))


def _decode(batch: Batch, attempts: Path) -> Batch:
    """Add the pixels to a batch of one chunk."""
    folder, chunk, start = batch["stage"][0], batch["chunk"][0], time.monotonic()
    try:
        with attempt(attempts, folder, chunk):
            pixels = _pixels(*_reader(folder).read(chunk))
    except Exception as failure:
        pixels = _no_pixels(reason_for(failure))
    return batch | pixels | {"reading": [time.monotonic() - start]}


def _read_slide(batch: Batch, work: _Work) -> Iterator[Batch]:
    """A row for each chunk, with pixels if it is not yet staged. Then one with any error.

    When Ray runs a task again, it skips as many rows as it had, so each chunk keeps its place.
    """
    cv2.setNumThreads(1)
    slide: Slide = pickle.loads(batch["slide"][0])
    row, error = {"slide_id": [slide.slide_id], "stage": [""]}, ""
    start = time.monotonic()
    try:
        with slide_on_disk(slide.path) as copy, attempt(work.attempts, slide.slide_id, "read"):
            stage = plan_slide(slide, work.store, work.recipe, work.chunk_tiles, copy)
            reader, missing = ChunkReader(stage, copy), set(stage.missing_chunks(stage.plan()))
            row["stage"] = [str(stage.folder)]
            for chunk in stage.plan().chunks:
                pixels = _pixels(*reader.read(chunk)) if chunk in missing else _no_pixels("")
                yield {**row, "chunk": [chunk], "reading": [time.monotonic() - start], **pixels}
                start = time.monotonic()  # Ray holds a reader here while the encoders are behind
            del reader  # its open file would keep an evicted copy's space
    except Exception as failure:
        error = reason_for(failure)
    yield {**row, "chunk": [NO_CHUNK], "reading": [time.monotonic() - start], **_no_pixels(error)}


def _pixels(tiles: np.ndarray, readable: np.ndarray, error: str = "") -> Batch:
    return {"tiles": tiles[None], "readable": readable[None], "error": [error]}


def _no_pixels(error: str) -> Batch:
    return _pixels(np.empty(0, np.uint8), np.empty(0, bool), error)


class _EmbedChunks:
    @loading_libraries()
    def __init__(self, work: _Work, threads: int, tiles: int) -> None:
        from pcmil.features.embedding import load_embedder

        self._attempts, self._failure = work.attempts, ""
        try:
            device, weights = worker_device(threads), work.weights.unpack()
            self._embed = load_embedder(
                work.recipe, weights, device, work.trust_remote_code, expected_tiles=tiles
            )
        except Exception as failure:
            self._failure = f"A worker could not load the encoder. {reason_for(failure)}"

    def __call__(self, batch: Batch) -> Batch:
        if not self._failure and "tiles" not in batch:
            batch = _decode(batch, self._attempts)
        error, embedding = self._failure or batch["error"][0], 0.0
        if not error and len(batch["readable"][0]):
            try:
                start = time.monotonic()
                features = self._embed(batch["tiles"][0])
                embedding = time.monotonic() - start
                stage = _stage(batch["stage"][0])
                stage.write_chunk(batch["chunk"][0], batch["readable"][0], features)
            except Exception as failure:
                error = reason_for(failure)
        kept = {key: value for key, value in batch.items() if key not in ("tiles", "readable")}
        return {"reading": [0.0]} | kept | {"error": [error], "embedding": [embedding]}
