"""Regions as QuPath objects.

Nested regions may disagree, so only one context is written as annotations. The finest is also
written as QuPath's tiles, each with the scores of every region that it lies in.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import shapely

from pcmil.reports.maps.geometry import region_shapes
from pcmil.reports.maps.slide_map import SlideMap

# Names that the cohort's reader knows without a mapping.
CANCER = {"name": "Tumor", "color": [200, 0, 0]}
NON_CANCER = {"name": "Benign", "color": [69, 117, 180]}


def render_geojson(slide_map: SlideMap, context: str) -> bytes:
    features: list[dict[str, Any]] = []
    if contexts := slide_map.contexts:
        features += _objects(slide_map, "annotation", context, [context])
        features += _objects(slide_map, "tile", contexts[-1], contexts)
    collection = {"type": "FeatureCollection", "features": features}
    return json.dumps(collection, separators=(",", ":"), allow_nan=False).encode()


def _objects(
    slide_map: SlideMap, kind: str, context: str, measured: Sequence[str]
) -> Iterator[dict[str, Any]]:
    scores, shapes = slide_map.regions[context], region_shapes(slide_map, context)
    # QuPath counts from the corner of the scanned area, and we from the slide's origin.
    origin = np.array((slide_map.frame.bounds or (0, 0))[:2])
    moved = shapely.transform(list(shapes.values()), lambda points: points - origin)
    geometries = shapely.to_geojson(shapely.orient_polygons(moved))
    _, a_tile = np.unique(slide_map.region_of_tiles(context), return_index=True)
    columns = {}
    for other in measured:
        rows, others = slide_map.region_of_tiles(other)[a_tile], slide_map.regions[other]
        columns[f"Probability {other}"] = others.probability[rows].astype(float).round(6).tolist()
        columns[f"Called {other}"] = others.called[rows].astype(int).tolist()
        if others.zoomed is not None:
            columns[f"Zoomed {other}"] = others.zoomed[rows].astype(int).tolist()
    for index, row in enumerate(shapes):
        properties = {
            "objectType": kind,
            "classification": CANCER if scores.called[row] else NON_CANCER,
            "isLocked": True,
            "measurements": {name: values[index] for name, values in columns.items()},
        }
        if scores.names is not None:
            properties["name"] = str(scores.names[row])
        geometry = json.loads(geometries[index])
        yield {"type": "Feature", "geometry": geometry, "properties": properties}
