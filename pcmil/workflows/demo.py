"""A small cohort of synthetic needle biopsies. It shows the workflow and proves nothing medical."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import shapely
import tifffile

from pcmil.errors import PcmilError
from pcmil.grid import TILE_MPP
from pcmil.reports.spreadsheets import write_csv
from pcmil.storage import write_json, writing

SLIDES = 32
INPUT_PX = 96
WIDTH, HEIGHT = 10_240, 2_048  # 5.1 by 1 mm: two regions at 4 mm, three at 2 and five at 1
_DRAWN_SMALLER = 2
_SPLIT_OF_PATIENT = ("train", "val", "train", "test")
_GLASS, _STROMA, _CYTOPLASM, _NUCLEUS = (
    (244, 244, 244),
    (226, 156, 190),
    (196, 132, 190),
    (92, 52, 140),
)


def make_demo_cohort(folder: Path) -> Path:
    """Write whatever is missing, and return the cohort table's path."""
    table = folder / "cohort.csv"
    if table.exists() and b"synthetic-00" not in table.read_bytes():
        raise PcmilError(f"{table} is not the demo's own. Give `pcmil demo` another folder.")
    with ThreadPoolExecutor(4) as threads:
        rows = list(threads.map(lambda index: _make_slide(folder, index), range(SLIDES)))
    write_csv(table, pd.DataFrame(rows))
    return table


def _make_slide(folder: Path, index: int) -> dict[str, str]:
    rng, slide_id = np.random.default_rng(index), f"synthetic-{index:02d}"
    patient, is_cancer = index // 2, index % 2 == 1
    along = np.linspace(150, WIDTH - 150, 40)
    wave = HEIGHT / 2 + 120 * np.sin(along / 1500 + rng.uniform(0, 6))
    core = shapely.LineString(np.c_[along, wave]).buffer(720, cap_style="flat")
    start = rng.uniform(0, 0.6 * WIDTH)
    lesion = shapely.box(start, 0, start + rng.uniform(0.25, 0.45) * WIDTH, HEIGHT)
    tumor = core & lesion if is_cancer else shapely.Polygon()
    slide, annotations = Path(f"slides/{slide_id}.tif"), Path(f"annotations/{slide_id}.geojson")
    if not (folder / slide).exists():
        _write_slide(folder / slide, _paint(core, tumor, rng))
    features = [
        {
            "type": "Feature",
            "geometry": json.loads(shapely.to_geojson(area)),
            "properties": {"objectType": "annotation", "classification": {"name": name}},
        }
        for name, area in (("Tumor", tumor), ("Normal", core - tumor))
        if not area.is_empty
    ]
    write_json(folder / annotations, {"type": "FeatureCollection", "features": features})
    return {
        "slide_id": slide_id,
        "path": slide.as_posix(),
        "label": "cancer" if is_cancer else "benign",
        "split": _SPLIT_OF_PATIENT[patient % len(_SPLIT_OF_PATIENT)],
        "patient_id": f"synthetic-patient-{patient:02d}",
        "dataset": "synthetic",
        "annotations": annotations.as_posix(),
    }


def _paint(core: shapely.Geometry, tumor: shapely.Geometry, rng: np.random.Generator) -> np.ndarray:
    """Benign glands are large and sparse; malignant ones are small and crowded."""
    pixels = np.full((HEIGHT // _DRAWN_SMALLER, WIDTH // _DRAWN_SMALLER, 3), _GLASS, np.uint8)
    stain = rng.normal(0, 6, 3)

    def scatter(area: shapely.Geometry, count: int) -> list[list[int]]:
        points = rng.uniform(0, (WIDTH, HEIGHT), (count, 2))
        inside = points[shapely.contains_xy(area, *points.T)]
        return (inside / _DRAWN_SMALLER).astype(int).tolist()

    def disc(centre: list[int], radius: float, colour: tuple[int, ...]) -> None:
        cv2.circle(
            pixels, centre, round(radius), (colour + stain * (colour != _GLASS)).tolist(), -1
        )

    outline = shapely.get_coordinates(core) / _DRAWN_SMALLER
    cv2.fillPoly(pixels, [outline.astype(np.int32)], (_STROMA + stain).tolist())
    for centre in scatter(core, 5000):
        disc(centre, 3, _NUCLEUS)
    for area, count, radii in ((core - tumor, 330, (20, 60)), (tumor, 1500, (12, 30))):
        for centre in scatter(area, count):
            radius = rng.uniform(*radii)
            disc(centre, radius, _CYTOPLASM)
            disc(centre, 0.55 * radius, _GLASS)
            for angle in np.arange(0, 2 * np.pi, 12 / radius):
                offset = 0.85 * radius * np.array([np.cos(angle), np.sin(angle)])
                disc((centre + offset).astype(int).tolist(), 4, _NUCLEUS)
    return cv2.resize(pixels, (WIDTH, HEIGHT))


def _write_slide(path: Path, pixels: np.ndarray) -> None:
    with writing(path) as file, tifffile.TiffWriter(file) as tiff:
        for downsample in (1, 8):
            size = (WIDTH // downsample, HEIGHT // downsample)
            tiff.write(
                cv2.resize(pixels, size, interpolation=cv2.INTER_AREA),
                tile=(256, 256),
                compression="jpeg",
                photometric="rgb",
                subfiletype=int(downsample > 1),
                description="Synthetic slide drawn by pcmil demo. It is not tissue.",
                resolution=(1e4 / TILE_MPP / downsample,) * 2,
                resolutionunit="CENTIMETER",
                metadata=None,
            )
