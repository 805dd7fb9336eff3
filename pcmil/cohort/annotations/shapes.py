"""What every outline format is read into."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder

import numpy as np
import shapely
from defusedxml.ElementTree import DefusedXMLParser

MAX_COORDINATE = 1e10  # room for NDPA's nanometres
MAX_XML_DEPTH = 50
UNCLASSIFIED = "unclassified"

AreaMaker = Callable[[np.ndarray], shapely.Geometry | None]


@dataclass(frozen=True)
class Shape:
    name: str
    area: shapely.Geometry | None  # None for a point, a line or a detected cell
    role: str | None = None  # what the format itself says that this shape is for


def coordinates(points: Iterable[Sequence[object]]) -> np.ndarray:
    """(n, 2) numbers. Viewers on some systems write a decimal comma."""
    rows = [[float(str(value).replace(",", ".")) for value in point[:2]] for point in points]
    array = np.array(rows, float).reshape(len(rows), 2)
    if not (np.abs(array) < MAX_COORDINATE).all():
        raise ValueError("a coordinate is not a finite, plausible number")
    return array


def polygon(outline: np.ndarray, holes: Sequence[np.ndarray] = ()) -> shapely.Geometry | None:
    """The area that a viewer fills, even if the outline crosses itself."""
    if len(outline) < 3:
        return None
    drawn = shapely.Polygon(outline, [hole for hole in holes if len(hole) >= 3])
    area = drawn if drawn.is_valid else shapely.make_valid(drawn, method="structure")
    return area if area.area > 0 else None


def rectangle(points: np.ndarray) -> shapely.Geometry | None:
    """From two opposite corners, or from all four in any order."""
    hull = shapely.MultiPoint(points)
    area = hull.envelope if len(points) == 2 else hull.convex_hull
    return area if area.area > 0 else None


def ellipse(points: np.ndarray) -> shapely.Geometry | None:
    """From the corners of the box around it."""
    if len(points) < 2:
        return None
    low, high = points.min(axis=0), points.max(axis=0)
    angles = np.linspace(0, 2 * np.pi, 180, endpoint=False)
    return polygon((low + high + (high - low) * np.c_[np.cos(angles), np.sin(angles)]) / 2)


class _ShallowBuilder(TreeBuilder):
    depth = 0

    def start(self, tag: str, attrs: dict[str, str], /) -> Element:
        self.depth += 1
        if self.depth > MAX_XML_DEPTH:
            raise ValueError(f"it is nested more than {MAX_XML_DEPTH} deep")
        return super().start(tag, attrs)

    def end(self, tag: str, /) -> Element:
        self.depth -= 1
        return super().end(tag)


def parse_xml(path: Path) -> Element:
    parser = DefusedXMLParser(target=_ShallowBuilder())
    parser.feed(path.read_bytes())
    return parser.close()
