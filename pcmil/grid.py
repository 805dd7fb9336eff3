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
