"""ASAP's XML, as in CAMELYON. Coordinates are level-0 pixels from the slide's origin."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from pcmil.cohort.annotations.shapes import (
    UNCLASSIFIED,
    AreaMaker,
    Shape,
    coordinates,
    polygon,
    rectangle,
)

_CAMELYON_GROUPS = {"_0": "tumor", "_1": "tumor", "_2": "cutout", "negative": "cutout"}
_AREAS: dict[str, AreaMaker] = {"polygon": polygon, "spline": polygon, "rectangle": rectangle}


def read_asap(root: Element) -> Iterator[Shape]:
    for annotation in root.iter("Annotation"):
        group = annotation.get("PartOfGroup", "None")
        points = sorted(annotation.iter("Coordinate"), key=lambda p: int(p.get("Order", "0")))
        make_area = _AREAS.get(annotation.get("Type", "polygon").lower())
        corners = coordinates((point.attrib["X"], point.attrib["Y"]) for point in points)
        yield Shape(
            UNCLASSIFIED if group in ("None", "") else group,
            make_area(corners) if make_area else None,
            _CAMELYON_GROUPS.get(group.lower()),
        )
