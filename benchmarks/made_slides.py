"""Cohorts of any size, for timing: copies of one benign and one cancer slide, with outlines."""

import json

import cv2
import numpy as np
import pandas as pd
import shapely
import tifffile

SPLITS = ("train", "val", "train", "test")


def write_cohort(folder, slides, columns, rows):
    """Each slide is a JPEG pyramid at 20x, with columns x rows tiles of tissue inside glass."""
    folder.mkdir(parents=True, exist_ok=True)
    kinds, listed = [_slide(folder, label, columns, rows) for label in (0, 1)[:slides]], []
    for number in range(slides):
        # A reader ignores the tail, which makes each a file of its own.
        (folder / f"{number}.tif").write_bytes(kinds[number % 2] + str(number).encode())
        own = {"path": f"{number}.tif", "label": number % 2, "split": SPLITS[number // 2 % 4]}
        listed.append({"slide_id": f"s{number}", **own, "annotations": f"{number % 2}.geojson"})
    pd.DataFrame(listed).to_csv(folder / "cohort.csv", index=False)
    return folder / "cohort.csv"


def _slide(folder, label, columns, rows):
    width, height = 256 * columns, 256 * rows
    noise = np.random.default_rng(label).integers(0, 90, (height // 8, width // 8, 1), np.uint8)
    tissue = cv2.resize(noise + np.array([150, 70, 130], np.uint8), (width, height))
    shapes = [("Normal", shapely.box(0, 0, width, height))]
    if label:
        tissue[:, : width // 2] //= 2
        shapes.append(("Tumor", shapely.box(0, 0, width // 2, height)))
    features = [
        {"type": "Feature", "geometry": shapely.geometry.mapping(shape)}
        | {"properties": {"classification": {"name": name}}}
        for name, shape in shapes
    ]
    outlines = {"type": "FeatureCollection", "features": features}
    (folder / f"{label}.geojson").write_text(json.dumps(outlines))
    pixels = np.pad(tissue, ((0, 512), (0, 512), (0, 0)), constant_values=243)
    with tifffile.TiffWriter(path := folder / "original") as tiff:
        for step in (1, 4, 16):
            level = cv2.resize(pixels, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)
            scale = {"resolution": (2e4 / step,) * 2, "resolutionunit": 3, "metadata": None}
            tiff.write(
                level, tile=(256, 256), compression="jpeg", subfiletype=int(step > 1), **scale
            )
    return path.read_bytes()
