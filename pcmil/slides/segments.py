"""A level that is stored as a grid of segments (TIFF tiles or strips), each decoded once."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

CACHE_BYTES = 64 << 20
STRIP_CACHE_BYTES = 512 << 20
STRIP_CACHE_ROWS = 1200  # a row of tiles from an 80x scan
STRIPE_ASPECT = 4


class SegmentedLevel:
    def __init__(
        self,
        decode: Callable[[int, int], np.ndarray],
        segment_size: tuple[int, int],
        size: tuple[int, int],
        downsample: float,
        background: np.ndarray,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        """`decode(column, row)` gives a segment. Sizes are (width, height)."""
        self.downsample = downsample
        self._segment_size, self._size, self._background = segment_size, size, background
        spans_level = segment_size[0] >= size[0]
        self.striped = spans_level or segment_size[0] >= STRIPE_ASPECT * segment_size[1]
        row_bytes = segment_size[0] * background.nbytes
        budget = min(STRIP_CACHE_ROWS * row_bytes, STRIP_CACHE_BYTES) if spans_level else 0
        capacity = max(budget, cache_bytes) // (row_bytes * segment_size[1])
        self._decode = lru_cache(max(capacity, 2 if spans_level else 4))(decode)

    def read(
        self, left: int, top: int, width: int, height: int, out: np.ndarray | None = None
    ) -> np.ndarray:
        shape = (height, width, len(self._background))
        pixels = np.empty(shape, self._background.dtype) if out is None else out
        x0, x1 = max(left, 0), min(left + width, self._size[0])
        y0, y1 = max(top, 0), min(top + height, self._size[1])
        if (x1 - x0, y1 - y0) != (width, height):
            pixels[:] = self._background
        columns = _pieces(x0, x1, self._segment_size[0], left)
        for row, from_y, to_y in _pieces(y0, y1, self._segment_size[1], top):
            for column, from_x, to_x in columns:
                pixels[to_y, to_x] = self._decode(column, row)[from_y, from_x]
        return pixels


def _pieces(start: int, stop: int, step: int, origin: int) -> list[tuple[int, slice, slice]]:
    """For each segment along one axis: its number, the part wanted and where that part goes."""
    pieces = []
    while start < stop:
        number, within = divmod(start, step)
        length = min(step - within, stop - start)
        target = start - origin
        pieces.append((number, slice(within, within + length), slice(target, target + length)))
        start += length
    return pieces
