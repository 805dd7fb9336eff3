"""Aperio ImageScope's XML. Coordinates are level-0 pixels."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from pcmil.cohort.annotations.shapes import (
    AreaMaker,
    Shape,
    coordinates,
    ellipse,
    polygon,
    rectangle,
)


def _box(corners: np.ndarray) -> shapely.Geometry | None:
    # Some exporters give a freehand outline the rectangle's type.
    return rectangle(corners) if len(corners) <= 4 else polygon(corners)


# Type 3 is an arrow, 4 a ruler and 5 a counter.
_AREAS: dict[str, AreaMaker] = {"0": polygon, "1": _box, "2": ellipse}


def read_aperio(root: Element) -> Iterator[Shape]:
    for layer in root.iter("Annotation"):
        layer_name = layer.get("Name") or _attribute(layer) or f"layer {layer.get('Id')}"
        drawn, cut = [], []
        for region in layer.iter("Region"):
            corners = coordinates((v.attrib["X"], v.attrib["Y"]) for v in region.iter("Vertex"))
            make_area = _AREAS.get(region.get("Type", "0"))
            area = make_area(corners) if make_area else None
            name = region.get("Text", "").strip() or _attribute(region) or layer_name
            if area is not None and region.get("NegativeROA") == "1":
                cut.append(area)
            else:
                drawn.append(Shape(name, area))
        # The negative pen cuts only its own layer: another layer may mark what is in the hole.
        cuts = shapely.STRtree(cut)
        for shape in drawn:
            if shape.area is None:
                yield shape
                continue
            holes = [cut[i] for i in cuts.query(shape.area) if not cut[i].contains(shape.area)]
            yield Shape(
                shape.name, shape.area.difference(shapely.union_all(holes)) if holes else shape.area
            )


def _attribute(element: Element) -> str | None:
    """People type the class into an attribute's value, or over its name."""
    for attribute in element.iterfind("Attributes/Attribute"):
        text = attribute.get("Value") or attribute.get("Name")
        if text and text != "Description":
            return text
    return None
