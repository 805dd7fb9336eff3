"""Tiles a second on one core: the JPEG fast path against one OpenSlide read a tile.

python benchmarks/reading.py SLIDE ...
"""

import statistics
import sys
import time
from pathlib import Path

import cv2
import numpy as np
from harness import machine

from pcmil.cohort.entry import Slide
from pcmil.grid import PAPER_TILE_UM, TILE_MPP, TILE_PX
from pcmil.slides.slide import open_slide
from pcmil.slides.tiling import read_tiles
from pcmil.workflows.extraction import choose_tiles


def rate(path, tiling, fast):
    start = time.perf_counter()
    level = open_slide(path, fast=fast).level_for(TILE_MPP / tiling.image.mpp)
    for chunk in np.array_split(tiling.corners, max(len(tiling.corners) // 64, 1)):
        read_tiles(level, chunk, tiling.lattice.pitch, TILE_PX)
    return len(tiling.corners) / (time.perf_counter() - start)


if __name__ == "__main__":
    cv2.setNumThreads(1)
    print(f"One of {machine()}; median of 3, in tiles/s")
    for path in map(Path, sys.argv[1:] or sys.exit(__doc__)):
        tiling = choose_tiles(Slide("", path, None, ""), PAPER_TILE_UM, 0.25)
        ours, plain = (
            statistics.median(rate(path, tiling, fast) for _ in range(3)) for fast in (True, False)
        )
        print(
            f"{path.name} ({tiling.image.mpp:.3f} µm/px, {len(tiling.corners):,} tiles): "
            f"OpenSlide {plain:,.0f}, pcmil {ours:,.0f}, {ours / plain:.1f}x"
        )
