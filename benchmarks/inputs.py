"""Time and memory on large inputs.

python benchmarks/inputs.py table PANDA_TRAIN.csv    `check --no-slides`, and at 10x the rows
python benchmarks/inputs.py outlines TUMOR_036.xml   bags for 100,000 tiles, and at 10x both
python benchmarks/inputs.py flat                     a 5-gigapixel single-level TIFF, with masks
"""

import copy
import shutil
import sys
import tempfile
import time
import zlib
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import simplejpeg
import tifffile
from harness import machine, run_python

import pcmil
from pcmil.cohort.annotations.coverage import read_annotations, tile_coverage
from pcmil.cohort.entry import AnnotationFile, Slide
from pcmil.grid import Frame, Lattice, reading_order
from pcmil.mil.bags import SlideTiles, make_bags
from pcmil.mil.regions import RegionRule
from pcmil.mil.tasks.binary import Binary
from pcmil.settings import shipped_files
from pcmil.slides.tiling import read_tiles
from pcmil.workflows.extraction import choose_tiles

SIDE = 139 * 512  # 5.06 gigapixels


def bags_of(slide, frame, corners):
    lattice = Lattice(128, frame.mpp)
    annotations = read_annotations(slide.annotations, slide.classes, frame)
    coverage = tile_coverage(annotations, slide.annotations[0].path, corners, lattice.pitch)
    return make_bags(SlideTiles(slide, lattice, corners, coverage), RegionRule(), Binary()).bags


def table(folder, source):
    header, *rows = Path(source).read_text().splitlines()
    shutil.copy(shipped_files("recipes")["panda"], folder)
    for times in (1, 10):
        lines = [f"{copy_number}{row}" for copy_number in range(times) for row in rows]
        (folder / "train.csv").write_text("\n".join([header, *lines]))
        cost = run_python("-m", "pcmil", "check", folder / "panda.yaml", "--no-slides")
        print(f"{len(lines):,} rows: {cost.seconds:.1f} s, {cost.peak_gb:.2f} GB")


def outlines(folder, source):
    """The larger case is ten such slides side by side."""
    lattice = Lattice(128, 0.243)
    for times in (1, 10):
        tree = ElementTree.parse(source)
        parent = tree.find("Annotations")
        for number, original in [(n, each) for n in range(1, times) for each in parent]:
            parent.append(copy.deepcopy(original))
            for point in parent[-1].iter("Coordinate"):
                point.set("X", str(float(point.get("X")) + number * 250 * lattice.pitch))
        tree.write(folder / "a.xml")
        size = (int(times * 250 * lattice.pitch), int(400 * lattice.pitch))
        corners = lattice.corners(lattice.cells_over(0, 0, *size))
        slide = Slide("a", None, "cancer", "a", annotations=(AnnotationFile(folder / "a.xml"),))
        start = time.perf_counter()
        bags = bags_of(slide, Frame(lattice.slide_mpp, size), corners)
        seconds, points = time.perf_counter() - start, sum(1 for _ in tree.iter("Coordinate"))
        print(
            f"{len(corners):,} tiles, {points:,} points: {seconds:.2f} s, {len(bags['1mm'])} bags"
        )


def write_flat(path, inside, outside, top, bottom, layout):
    """Rows from `top` to `bottom` hold `inside`. Each kind of piece is compressed only once."""
    rows = 512 if layout == "tiles" else 16
    across = SIDE // 512 if layout == "tiles" else 1
    is_jpeg = layout == "tiles" and inside.ndim == 3

    def encoded(block):
        piece = block if layout == "tiles" else np.concatenate([block[:rows]] * (SIDE // 512), 1)
        return (
            simplejpeg.encode_jpeg(piece, colorsubsampling="420")
            if is_jpeg
            else zlib.compress(piece.tobytes(), 1)
        )

    pieces = [encoded(outside), encoded(inside)]
    tifffile.imwrite(
        path,
        (pieces[top <= y < bottom] for y in range(0, SIDE, rows) for _ in range(across)),
        shape=(SIDE, SIDE, *inside.shape[2:]),
        dtype="u1",
        compression="jpeg" if is_jpeg else "zlib",
        bigtiff=True,
        **({"tile": (512, 512)} if layout == "tiles" else {"rowsperstrip": rows}),
    )


def flat(folder):
    noise = cv2.resize(np.random.default_rng(0).normal(0, 20, (64, 64)), (512, 512))
    tissue = (np.array([220, 150, 190]) + noise[..., None]).clip(0, 255).astype(np.uint8)
    marked = np.full((512, 512), 255, np.uint8)
    (folder / "cohort.yaml").write_text(
        "sources: [{slides: slide.tif, annotations: '{class}_Mask.tif', values: {mpp: 0.5}}]"
    )
    for layout in ("tiles", "strips"):
        write_flat(folder / "slide.tif", tissue, np.full_like(tissue, 243), 0, 50_176, layout)
        for number, name in enumerate(["G3", "G4", "G5", "Normal", "Stroma"]):
            rows = (8192 * number, 8192 * (number + 1))
            write_flat(folder / f"{name}_Mask.tif", marked, 0 * marked, *rows, layout)
        cost = run_python(__file__, "tile_flat", folder)
        print(f"In {layout}: {cost.output.strip()}, {cost.seconds:.0f} s, {cost.peak_gb:.2f} GB")


def tile_flat(_, folder):
    """Find the tissue, decode every tile, and label the regions from the five masks."""
    (slide,) = pcmil.Cohort.read(Path(folder, "cohort.yaml"))
    tiling = choose_tiles(slide, 128, 0.25)
    level, corners = tiling.image.level_for(1), tiling.corners
    chunks = np.array_split(corners, len(corners) // 64)
    count = sum(len(read_tiles(level, chunk, 256, 256)[0]) for chunk in chunks)
    bags = bags_of(slide, tiling.image.frame, corners[reading_order(corners)])
    print(f"{count:,} tiles, {len(bags['1mm'])} bags")


if __name__ == "__main__":
    steps = {step.__name__: step for step in (table, outlines, flat, tile_flat)}
    name, *arguments = sys.argv[1:] or sys.exit(__doc__)
    if name != "tile_flat":
        print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        steps[name](Path(scratch), *arguments)
