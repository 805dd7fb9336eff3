"""A slide's annotations, whether drawn or painted, as the share of each tile in each class."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import shapely

from pcmil.cohort.annotations.masks import Masks
from pcmil.cohort.annotations.outlines import (
    OUTLINE_SUFFIXES,
    Outlines,
    read_outlines,
    read_shapes,
)
from pcmil.cohort.entry import AnnotationFile
from pcmil.errors import CohortError
from pcmil.grid import Frame

MIN_SHARE_ON_SLIDE = 0.5
MIN_SHARE_ON_TISSUE = 0.05  # low, because people ring a thin core with a generous loop
_LIKELY_CAUSES = (
    "They may belong to another slide, have been saved at another level or in µm, or be offset."
)


def is_mask(path: Path) -> bool:
    return path.suffix.lower() not in OUTLINE_SUFFIXES


def read_annotations(
    files: Sequence[AnnotationFile], mapping: Mapping[str, str], frame: Frame
) -> Outlines | Masks:
    require_files(files)
    if all(is_mask(file.path) for file in files):
        return Masks(files, mapping, frame)
    if any(is_mask(file.path) or file.rater for file in files):
        raise CohortError(
            f"{files[0].path}: a slide takes outlines or masks, and `{{rater}}` is for masks only. "
            "Narrow the `annotations` pattern."
        )
    outlines = read_outlines(files, mapping, frame)
    drawn = sum(area.area for area in outlines.areas)
    if frame.size and drawn:
        slide = shapely.box(0, 0, *frame.size)
        share = sum(area.intersection(slide).area for area in outlines.areas) / drawn
        if share < MIN_SHARE_ON_SLIDE:
            raise CohortError(
                f"{1 - share:.0%} of the outlines in {files[0].path} lie outside the slide "
                f"({frame.size[0]} x {frame.size[1]} px). {_LIKELY_CAUSES}"
            )
    return outlines


def require_files(files: Sequence[AnnotationFile]) -> None:
    for file in files:
        if not file.path.is_file():
            raise CohortError(f"{file.path} does not exist. Correct the path, or leave it empty.")
        if file.path.suffix.lower() == ".qpdata":
            raise CohortError(
                f"{file.path} is QuPath's own format. In QuPath, use File > Export objects as "
                "GeoJSON."
            )


def tile_coverage(
    annotations: Outlines | Masks, name: Path, corners: np.ndarray, pitch: float
) -> np.ndarray:
    """(tiles, classes) for a slide's tissue tiles, which the outlines must not miss."""
    shares = annotations.coverage(corners, pitch)
    if isinstance(annotations, Outlines) and len(corners):
        drawn_tiles = sum(area.area for area in annotations.areas) / pitch**2
        if drawn_tiles >= 1 and shares.sum() < MIN_SHARE_ON_TISSUE * min(drawn_tiles, len(corners)):
            raise CohortError(
                f"The outlines in {name} miss the tissue: {shares.sum() / drawn_tiles:.0%} of "
                f"their area is on it. {_LIKELY_CAUSES}"
            )
    return shares


def tissue_shares(path: Path, frame: Frame, corners: np.ndarray, pitch: float) -> np.ndarray:
    """The share of each tile inside a user's tissue mask: any outline, or any value but 0."""
    file = AnnotationFile(path, class_name="tumor")  # any one class will do
    require_files([file])
    if is_mask(path):
        return Masks([file], {}, frame).coverage(corners, pitch)[:, 0]
    areas = [shape.area for shape in read_shapes(path, frame) if shape.role != "cutout"]
    tissue = shapely.union_all([shapely.Polygon(), *areas])
    return Outlines((tissue,), ignored=0).coverage(corners, pitch)[:, 0]
