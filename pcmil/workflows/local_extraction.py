"""Extraction in this process: the steps of the Ray graph, with threads for its tasks and actor."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from pcmil.cohort.entry import Slide
from pcmil.errors import reason_for
from pcmil.features.recipe import Recipe
from pcmil.features.staging import Stage
from pcmil.reports.console import progress
from pcmil.slides.slide import slide_on_disk
from pcmil.storage import is_remote
from pcmil.workflows.extraction import CHUNK_TILES, CHUNKS_AT_ONCE, ChunkReader, Ledger, plan_slide

Embed = Callable[[np.ndarray], np.ndarray]


def extract_here(
    slides: Sequence[Slide],
    recipe: Recipe,
    ledger: Ledger,
    device: str,
    load: Callable[[int], Embed],
) -> None:
    """`load` makes the embedder, given how many tiles await it."""
    for slide in (slide for slide in slides if is_remote(slide.path)):
        try:
            with slide_on_disk(slide.path) as copy:
                _extract([slide], recipe, ledger, device, load, copy)
        except Exception as error:
            ledger.fail(slide.slide_id, reason_for(error))
    _extract([s for s in slides if not is_remote(s.path)], recipe, ledger, device, load, None)


def _extract(
    slides: Sequence[Slide],
    recipe: Recipe,
    ledger: Ledger,
    device: str,
    load: Callable[[int], Embed],
    copy: Path | None,
) -> None:
    readers, own = min(os.cpu_count() or 1, 16), threading.local()

    def read(stage: Stage, chunk: int) -> tuple[np.ndarray, np.ndarray]:
        if getattr(own, "stage", None) != stage:
            own.reader, own.stage = ChunkReader(stage, copy), stage
        return own.reader.read(chunk)

    def embed_chunk(
        stage: Stage, chunk: int, reading: Future[tuple[np.ndarray, np.ndarray]]
    ) -> str:
        try:
            tiles, readable = reading.result()
            stage.write_chunk(chunk, readable, embed(tiles))
        except Exception as error:
            return reason_for(error)
        return ""

    with ThreadPoolExecutor(readers) as tasks, ThreadPoolExecutor(CHUNKS_AT_ONCE[device]) as actor:
        plans = [
            tasks.submit(plan_slide, s, ledger.store, recipe, CHUNK_TILES[device], copy)
            for s in slides
        ]
        for slide, plan in zip(slides, plans, strict=True):
            try:
                ledger.planned(plan.result())
            except Exception as error:
                if copy:
                    raise  # through `slide_on_disk`, which puts the URI in the message
                ledger.fail(slide.slide_id, reason_for(error))
        if not (chunks := deque(ledger.chunks_to_do())):
            return
        total = sum(count for *_, count in chunks)
        embed = load(total)
        ahead: deque[tuple[Stage, int, int, Future[str]]] = deque()
        with progress("Embedding", total, "tiles") as advance:
            while chunks or ahead:
                while chunks and len(ahead) <= readers:
                    stage, chunk, count = chunks.popleft()
                    work = actor.submit(embed_chunk, stage, chunk, tasks.submit(read, stage, chunk))
                    ahead.append((stage, chunk, count, work))
                stage, chunk, count, work = ahead.popleft()
                ledger.chunk_done(stage, chunk, work.result())
                advance(count)
