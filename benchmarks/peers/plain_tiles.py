"""Read given tiles with OpenSlide or cuCIM. cuCIM's interpreter runs this file, without pcmil.

`python plain_tiles.py JOB.json WAY` prints the CPU seconds that cuCIM takes.
"""

import json
import os
import sys
import time
from itertools import product
from pathlib import Path

import cv2
import numpy as np

TILE_PX, CHUNK_TILES = 256, 64
CUCIM_WAYS = ("cached", "batched", "blocks")
CUCIM_CACHE_MB = 32  # holds every tile that is met again; a larger one is slower to fill
BLOCK_TILES = 8
WARM_UP_PX = 3584
WARM_UP_CORNERS = list(product(range(0, WARM_UP_PX, TILE_PX), repeat=2))


def level_and_side(downsamples, pitch):
    """The level that pcmil would choose, and a tile's side in it."""
    level = max(i for i, d in enumerate(downsamples) if i == 0 or d <= 1.05 * pitch / TILE_PX)
    return level, round(pitch / downsamples[level])


def stack(regions, count):
    """One array of tiles, resized as pcmil does."""
    tiles = np.empty((count, TILE_PX, TILE_PX, 3), np.uint8)
    for tile, region in zip(tiles, regions, strict=True):
        method = cv2.INTER_AREA if len(region) > 1.25 * TILE_PX else cv2.INTER_CUBIC
        cv2.resize(region, (TILE_PX, TILE_PX), tile, interpolation=method)
    return tiles


def cpu_seconds(read, corners):
    start = time.process_time()
    for first in range(0, len(corners), CHUNK_TILES):
        read(corners[first : first + CHUNK_TILES])
    return time.process_time() - start


def openslide_reader(path, pitch):
    import openslide

    slide = openslide.OpenSlide(path)
    level, side = level_and_side(slide.level_downsamples, pitch)

    def read(corners):
        regions = (slide.read_region(corner, level, (side, side)) for corner in corners.tolist())
        return stack((np.asarray(region.convert("RGB")) for region in regions), len(corners))

    return read


def cucim_reader(path, pitch, way):
    from cucim import CuImage

    slide = CuImage(path)
    downsamples = slide.resolutions["level_downsamples"]
    level, side = level_and_side(downsamples, pitch)

    def cached(corners):
        for corner in corners.tolist():
            yield np.asarray(slide.read_region(corner, (side, side), level))

    def batched(corners):
        options = {"batch_size": 8, "num_workers": 1}
        for batch in slide.read_region(corners.tolist(), (side, side), level, **options):
            yield from np.asarray(batch).reshape(-1, side, side, 3)

    def blocks(corners):
        """One read for all the tiles in each square of 8 x 8."""
        squares = np.rint(corners / pitch) // BLOCK_TILES
        for square in np.unique(squares, axis=0):
            inside = corners[(squares == square).all(axis=1)]
            origin = inside.min(axis=0)
            places = np.rint((inside - origin) / downsamples[level]).astype(int)
            size = places.max(axis=0) + side
            block = np.asarray(slide.read_region(origin.tolist(), size.tolist(), level))
            yield from (block[y : y + side, x : x + side] for x, y in places)

    regions = {"cached": cached, "batched": batched, "blocks": blocks}[way]
    return lambda corners: stack(regions(corners), len(corners))


if __name__ == "__main__":
    job_path, way = Path(sys.argv[1]), sys.argv[2]
    # Through a file, because in cuCIM 26.10 a cache set by `CuImage.cache` is never used.
    cache = {"type": "nocache" if way == "blocks" else "per_process"}
    config = job_path.with_name("cucim.json")
    config.write_text(json.dumps({"cache": cache | {"memory_capacity": CUCIM_CACHE_MB}}))
    os.environ["CUCIM_CONFIG_PATH"] = str(config)
    cv2.setNumThreads(1)
    job = json.loads(job_path.read_text())
    # A new process pays once for its cache's memory, and a long job would not notice.
    cpu_seconds(cucim_reader(job["warm_up"], TILE_PX, way), np.array(WARM_UP_CORNERS))
    read = cucim_reader(job["path"], job["pitch"], way)
    print(cpu_seconds(read, np.array(job["corners"])))
