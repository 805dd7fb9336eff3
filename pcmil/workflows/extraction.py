"""The steps from a slide to its shard. `cluster/extraction.py` spreads them over Ray."""

from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, field
from pathlib import Path

import numpy as np

from pcmil.cohort.entry import Slide
from pcmil.errors import PcmilError
from pcmil.features.recipe import Recipe
from pcmil.features.shard import ShardInfo, SlideSource
from pcmil.features.staging import Plan, Stage
from pcmil.features.store import Store
from pcmil.grid import Lattice
from pcmil.slides.overview import read_overview
from pcmil.slides.slide import open_slide
from pcmil.slides.tiling import read_tiles, thumbnail, tissue_tiles
from pcmil.slides.tissue import find_tissue
from pcmil.workflows.freshness import slide_sha256

# A second or two of ResNet-18 on a core, so that all cores finish together; more for a GPU.
CHUNK_TILES = {"cpu": 64, "cuda": 256}


def plan_slide(slide: Slide, store: Store, recipe: Recipe, chunk_tiles: int) -> Stage:
    image = open_slide(slide.path, slide.mpp)
    source = SlideSource(
        slide_id=slide.slide_id,
        sha256=slide_sha256(slide, store),
        mpp=image.mpp,
        mpp_given=slide.mpp is not None,
        size=image.size,
        bounds=astuple(image.bounds),
    )
    lattice, overview = Lattice(recipe.tile_um, image.mpp), read_overview(image)
    tissue = find_tissue(overview.pixels)
    corners = tissue_tiles(image, lattice, overview, tissue, recipe.min_tissue)
    plan = Plan(
        slide_path=slide.path,
        slide=source,
        recipe=recipe,
        tiles=len(corners),
        chunk_tiles=chunk_tiles,
    )
    return Stage.begin(store, plan, corners, thumbnail(overview, tissue, corners, lattice.pitch))


class ChunkReader:
    """Reads the chunks of one slide, from one thread."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self._plan, self._corners = stage, stage.plan(), stage.corners()
        image = open_slide(self._plan.slide_path, self._plan.slide.mpp)
        self._level = image.level_for(self._plan.recipe.mpp / image.mpp)

    def read(self, chunk: int) -> tuple[np.ndarray, np.ndarray]:
        """The tiles that could be decoded, and which of the chunk's they are."""
        plan = self._plan
        corners = self._corners[chunk * plan.chunk_tiles : (chunk + 1) * plan.chunk_tiles]
        return read_tiles(self._level, corners, plan.lattice.pitch, plan.recipe.tile_px)


def reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, PcmilError) else f"{type(error).__name__}: {error}"


@dataclass
class Ledger:
    """Follows each slide's chunks, and commits its shard when the last one is in."""

    store: Store
    report_failure: Callable[[str, str], None]
    written: list[ShardInfo] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    _waiting: dict[Path, tuple[Plan, set[int]]] = field(default_factory=dict)

    def planned(self, stage: Stage) -> None:
        self._waiting[stage.folder] = (stage.plan(), set(stage.missing_chunks()))
        self._commit_if_complete(stage)

    def chunks_to_do(self) -> Iterator[tuple[Stage, int, int]]:
        """Each with its number of tiles, slide by slide."""
        for folder, (plan, chunks) in list(self._waiting.items()):
            for chunk in sorted(chunks):
                yield Stage(folder), chunk, plan.tiles_in(chunk)

    def chunk_done(self, stage: Stage, chunk: int, error: str = "") -> None:
        if stage.folder not in self._waiting:
            return
        plan, chunks = self._waiting[stage.folder]
        if error:
            del self._waiting[stage.folder]
            self.fail(plan.slide.slide_id, error)
        else:
            chunks.discard(chunk)
            self._commit_if_complete(stage)

    def fail(self, slide_id: str, reason: str) -> None:
        self.failed[slide_id] = reason
        self.report_failure(slide_id, reason)

    def _commit_if_complete(self, stage: Stage) -> None:
        plan, chunks = self._waiting[stage.folder]
        if chunks:
            return
        del self._waiting[stage.folder]
        try:
            self.written.append(stage.commit(self.store))
        except PcmilError as error:
            self.fail(plan.slide.slide_id, str(error))
