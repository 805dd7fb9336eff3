"""A slide's annotations, whether drawn or painted, as the share of each tile in each class."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import shapely

from pcmil.cohort.annotations.classes import role_of
from pcmil.cohort.annotations.masks import Masks
from pcmil.cohort.annotations.outlines import (
    Outlines,
    read_outlines,
    read_shapes,
)
from pcmil.cohort.entry import AnnotationFile
from pcmil.cohort.patterns import OUTLINE_EXTENSIONS, without_extension
from pcmil.errors import CohortError
from pcmil.grid import Frame

MIN_SHARE_ON_SLIDE = 0.5
MIN_SHARE_ON_TISSUE = 0.05  # low, because people ring a thin core with a generous loop
_LIKELY_CAUSES = (
    "They may belong to another slide, have been saved at another level or in µm, or be offset."
)


def is_mask(path: Path) -> bool:
    return not path.name.lower().endswith(OUTLINE_EXTENSIONS)


def read_annotations(
    files: Sequence[AnnotationFile], mapping: Mapping[str, str], frame: Frame
) -> Outlines | Masks:
    require_usable(files, mapping)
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


def require_usable(files: Sequence[AnnotationFile], mapping: Mapping[str, str]) -> None:
    """What can be told without opening them."""
    for file in files:
        if not file.path.is_file():
            raise CohortError(f"{file.path} does not exist. Correct the path, or leave it empty.")
        if file.path.suffix.lower() == ".qpdata":
            raise CohortError(
                f"{file.path} is QuPath's own format. In QuPath, use File > Export objects as "
                "GeoJSON."
            )
        if without_extension(file.path.name) == file.path.name:
            raise CohortError(
                f"{file.path} is no annotation file. Give outlines (.geojson, .json, .xml, .ndpa) "
                "or a mask (.tif, .png)."
            )
        if is_mask(file.path) and not (file.class_name or mapping):
            raise CohortError(
                f"{file.path} is a mask, and the cohort does not say what its values mean. In a "
                "cohort YAML, sort them into `classes: {tumor: [...], normal: [...]}`."
            )


def tile_coverage(
    annotations: Outlines | Masks,
    name: Path,
    corners: np.ndarray,
    pitch: float,
    graded: bool = False,
) -> np.ndarray:
    """(tiles, classes) for a slide's tissue tiles, which the outlines must not miss.

    `graded` adds a column for each Gleason pattern.
    """
    shares = annotations.coverage(corners, pitch)
    # A mask's areas cost another pass over it, so they are only asked for if it marks no tile.
    if len(corners) and (isinstance(annotations, Outlines) or not shares.any()):
        marked, found = annotations.areas_px() / pitch**2, shares.sum(axis=0)
        for what, part in (("annotations", slice(None)), ("tumour annotations", slice(1))):
            tiles, on_tissue = marked[part].sum(), found[part].sum()
            if tiles >= 1 and on_tissue < MIN_SHARE_ON_TISSUE * min(tiles, len(corners)):
                raise CohortError(
                    f"The {what} in {name} miss the tissue: {on_tissue / tiles:.0%} of their area "
                    f"is on it. {_LIKELY_CAUSES}"
                )
    return np.hstack([shares, annotations.pattern_coverage(corners, pitch)]) if graded else shares


def tissue_shares(path: Path, frame: Frame, corners: np.ndarray, pitch: float) -> np.ndarray:
    """The share of each tile inside a user's tissue mask: any outline, or any value but 0."""
    file = AnnotationFile(path, class_name="tumor")  # any one class will do
    require_usable([file], {})
    if is_mask(path):
        return Masks([file], {}, frame).coverage(corners, pitch)[:, 0]
    drawn, cut = [shapely.Polygon()], [shapely.Polygon()]
    for shape in read_shapes(path, frame):
        (cut if role_of(shape.name, {}, shape.role) == "cutout" else drawn).append(shape.area)
    tissue = shapely.union_all(drawn) - shapely.union_all(cut)
    return Outlines((tissue,), ignored=0).coverage(corners, pitch)[:, 0]
