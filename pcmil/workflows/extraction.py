"""The steps from a slide to its shard. `cluster/extraction.py` spreads them over Ray."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcmil.cohort.annotations.coverage import tissue_shares
from pcmil.cohort.entry import Slide
from pcmil.errors import DiskFullError, PcmilError, SlideError
from pcmil.features.freshness import content_hash, lean
from pcmil.features.recipe import Recipe
from pcmil.features.shard import ShardInfo, SlideSource
from pcmil.features.staging import Plan, Stage
from pcmil.features.store import Store
from pcmil.grid import ZOOM, ZOOMED_CONTEXT, Lattice, Runs, as_runs, find_cells, from_runs
from pcmil.slides.overview import Overview, read_overview
from pcmil.slides.slide import SlideImage, open_slide
from pcmil.slides.tiling import found_shares, in_fastest_order, read_tiles, thumbnail
from pcmil.slides.tissue import find_tissue, is_dark_field

# A second or two of ResNet-18 on a core, so that all cores finish together; more for a GPU.
CHUNK_TILES = {"cpu": 64, "cuda": 256}
# While a GPU embeds one chunk, another thread stages the last and takes up the next.
CHUNKS_AT_ONCE = {"cpu": 1, "cuda": 2}


@dataclass(frozen=True)
class Tiling:
    image: SlideImage
    lattice: Lattice
    corners: np.ndarray
    overview: Overview
    tissue: np.ndarray | None  # None where the user gave a mask
    fine_tiles: Runs | None  # under 5x tiles


def open_cohort_slide(slide: Slide) -> SlideImage:
    if slide.path is None:
        raise SlideError("The cohort gives no `path` for this slide. Add one.")
    return open_slide(slide.path, slide.mpp)


def choose_tiles(slide: Slide, tile_um: float, min_tissue: float) -> Tiling:
    """5x tiles are the parents of the 20x ones, so that the two cover the same tissue."""
    image = open_cohort_slide(slide)
    lattice, overview = Lattice(tile_um, image.mpp), read_overview(image)
    judged = lattice.finer if lattice.is_coarse else lattice
    cells = judged.cells_over(*image.bounds)
    if slide.tissue_mask:
        tissue = None
        shares = tissue_shares(slide.tissue_mask, image.frame, judged.corners(cells), judged.pitch)
    elif is_dark_field(overview.pixels):
        raise SlideError(
            f"{image.path} is dark throughout, like a fluorescence scan, and pcmil finds tissue in "
            "brightfield slides only. Remove it from the cohort, or give it a `tissue_mask`."
        )
    else:
        tissue = find_tissue(overview.pixels)
        shares = found_shares(overview, tissue, judged, cells)
    cells, fine_tiles = cells[(shares > 0) & (shares >= min_tissue)], None
    if lattice.is_coarse:
        cells, fine_tiles = np.unique(cells // ZOOM, axis=0), as_runs(cells)
    if slide.zoomed is not None:
        regions = lattice.regions(lattice.corners(cells), ZOOMED_CONTEXT)
        cells = cells[find_cells(from_runs(slide.zoomed), regions) >= 0]
    cells = in_fastest_order(cells, overview.striped)
    return Tiling(image, lattice, lattice.corners(cells), overview, tissue, fine_tiles)


def plan_slide(
    slide: Slide, store: Store, recipe: Recipe, chunk_tiles: int, copy: Path | None = None
) -> Stage:
    """A remote slide is read from `copy`, which `slide_on_disk` gives."""
    here = replace(slide, path=copy or slide.path)
    # First, so that the hash is noted under the version of the slide that was fetched.
    sha256 = content_hash(slide.path, store, copy) if slide.path and slide.path.is_file() else ""
    tiling = choose_tiles(here, recipe.tile_um, recipe.min_tissue or 0)
    source = SlideSource(
        slide_id=slide.slide_id,
        sha256=sha256,
        mpp_given=slide.mpp is not None,
        tissue_mask_sha256=content_hash(slide.tissue_mask, store) if slide.tissue_mask else None,
        fine_tiles=tiling.fine_tiles,
        zoomed=slide.zoomed,
        **asdict(tiling.image.frame),
    )
    plan = Plan(
        slide_path=str(slide.path),
        slide=source,
        recipe=recipe,
        tiles=len(tiling.corners),
        chunk_tiles=chunk_tiles,
    )
    picture = thumbnail(tiling.overview, tiling.tissue, tiling.corners, tiling.lattice.pitch)
    return Stage.begin(store, plan, tiling.corners, picture)


class ChunkReader:
    """Reads the chunks of one slide, from one thread."""

    def __init__(self, stage: Stage, copy: Path | None = None) -> None:
        self.stage, self._plan, self._corners = stage, stage.plan(), stage.corners()
        image = open_slide(copy or Path(self._plan.slide_path), self._plan.slide.mpp)
        self._level = image.level_for(self._plan.recipe.mpp / image.mpp)

    def read(self, chunk: int) -> tuple[np.ndarray, np.ndarray]:
        """The tiles that could be decoded, and which of the chunk's they are."""
        plan = self._plan
        corners = self._corners[chunk * plan.chunk_tiles : (chunk + 1) * plan.chunk_tiles]
        return read_tiles(self._level, corners, plan.lattice.pitch, plan.recipe.tile_px)


class _Waiting(NamedTuple):
    slide_id: str
    chunks: dict[int, int]  # the tiles of each that is not yet staged


@dataclass
class Ledger:
    """Follows each slide's chunks, and commits its shard when the last one is in."""

    store: Store
    report_failure: Callable[[str, str], None]
    written: dict[str, ShardInfo] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    _waiting: dict[Path, _Waiting] = field(default_factory=dict)

    def planned(self, stage: Stage) -> None:
        plan = stage.plan()
        chunks = {chunk: plan.tiles_in(chunk) for chunk in stage.missing_chunks(plan)}
        self._waiting[stage.folder] = _Waiting(plan.slide.slide_id, chunks)
        self._commit_if_complete(stage)

    def chunks_to_do(self) -> Iterator[tuple[Stage, int, int]]:
        """Each with its number of tiles, slide by slide."""
        for folder, (_, chunks) in list(self._waiting.items()):
            for chunk, tiles in list(chunks.items()):
                yield Stage(folder), chunk, tiles

    def chunk_done(self, stage: Stage, chunk: int, error: str = "") -> None:
        if stage.folder not in self._waiting:
            return
        slide_id, chunks = self._waiting[stage.folder]
        if error:
            del self._waiting[stage.folder]
            self.fail(slide_id, error)
        else:
            chunks.pop(chunk, None)
            self._commit_if_complete(stage)

    def fail(self, slide_id: str, reason: str) -> None:
        if DiskFullError.is_told_by(reason):
            raise DiskFullError(reason)
        self.failed[slide_id] = reason
        self.report_failure(slide_id, reason)

    def _commit_if_complete(self, stage: Stage) -> None:
        slide_id, chunks = self._waiting[stage.folder]
        if chunks:
            return
        del self._waiting[stage.folder]
        try:
            self.written[slide_id] = lean(stage.commit(self.store), self.store)
        except PcmilError as error:
            self.fail(slide_id, str(error))
