"""The fast path: each stored tile decoded once, and shrunk inside the decoder where it can be."""

import math
import weakref
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np

from pcmil.errors import UnreadableAreaError
from pcmil.slides.level import DOWNSAMPLE_TOLERANCE, Level
from pcmil.slides.segments import CACHE_BYTES, SegmentedLevel
from pcmil.slides.stored_tiles import StoredTiles

SHRINKS = (8, 4, 2, 1)
MAX_COLOUR_ERROR = 2  # of a channel's mean, of 255
# Room for one column of a band of tiles. Filling more memory costs more time than it saves.
MIN_CACHE_BYTES, MIN_CACHE_TILES = 16 << 20, 32


def fast_level(
    path: Path, tiles: StoredTiles, plain: Level, wanted: float, background: np.ndarray
) -> Level | None:
    """A faster reader of `plain`'s pixels, which `tiles` holds, or None if the two disagree."""
    file = path.open("rb", buffering=0)
    try:
        shrink = _largest_shrink(file, tiles, plain, wanted)
    except UnreadableAreaError:
        shrink = None
    if shrink is None:
        file.close()
        return None
    tile_size = (tiles.width // shrink, tiles.height // shrink)

    def read(column: int, row: int) -> np.ndarray:
        pixels = tiles.decode(file, column, row, shrink)
        if pixels is not None:
            return pixels
        # The plain reader decides whether the tile is absent, unusual or damaged.
        pixels = _plain_tile(tiles, plain, column, row)
        return cv2.resize(pixels, tile_size, interpolation=cv2.INTER_AREA)

    size = (tiles.level_size[0] // shrink, tiles.level_size[1] // shrink)
    room = min(max(MIN_CACHE_BYTES, MIN_CACHE_TILES * 3 * math.prod(tile_size)), CACHE_BYTES)
    level = SegmentedLevel(read, tile_size, size, plain.downsample * shrink, background, room)
    weakref.finalize(level, file.close)
    return level


def _largest_shrink(file: BinaryIO, tiles: StoredTiles, plain: Level, wanted: float) -> int | None:
    """Tried on the busiest tile: some writers mislabel their colours, or store too few wavelets."""
    column, row = tiles.busiest()
    theirs = _plain_tile(tiles, plain, column, row)
    width, height = tiles.level_size
    theirs = theirs[: height - row * tiles.height, : width - column * tiles.width]
    for shrink in SHRINKS:
        keeps_detail = shrink == 1 or shrink * plain.downsample <= wanted * DOWNSAMPLE_TOLERANCE
        rows, columns = (side // shrink for side in theirs.shape[:2])
        if not keeps_detail or tiles.width % shrink or tiles.height % shrink or not rows * columns:
            continue
        ours = tiles.decode(file, column, row, shrink)
        # Means, because OpenSlide interpolates a level whose downsample is fractional.
        if ours is not None and np.allclose(
            cv2.mean(ours[:rows, :columns]),
            cv2.mean(theirs[: rows * shrink, : columns * shrink]),
            atol=MAX_COLOUR_ERROR,
        ):
            return shrink
    return None


def _plain_tile(tiles: StoredTiles, plain: Level, column: int, row: int) -> np.ndarray:
    return plain.read(column * tiles.width, row * tiles.height, tiles.width, tiles.height)
