"""Drawn outlines of any format, resolved into one area for each class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args
from xml.etree.ElementTree import ParseError

import numpy as np
import shapely

from pcmil.cohort.annotations.aperio import read_aperio
from pcmil.cohort.annotations.asap import read_asap
from pcmil.cohort.annotations.classes import CLASSES, PATTERNS, role_of, unknown_classes
from pcmil.cohort.annotations.ndpa import read_ndpa
from pcmil.cohort.annotations.qupath import read_qupath
from pcmil.cohort.annotations.shapes import Shape, parse_xml
from pcmil.cohort.entry import AnnotationFile
from pcmil.cohort.source import Role
from pcmil.errors import CohortError
from pcmil.grid import Frame

MAX_BYTES = 256 << 20
NESTED_SHARE = 0.9  # a hand that draws one outline inside another may stray over its edge
TILES_CLIPPED_TOGETHER = 16


@dataclass(frozen=True)
class Outlines:
    areas: tuple[shapely.Geometry, ...]  # one for each of CLASSES, disjoint, in level-0 pixels
    ignored: int  # points, lines and detections
    graded: Mapping[str, list[shapely.Geometry]] = field(default_factory=dict)  # by pattern

    def areas_px(self) -> np.ndarray:
        return shapely.area(self.areas)

    def coverage(self, corners: np.ndarray, pitch: float) -> np.ndarray:
        """(tiles, classes): the exact share of each tile that each class covers."""
        shares = np.zeros((len(corners), len(self.areas)), np.float32)
        for column, area in enumerate(self.areas):
            _cover(area, corners, pitch, np.arange(len(corners)), shares[:, column])
        return shares

    def pattern_coverage(self, corners: np.ndarray, pitch: float) -> np.ndarray:
        """(tiles, PATTERNS): the same, for the tumour that was given a Gleason pattern."""
        drawn = {"cutout": [], "ignore": [], **self.graded}
        areas = tuple(area & self.areas[0] for area in _resolve(drawn, tuple(PATTERNS)))
        return Outlines(areas, 0).coverage(corners, pitch)


def read_shapes(path: Path, frame: Frame) -> list[Shape]:
    if path.stat().st_size > MAX_BYTES:
        raise CohortError(f"{path} is over {MAX_BYTES >> 20} MB. Export it without detections.")
    try:
        if path.suffix.lower() in (".geojson", ".json"):
            return list(read_qupath(path, frame))
        root = parse_xml(path)
        if root.tag == "ASAP_Annotations":
            return list(read_asap(root))
        if root.tag == "Annotations":
            return list(read_aperio(root))
        if root.tag == "annotations":
            return list(read_ndpa(root, frame))
        raise ValueError(f"it starts with <{root.tag[:40]}>")
    except CohortError as error:
        raise CohortError(f"{path}: {error}") from None
    except (
        *(ParseError, ValueError, LookupError, TypeError, AttributeError),
        *(RecursionError, shapely.errors.ShapelyError),
    ) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else repr(error)
        raise CohortError(
            f"{path} cannot be read as QuPath GeoJSON, ASAP XML, Aperio XML or NDPA "
            f"({reason[:200]}). Export it again from the viewer."
        ) from error


def read_outlines(
    files: Sequence[AnnotationFile], mapping: Mapping[str, str], frame: Frame
) -> Outlines:
    drawn: dict[str, list[shapely.Geometry]] = {role: [] for role in get_args(Role)}
    ignored = 0
    for file in files:
        unknown = []
        for shape in read_shapes(file.path, frame):
            name = file.class_name or shape.name
            if shape.area is None:
                ignored += 1
            elif role := role_of(name, mapping, shape.role):
                drawn[role].append(shape.area)
            else:
                unknown.append(name)
        if unknown:
            raise unknown_classes(file.path, unknown)
    graded = {pattern: drawn[pattern] for pattern in PATTERNS}
    drawn["tumor"] += [area for areas in graded.values() for area in areas]
    return Outlines(_resolve(drawn, CLASSES), ignored, graded)


def _resolve(
    drawn: Mapping[str, list[shapely.Geometry]], classes: Sequence[str]
) -> tuple[shapely.Geometry, ...]:
    """An outline drawn inside another wins over it. In any other overlap the earlier class wins."""
    cutouts = shapely.STRtree(drawn["cutout"])
    taken, areas = shapely.Polygon(), []
    for rank, name in enumerate(classes):
        others = (*classes[rank + 1 :], "ignore")
        weaker = shapely.STRtree([area for other in others for area in drawn[other]])
        parts = []
        for area in drawn[name]:
            holes = [cut for cut in _touching(cutouts, area) if not _is_inside(area, cut)]
            holes += [other for other in _touching(weaker, area) if _is_inside(other, area)]
            parts.append(area.difference(shapely.union_all(holes)) if holes else area)
        areas.append(shapely.union_all([shapely.Polygon(), *parts]).difference(taken))
        taken = taken.union(areas[-1])
    return tuple(areas)


def _touching(tree: shapely.STRtree, area: shapely.Geometry) -> np.ndarray:
    return tree.geometries[tree.query(area, "intersects")]


def _is_inside(inner: shapely.Geometry, outer: shapely.Geometry) -> bool:
    if inner.area >= NESTED_SHARE * outer.area:
        return False
    shapely.prepare(outer)  # or each of many glands would be cut against one long outline
    return outer.contains(inner) or inner.intersection(outer).area >= NESTED_SHARE * inner.area


def _cover(
    area: shapely.Geometry, corners: np.ndarray, pitch: float, tiles: np.ndarray, out: np.ndarray
) -> None:
    """Halve the tiles and the area together, so that no tile is cut against a whole outline."""
    if not len(tiles):
        return
    low, high = corners[tiles].min(axis=0), corners[tiles].max(axis=0) + pitch
    box = shapely.box(*low, *high)
    area = area.intersection(box)
    if area.area == 0:
        return
    if area.area >= box.area * (1 - 1e-12):
        out[tiles] = 1
    elif len(tiles) <= TILES_CLIPPED_TOGETHER:
        boxes = shapely.box(*corners[tiles].T, *(corners[tiles].T + pitch))
        out[tiles] = shapely.area(shapely.intersection(area, boxes)) / pitch**2
    else:
        order = np.argsort(corners[tiles, np.argmax(high - low)], kind="stable")
        for half in np.array_split(tiles[order], 2):
            _cover(area, corners, pitch, half, out)
