"""Choose a slide's tiles, draw them, and read them."""

import cv2
import numpy as np
import simplejpeg

from pcmil.errors import UnreadableAreaError
from pcmil.grid import Lattice
from pcmil.slides.level import Level, read_resized
from pcmil.slides.overview import Overview

BAND_ROWS = 8
THUMBNAIL_PX = 1024


def found_shares(
    overview: Overview, tissue: np.ndarray, lattice: Lattice, cells: np.ndarray
) -> np.ndarray:
    """The share of each tile that `tissue`, a mask of the overview, covers."""
    start, stop = (overview.from_level_0(lattice.corners(cells + step)) for step in (0, 1))
    (x0, y0), (x1, y1) = (np.clip(edge, 0, tissue.shape[::-1]).T for edge in (start, stop))
    # What could not be seen may be tissue: it is tried, and counted if it fails again.
    total = cv2.integral((tissue | overview.unreadable).view(np.uint8))
    covered = total[y1, x1] - total[y0, x1] - total[y1, x0] + total[y0, x0]
    return covered / np.maximum((stop - start).prod(axis=1), 1)


def in_fastest_order(cells: np.ndarray, striped: bool) -> np.ndarray:
    """Down each column of a band of rows, so that any run of tiles is a compact block.

    Few stored tiles are then decoded for two runs. Strips are the exception: they go row by row.
    """
    columns, rows = cells.T
    return cells[np.lexsort((rows, columns, rows // (1 if striped else BAND_ROWS)))]


def read_tiles(
    level: Level, corners: np.ndarray, pitch: float, tile_px: int
) -> tuple[np.ndarray, np.ndarray]:
    """The tiles that could be decoded, as (n, tile_px, tile_px, 3) uint8, and which they are."""
    tiles = np.empty((len(corners), tile_px, tile_px, 3), np.uint8)
    readable = np.zeros(len(corners), bool)
    count = 0
    for index, (x, y) in enumerate(corners.tolist()):
        try:
            read_resized(level, (x, y, pitch, pitch), tiles[count])
        except UnreadableAreaError:
            continue
        readable[index] = True
        count += 1
    return tiles[:count], readable


def thumbnail(
    overview: Overview, tissue: np.ndarray | None, corners: np.ndarray, pitch: float
) -> bytes:
    """A JPEG with the tissue outlined in green, and all that is not tiled dimmed."""
    height, width = overview.pixels.shape[:2]
    scale = min(1, THUMBNAIL_PX / max(height, width))
    size = (max(round(width * scale), 1), max(round(height * scale), 1))
    picture = cv2.resize(overview.pixels, size, interpolation=cv2.INTER_AREA)
    tiled = np.zeros(size[::-1], bool)
    boxes = np.hstack([overview.from_level_0(corners + step) for step in (0, pitch)])
    for x0, y0, x1, y1 in np.rint(boxes * scale).clip(0).astype(int).tolist():
        tiled[y0:y1, x0:x1] = True
    picture = np.where(tiled[..., None], picture, cv2.convertScaleAbs(picture, alpha=0.7))
    mask = tiled if tissue is None else tissue
    small = cv2.resize(mask.view(np.uint8), size, interpolation=cv2.INTER_NEAREST)
    outlines, _ = cv2.findContours(small, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(picture, outlines, -1, (0, 170, 0), 1)
    return simplejpeg.encode_jpeg(picture, quality=85)
