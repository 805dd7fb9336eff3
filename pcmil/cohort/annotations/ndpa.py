"""Hamamatsu NDP.view's XML. Coordinates are nanometres from the centre of the glass."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from pcmil.cohort.annotations.shapes import UNCLASSIFIED, Shape, coordinates, ellipse, polygon
from pcmil.errors import CohortError
from pcmil.grid import Frame


def read_ndpa(root: Element, frame: Frame) -> Iterator[Shape]:
    if frame.size and not frame.centre_offset_nm:
        raise CohortError(
            "NDPA outlines are placed by offsets that only their own .ndpi slide holds. Use that "
            "slide, or convert the outlines to GeoJSON."
        )

    def pixels(nanometres: np.ndarray) -> np.ndarray:
        # With no slide at hand the position is arbitrary, and areas are still right.
        from_centre = (nanometres - (frame.centre_offset_nm or 0)) / (1000 * frame.mpp)
        return from_centre + np.array(frame.size or (0, 0)) / 2

    def point(element: Element) -> tuple[str | None, str | None]:
        return element.findtext("x"), element.findtext("y")

    for state in root.iter("ndpviewstate"):
        for annotation in state.iter("annotation"):
            area = None
            if annotation.get("type") == "circle":
                centre, radius = coordinates(
                    [point(annotation), [annotation.findtext("radius")] * 2]
                )
                area = ellipse(pixels(np.array([centre - radius, centre + radius])))
            elif annotation.get("type") == "freehand" and annotation.findtext("closed") != "0":
                area = polygon(pixels(coordinates(map(point, annotation.iter("point")))))
            yield Shape((state.findtext("title") or "").strip() or UNCLASSIFIED, area)
