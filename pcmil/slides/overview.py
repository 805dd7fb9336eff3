"""A whole slide at low resolution, read in blocks so that a flat file needs no more memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pcmil.errors import SlideError, UnreadableAreaError
from pcmil.grid import PAPER_TILE_UM, TILE_MPP, Box
from pcmil.slides.level import Level, read_resized
from pcmil.slides.slide import SlideImage

OVERVIEW_MPP = 8.0
CELL_PX = round(PAPER_TILE_UM / OVERVIEW_MPP)
BLOCK_SOURCE_PX = 2048
MAX_UNREADABLE_CELLS = 2000


@dataclass(frozen=True)
class Overview:
    pixels: np.ndarray
    unreadable: np.ndarray
    origin: tuple[int, int]  # of `pixels`, in overview pixels from the slide's origin
    downsample: float
    striped: bool

    def from_level_0(self, points: np.ndarray) -> np.ndarray:
        return np.rint(points / self.downsample).astype(np.int64) - self.origin


def read_overview(slide: SlideImage) -> Overview:
    downsample, (left, top, across, down) = OVERVIEW_MPP / slide.mpp, slide.bounds
    x0, y0 = (int(edge / downsample) // CELL_PX * CELL_PX for edge in (left, top))
    width = math.ceil((left + across) / downsample) - x0
    height = math.ceil((top + down) / downsample) - y0
    pixels = np.full((height, width, 3), 255, np.uint8)
    unreadable = np.zeros((height, width), bool)

    def copy(level: Level, box: Box) -> bool:
        x, y, w, h = box
        source = ((x0 + x) * downsample, (y0 + y) * downsample, w * downsample, h * downsample)
        try:
            read_resized(level, source, pixels[y : y + h, x : x + w])
        except UnreadableAreaError:
            pixels[y : y + h, x : x + w] = 255
            return False
        return True

    coarse = slide.level_for(downsample)
    step = max(int(BLOCK_SOURCE_PX * coarse.downsample / downsample) // CELL_PX, 1) * CELL_PX
    blocks = _cut((0, 0, width, height), step, CELL_PX if coarse.striped else step)
    damaged = [block for block in blocks if not copy(coarse, block)]
    if damaged:
        # A damaged overview must not hide tissue that is intact at full resolution.
        fine, failures = slide.level_for(TILE_MPP / slide.mpp), 0
        for x, y, w, h in (cell for block in damaged for cell in _cut(block, CELL_PX, CELL_PX)):
            if not copy(fine, (x, y, w, h)):
                unreadable[y : y + h, x : x + w] = True
                failures += 1
            if failures > MAX_UNREADABLE_CELLS:
                raise SlideError(f"{slide.path} is unreadable in large part. Copy it again.")
    return Overview(pixels, unreadable, (x0, y0), downsample, coarse.striped)


def _cut(box: Box, step_x: int, step_y: int) -> Iterator[Box]:
    left, top, width, height = box
    for y in range(top, top + height, step_y):
        for x in range(left, left + width, step_x):
            yield x, y, min(step_x, left + width - x), min(step_y, top + height - y)
