"""GeoJSON, as every version of QuPath writes it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from pcmil.cohort.annotations.shapes import UNCLASSIFIED, Shape, coordinates, polygon
from pcmil.grid import Frame

_NOT_DRAWN = {"detection", "cell", "tile", "tmaCore", "root"}
_NOT_DRAWN |= {"PathDetectionObject", "PathCellObject", "PathTileObject", "TMACoreObject"}


def read_qupath(path: Path, frame: Frame) -> Iterator[Shape]:
    # QuPath counts from the corner of the scanned area, and we from the slide's origin.
    origin = np.array(frame.bounds[:2] if frame.bounds else (0, 0))
    for feature in _features(json.loads(path.read_bytes())):
        properties = feature.get("properties") or {}
        kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")
        name = _class_name(properties)
        # By QuPath's convention, a class such as `Ignore*` is left out of measurements.
        role = "ignore" if name.endswith("*") else None
        if kind in _NOT_DRAWN:
            yield Shape(name, None)
        else:
            yield from (Shape(name, area, role) for area in _areas(feature["geometry"], origin))


def _features(document: Any) -> Iterator[dict[str, Any]]:
    if isinstance(document, list):
        for item in document:
            yield from _features(item)
    elif document["type"] == "FeatureCollection":
        yield from _features(document["features"])
    elif document["type"] == "Feature":
        yield document
        yield from _features((document.get("properties") or {}).get("childObjects", []))
    else:
        yield {"geometry": document}


def _class_name(properties: dict[str, Any]) -> str:
    classification = properties.get("classification")
    if isinstance(classification, dict):
        classification = classification.get("name") or ": ".join(classification.get("names", ()))
    return str(classification or properties.get("name") or UNCLASSIFIED)


def _areas(geometry: Any, origin: np.ndarray) -> Iterator[shapely.Geometry | None]:
    kind = geometry["type"] if geometry else None
    if kind == "GeometryCollection":
        for part in geometry["geometries"]:
            yield from _areas(part, origin)
    elif kind in ("Polygon", "MultiPolygon"):
        for rings in (
            geometry["coordinates"] if kind == "MultiPolygon" else [geometry["coordinates"]]
        ):
            outline, *holes = [coordinates(ring) + origin for ring in rings or [[]]]
            yield polygon(outline, holes)
    elif kind in (None, "Point", "MultiPoint", "LineString", "MultiLineString"):
        yield None
    else:
        raise ValueError(f"{str(kind)[:40]!r} is no GeoJSON geometry")
