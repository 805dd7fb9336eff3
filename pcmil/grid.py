"""The one lattice that tiles and regions lie on. It starts at the slide's level-0 origin."""

import math
from dataclasses import dataclass

import numpy as np

TILE_PX = 256
TILE_MPP = 0.5
PAPER_TILE_UM = TILE_PX * TILE_MPP

# The paper's "1 mm" is 8 tiles, or 1.024 mm.
REGION_UM = {"4mm": 32 * PAPER_TILE_UM, "2mm": 16 * PAPER_TILE_UM, "1mm": 8 * PAPER_TILE_UM}
CONTEXTS = ("slide", *REGION_UM)

# A coarse (5x) tile is the parent of 4 x 4 fine (20x) ones.
ZOOM = 4
CHILDREN = ZOOM**2
COARSE_MPP = ZOOM * TILE_MPP
ZOOMED_CONTEXT = "2mm"  # the regions that fast prediction zooms in on

Runs = tuple[tuple[int, int, int], ...]  # tiles side by side: row, first column, count

Box = tuple[int, int, int, int]  # left, top, width, height


@dataclass(frozen=True)
class Frame:
    """What places an outline on a slide, in level-0 pixels. None is "not known"."""

    mpp: float
    size: tuple[int, int] | None = None
    bounds: Box | None = None  # the scanned rectangle
    centre_offset_nm: tuple[float, float] | None = None  # from the glass's centre, for NDPI


@dataclass(frozen=True)
class Lattice:
    """Square tiles of `tile_um` on a slide scanned at `slide_mpp`. Positions are level-0 pixels."""

    tile_um: float
    slide_mpp: float
    overlap: float = 0  # the share of a side that imported tiles have in common with the next

    @property
    def area_um2(self) -> float:
        """The tissue that one tile stands for."""
        return (self.tile_um * (1 - self.overlap)) ** 2

    @property
    def pitch(self) -> float:
        """A tile's side in level-0 pixels. It stays fractional, so the lattice never drifts."""
        return self.tile_um / self.slide_mpp

    @property
    def is_coarse(self) -> bool:
        return self.tile_um == ZOOM * PAPER_TILE_UM and not self.overlap

    @property
    def finer(self) -> "Lattice":
        return Lattice(self.tile_um / ZOOM, self.slide_mpp)

    def cells(self, corners: np.ndarray) -> np.ndarray:
        """(column, row) of tiles that lie on the lattice."""
        return np.rint(corners / self.pitch).astype(np.int64)

    def corners(self, cells: np.ndarray) -> np.ndarray:
        """Top-left corners of the tiles at (column, row)."""
        return np.rint(cells * self.pitch).astype(np.int64)

    def cells_over(self, left: int, top: int, width: int, height: int) -> np.ndarray:
        """(column, row) of every tile that touches a rectangle, row by row."""
        columns = np.arange(math.floor(left / self.pitch), math.ceil((left + width) / self.pitch))
        rows = np.arange(math.floor(top / self.pitch), math.ceil((top + height) / self.pitch))
        return np.stack(np.meshgrid(columns, rows), axis=-1).reshape(-1, 2)

    def regions(self, corners: np.ndarray, context: str) -> np.ndarray:
        """(column, row) of the region that holds each tile's centre."""
        centres_um = (corners + self.pitch / 2) * self.slide_mpp
        return np.floor(centres_um / REGION_UM[context]).astype(np.int64)


def reading_order(corners: np.ndarray) -> np.ndarray:
    """Indices that sort tiles by y, then x."""
    return np.lexsort((corners[:, 0], corners[:, 1]))


def find_cells(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The index in `known` of each (column, row) in `wanted`, or -1."""
    have, want = ((cells[:, 1].astype(np.int64) << 32) + cells[:, 0] for cells in (known, wanted))
    if not len(have):
        return np.full(len(want), -1)
    order = np.argsort(have)
    rows = order[np.searchsorted(have, want, sorter=order) % len(have)]
    return np.where(have[rows] == want, rows, -1)


def children_of(parents: np.ndarray) -> np.ndarray:
    """(n, 2) coarse cells to the (16 n, 2) fine ones: each parent's together, row by row."""
    rows, columns = np.divmod(np.arange(CHILDREN), ZOOM)
    return (ZOOM * parents[:, None] + np.stack([columns, rows], axis=1)).reshape(-1, 2)


def as_runs(cells: np.ndarray) -> Runs:
    ordered = cells[reading_order(cells)]
    goes_on = (np.diff(ordered, axis=0) == (1, 0)).all(axis=1)
    starts = np.flatnonzero(np.append(True, ~goes_on)[: len(cells)])
    counts = np.diff(starts, append=len(cells))
    return tuple(zip(*ordered[starts].T[::-1].tolist(), counts.tolist(), strict=True))


def from_runs(runs: Runs) -> np.ndarray:
    """The cells, row by row."""
    rows, firsts, counts = np.array(runs, np.int64).reshape(-1, 3).T
    columns = np.arange(counts.sum()) + np.repeat(firsts - counts.cumsum() + counts, counts)
    return np.stack([columns, np.repeat(rows, counts)], axis=1)
