"""Tiles a second on one core: pcmil against one OpenSlide read a tile, and against cuCIM.

    python benchmarks/reading.py SLIDE [SLIDE@MPP ...] [--cucim PYTHON]

Each slide given is a row, and the first lends its tissue to made slides of each format. All readers
get the same tiles in the same order, and return arrays of 64 tiles of 256 px. They take turns, and
the best round counts, in CPU time. Opening a slide is not in the rates: pcmil's is under "Plan".
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from harness import machine
from peers import plain_tiles

from pcmil.cohort.entry import Slide
from pcmil.errors import SlideError
from pcmil.grid import TILE_MPP, TILE_PX, Lattice
from pcmil.slides.slide import open_slide
from pcmil.slides.tiling import in_fastest_order, read_tiles, thumbnail
from pcmil.workflows.extraction import choose_tiles

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from builders import write_slide
from scanner_formats import YCBCR_2000, write_jpeg2000, write_ndpi, write_ome

SIDE_PX = 12_288
ROUNDS = 3
SAMPLE_TILES = 16
ROUND_SECONDS = 0.6  # of OpenSlide's time, which sets how many tiles a row reads
FIVE_X = 2.0

jpeg = partial(write_slide, levels=(1, 4, 16), tile=240, compressionargs={"level": 80})
wavelets = partial(write_jpeg2000, levels=(1, 4, 16), psnr=36)
ycbcr_wavelets = partial(wavelets, kind=YCBCR_2000, halve_chroma=True)
ndpi = partial(write_ndpi, levels=(1, 4, 16), interval_px=4096, quality=80)
ome = partial(write_ome, tile=(512, 512), compression="jpeg", compressionargs={"level": 80})

# Name, suffix, writer, the scan's µm/px, and the µm/px at which it is read.
MADE = [
    ("JPEG", ".svs", jpeg, 0.5, (TILE_MPP, FIVE_X)),
    ("JPEG", ".svs", jpeg, 0.25, (TILE_MPP, FIVE_X)),
    ("JPEG", ".svs", jpeg, 0.23, (TILE_MPP,)),
    ("JPEG", ".svs", jpeg, 0.32, (TILE_MPP,)),
    ("JPEG, levels 1 and 2", ".svs", partial(jpeg, levels=(1, 2)), 0.5, (FIVE_X,)),
    ("JPEG, one level", ".svs", partial(jpeg, levels=(1,)), 0.5, (FIVE_X,)),
    ("JPEG 2000, 33005", ".svs", wavelets, 0.5, (TILE_MPP,)),
    ("JPEG 2000, 33005", ".svs", wavelets, 0.25, (TILE_MPP, FIVE_X)),
    ("JPEG 2000, 33003", ".svs", ycbcr_wavelets, 0.25, (TILE_MPP,)),
    ("NDPI", ".ndpi", ndpi, 0.46, (TILE_MPP,)),
    ("NDPI", ".ndpi", ndpi, 0.23, (TILE_MPP, FIVE_X)),
    ("OME-TIFF", ".ome.tif", ome, 0.25, (TILE_MPP,)),
]
COLUMNS = ["Slide", "Scan, µm/px", "Read at", "Tiles", "pcmil", "OpenSlide", "cuCIM", "Plan, ms"]


def repeated_tissue(slide):
    """Sixteen full tiles of a slide, at its own resolution so that they keep their detail."""
    tiling = choose_tiles(slide, TILE_PX * open_slide(slide.path, slide.mpp).mpp, 1)
    corners = tiling.corners[np.linspace(0, len(tiling.corners) - 1, 16).astype(int)]
    tiles, _ = read_tiles(tiling.image.level_for(1), corners, TILE_PX, TILE_PX)
    square = np.vstack([np.hstack(row) for row in np.split(tiles, 4)])
    return np.tile(square, (SIDE_PX // len(square),) * 2 + (1,))


def plan(slide, mpp):
    """The tiles, and the CPU seconds before the first can be read, or None if it has no tissue."""
    start = time.process_time()
    with suppress(SlideError):
        tiling = choose_tiles(slide, TILE_PX * mpp, 0.25)
        thumbnail(tiling.overview, tiling.tissue, tiling.corners, tiling.lattice.pitch)
        open_slide(slide.path, slide.mpp).level_for(mpp / tiling.image.mpp)
        return tiling.corners, time.process_time() - start
    image = open_slide(slide.path, slide.mpp)  # a fluorescence scan is read whole
    lattice, striped = Lattice(TILE_PX * mpp, image.mpp), image.level_for(1).striped
    return lattice.corners(in_fastest_order(lattice.cells_over(*image.bounds), striped)), None


def affordable(path, pitch, corners):
    """About as many tiles as OpenSlide reads in a round."""
    sample = corners[:SAMPLE_TILES]
    seconds = plain_tiles.cpu_seconds(plain_tiles.openslide_reader(path, pitch), sample)
    return corners[: SAMPLE_TILES * math.ceil(ROUND_SECONDS / seconds)]


def cucim_seconds(python, job, way):
    command = [python, plain_tiles.__file__, job, way]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def race(slide, mpp, corners, cucim, folder):
    """The best seconds of each reader. cuCIM goes on in whichever way wins the first round."""
    image = open_slide(slide.path, slide.mpp)
    pitch = TILE_PX * mpp / image.mpp
    corners = affordable(slide.path, pitch, corners)
    job, paths = folder / "job.json", {"path": str(slide.path), "warm_up": str(folder / "warm.svs")}
    job.write_text(json.dumps({**paths, "pitch": pitch, "corners": corners.tolist()}))
    ways = plain_tiles.CUCIM_WAYS if cucim and slide.path.suffix != ".ndpi" else ()
    seconds = {"pcmil": [], "OpenSlide": [], "cuCIM": []}
    for _ in range(ROUNDS):
        ours = partial(read_tiles, image.level_for(mpp / image.mpp), pitch=pitch, tile_px=TILE_PX)
        seconds["pcmil"].append(plain_tiles.cpu_seconds(ours, corners))
        theirs = plain_tiles.openslide_reader(slide.path, pitch)
        seconds["OpenSlide"].append(plain_tiles.cpu_seconds(theirs, corners))
        by_way = {way: cucim_seconds(cucim, job, way) for way in ways}
        seconds["cuCIM"] += by_way.values()
        ways = sorted(by_way, key=by_way.get)[:1]
    return len(corners), {name: min(times, default=None) for name, times in seconds.items()}


def row(name, slide, mpp, cucim, folder):
    plans = [plan(slide, mpp) for _ in range(2)]
    tiles, best = race(slide, mpp, plans[0][0], cucim, folder)
    absent = "no NDPI" if cucim else "not measured"
    rivals = [
        f"{tiles / seconds:,.0f} ({seconds / best['pcmil']:.2f}x)" if seconds else absent
        for seconds in (best["OpenSlide"], best["cuCIM"])
    ]
    planning = f"{1000 * min(seconds for _, seconds in plans):.0f}" if plans[0][1] else ""
    scan = f"{open_slide(slide.path, slide.mpp).mpp:.3g}"
    show([name, scan, f"{mpp:g}", tiles, f"{tiles / best['pcmil']:,.0f}", *rivals, planning])


def show(cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def given_slide(argument):
    path, _, mpp = argument.partition("@")
    return Slide("", Path(path), None, "", mpp=float(mpp) if mpp else None)


def main(slides, cucim, folder):
    print(f"Tiles/s on one of {machine()}. In brackets, pcmil's rate over that one.\n")
    show(COLUMNS)
    show(["---"] * len(COLUMNS))
    pixels = repeated_tissue(slides[0])
    jpeg(folder / "warm.svs", np.full((plain_tiles.WARM_UP_PX,) * 2 + (3,), 200, np.uint8))
    for slide in slides:
        row(slide.path.name, slide, TILE_MPP, cucim, folder)
    for name, suffix, write, scan_mpp, read_mpps in MADE:
        path = write(folder / f"made{suffix}", pixels, scan_mpp)
        for mpp in read_mpps:
            row(f"Made {name}", Slide("", path, None, ""), mpp, cucim, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("slides", nargs="+", type=given_slide, metavar="SLIDE[@MPP]")
    parser.add_argument("--cucim", metavar="PYTHON", help="an interpreter that has cuCIM")
    options = parser.parse_args()
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as scratch:
        main(options.slides, options.cucim, Path(scratch))
