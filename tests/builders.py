"""Small real files for tests: slides, outlines, masks, cohorts and feature stores."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import shapely
import tifffile

from pcmil.features.recipe import Recipe
from pcmil.features.shard import Shard, SlideSource
from pcmil.features.store import Store

GLASS, PINK, DARK_PURPLE = (243, 243, 243), (222, 150, 190), (60, 25, 95)
TINY = {"encoder": "resnet18", "input_px": 32}


def texture(height, width, colour=PINK, seed=0, contrast=25):
    """Smooth blotches, so that JPEG keeps them and a shifted read looks different."""
    noise = np.random.default_rng(seed).normal(0, contrast, (height // 16 + 2, width // 16 + 2, 1))
    blotches = cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)[..., None]
    return (np.array(colour) + blotches).clip(0, 255).astype(np.uint8)


def section(width=1536, height=1024, box=(256, 256, 1280, 768), seed=0):
    """Glass with one rectangle of tissue: by default 4 x 2 whole tiles at 0.5 µm/px."""
    pixels = np.full((height, width, 3), GLASS, np.uint8)
    left, top, right, bottom = box
    pixels[top:bottom, left:right] = texture(bottom - top, right - left, seed=seed)
    return pixels


def write_slide(path, pixels, mpp=0.5, levels=(1, 4), tile=256, compression="jpeg", **options):
    """A pyramidal TIFF, or an Aperio one if the name ends in .svs. `mpp=None` states none."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    is_aperio = path.suffix == ".svs"
    with tifffile.TiffWriter(path) as tiff:
        for downsample in levels:
            size = (pixels.shape[1] // downsample, pixels.shape[0] // downsample)
            stated = (
                {"resolution": (1e4 / mpp / downsample,) * 2, "resolutionunit": 3} if mpp else {}
            )
            tiff.write(
                cv2.resize(pixels, size, interpolation=cv2.INTER_AREA),
                tile=tile and (tile, tile),
                compression=compression,
                photometric="rgb",
                description=f"Aperio Image Library\n|MPP = {mpp}" if is_aperio else None,
                subfiletype=int(downsample > 1 and not is_aperio),
                metadata=None,
                **stated,
                **options,
            )
    return path


def damage_tile(path, index, page=0):
    """Cut a stored JPEG tile short inside its data, which lenient decoders accept."""
    with tifffile.TiffFile(path) as tiff:
        offset, length = tiff.pages[page].dataoffsets[index], tiff.pages[page].databytecounts[index]
    with Path(path).open("r+b") as file:
        file.seek(offset + length * 2 // 3)
        file.write(b"\xff\xd9")


def write_geojson(path, *shapes):
    """Each shape is (class name, geometry)."""
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(geometry),
            "properties": {"objectType": "annotation", "classification": {"name": name}},
        }
        for name, geometry in shapes
    ]
    return write_text(path, json.dumps({"type": "FeatureCollection", "features": features}))


def write_asap(path, *shapes):
    """Each shape is (group, type, points)."""
    body = "".join(
        f'<Annotation Type="{kind}" PartOfGroup="{group}"><Coordinates>'
        + "".join(f'<Coordinate Order="{i}" X="{x}" Y="{y}"/>' for i, (x, y) in enumerate(points))
        + "</Coordinates></Annotation>"
        for group, kind, points in shapes
    )
    return write_text(
        path, f"<ASAP_Annotations><Annotations>{body}</Annotations></ASAP_Annotations>"
    )


def write_text(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8", newline="")
    return Path(path)


def write_cohort(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)
    return Path(path)


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def split_of(index):
    return ("train", "val", "train", "test")[index // 2 % 4]


def featured_cohort(folder, rows, features, columns=8, store="store"):
    """A cohort and its store, without images: a slide for each row and its (tiles, width) array."""
    width, store = features[0].shape[1], Store(folder / store)
    recipe = Recipe(encoder="planted", weights_sha256="0", pooling="mean", width=width, input_px=32)
    store.adopt(recipe, None)
    rows = [{"slide_id": f"s{index:03d}"} | row for index, row in enumerate(rows)]
    for row, values in zip(rows, features, strict=True):
        corners = 256 * np.stack(np.divmod(np.arange(len(values)), columns)[::-1], axis=1)
        name, size = row["slide_id"], tuple(corners.max(axis=0) + 256)
        source = SlideSource(
            slide_id=name, sha256=name, mpp=0.5, mpp_given=False, size=size, bounds=None
        )
        store.write(Shard.of(recipe, source, corners, values.astype(np.float16)))
    return write_cohort(folder / "cohort.csv", rows), store


def planted_cohort(folder, slides=24, width=16, signal=2.5, store="store"):
    """Odd slides hold a 1 mm square of shifted features.

    Each slide is 24 x 8 tiles, annotated throughout: three regions at 1 mm, two at 2 and one at 4.
    """
    rows, features, whole = [], [], shapely.box(0, 0, 6144, 2048)
    for index in range(slides):
        rng, name, is_cancer = np.random.default_rng(index), f"s{index:02d}", index % 2
        features.append(rng.normal(5, 1, (24 * 8, width)))
        shapes = [("Normal", whole)]
        if is_cancer:
            region = rng.integers(3)
            features[-1][np.arange(24 * 8) % 24 // 8 == region, :4] += signal
            shapes.append(("Tumor", shapely.box(2048 * region, 0, 2048 * (region + 1), 2048)))
        write_geojson(folder / f"{name}.geojson", *shapes)
        rows.append(
            {
                "slide_id": name,
                "label": "cancer" if is_cancer else "benign",
                "split": split_of(index),
                "patient_id": f"p{index // 2}",
                "dataset": f"lab{index // 8 % 2}",
                "annotations": f"{name}.geojson",
            }
        )
    return featured_cohort(folder, rows, features, columns=24, store=store)


def slide_cohort(folder, slides=8):
    """Annotated slides of 10 x 8 tiles, which is two chunks each."""
    rows = []
    for index in range(slides):
        pixels = texture(2048, 2560, seed=index)
        shapes = [("Normal", shapely.box(0, 0, 2560, 2048))]
        if index % 2:
            pixels[:, :1536] = texture(2048, 1536, DARK_PURPLE, seed=index, contrast=8)
            shapes.append(("Tumor", shapely.box(0, 0, 1536, 2048)))
        write_slide(folder / f"s{index}.tif", pixels)
        write_geojson(folder / f"s{index}.geojson", *shapes)
        files = {"path": f"s{index}.tif", "annotations": f"s{index}.geojson"}
        rows.append(
            {"slide_id": f"s{index}", "label": index % 2, "split": split_of(index), **files}
        )
    return write_cohort(folder / "cohort.csv", rows)


def command(*arguments):
    return [sys.executable, "-m", "pcmil", *map(str, arguments)]


def run_pcmil(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)
