"""Time all that is drawn for one large slide, and an index of many.

    python benchmarks/maps.py
    python benchmarks/maps.py --tiles 100000 --pixels

The tissue is ragged and the scores are random, which makes more edges than a real slide has.
`--pixels` also reads a backdrop from a slide file of noise, which JPEG compresses badly. To keep
that file small, it is scanned at 8 µm/px, so its top tiles cost less than real ones.
"""

import argparse
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import tifffile
from harness import machine

from pcmil.grid import PAPER_TILE_UM, REGION_UM, Frame, Lattice


def ragged_tissue(tiles, rng):
    """(column, row) of tiles that fill 70% of a square."""
    side = int((tiles / 0.7) ** 0.5) + 1
    height = cv2.GaussianBlur(rng.normal(size=(side, side)), (0, 0), 2)
    chosen = np.sort(np.argsort(height, axis=None)[:tiles])
    return np.column_stack([chosen % side, chosen // side]), side


@contextmanager
def timed(what):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(f"{what}: {time.perf_counter() - wall:.2f} s ({time.process_time() - cpu:.2f} s of CPU)")


def main(folder, tiles, with_pixels):
    print(f"{tiles:,} tiles on {machine()}")
    with timed("Imports"):
        from pcmil.reports.maps.backdrop import make_backdrop
        from pcmil.reports.maps.files import write_maps
        from pcmil.reports.maps.index import IndexRow, write_index
        from pcmil.reports.maps.slide_map import RegionScores, SlideMap
        from pcmil.slides.slide import open_slide

    rng, mpp, slide = np.random.default_rng(0), 8 if with_pixels else 0.2527, None
    lattice = Lattice(PAPER_TILE_UM, mpp)
    cells, side = ragged_tissue(tiles, rng)
    corners, regions = lattice.corners(cells), {}
    for context in REGION_UM:
        found = np.unique(lattice.regions(corners, context), axis=0)
        probability = rng.random(len(found))
        regions[context] = RegionScores(found, probability, probability > 0.5)
    attention = rng.dirichlet(np.ones(tiles))
    slide_map = SlideMap(
        "large", Frame(mpp), lattice, corners, attention, regions, 0.99, "cancer", 800, "random"
    )
    if with_pixels:
        noise = rng.integers(256, size=(16 * side, 16 * side, 3), dtype=np.uint8)
        tifffile.imwrite(folder / "large.tif", noise, tile=(256, 256), compression="jpeg")
        slide = open_slide(folder / "large.tif", mpp)

    with timed("Backdrop, PNG, GeoJSON and page"):
        paths = write_maps(folder, slide_map, make_backdrop(slide_map, slide))
    rows = [IndexRow(f"s{n}", p, "cancer", 10 * p) for n, p in enumerate(rng.random(10_000))]
    with timed("Index of 10,000 slides"):
        paths.append(write_index(folder, rows))
    for path in paths:
        print(f"{path.name}: {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiles", type=int, default=100_000)
    parser.add_argument("--pixels", action="store_true")
    parser.add_argument("--out", type=Path, help="keep the files in this folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        main(out, arguments.tiles, arguments.pixels)
