"""Tiles and regions as shapes and pixels. A box here is (left, top, right, bottom) at level 0."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from pcmil.grid import REGION_UM
from pcmil.reports.maps.slide_map import SlideMap

RASTER_PX_A_TILE = 4  # so that a tile off the lattice is drawn within an eighth of its side
MAX_RASTER_PX = 2048
MAX_OUTLINE_POINTS = 50_000  # of one class
OUTLINE_TOLERANCE_UM = 1.0


def footprints(slide_map: SlideMap) -> np.ndarray:
    """(n, 4): the box that each tile stands for, which is its middle if tiles overlap."""
    pitch, overlap = slide_map.lattice.pitch, slide_map.lattice.overlap
    starts = slide_map.corners.reshape(-1, 2) + round(pitch * overlap / 2)
    stops = starts + pitch * (1 - overlap)
    # A fractional pitch would leave slivers, so a tile ends where a neighbour starts.
    for axis in (0, 1):
        edges, stop = np.unique(starts[:, axis]), stops[:, axis]
        nearest = edges[np.searchsorted(edges, stop - 1.5) % max(len(edges), 1)]
        stops[:, axis] = np.where(np.abs(nearest - stop) <= 1.5, nearest, np.rint(stop))
    return np.hstack([starts, stops]).astype(np.int64)


def box_around(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)]).astype(float)


@dataclass(frozen=True)
class TileRaster:
    tile: np.ndarray  # for each pixel, the index of its tile, or -1
    box: np.ndarray

    @classmethod
    def of(cls, slide_map: SlideMap) -> "TileRaster":
        boxes = footprints(slide_map)
        box, side = box_around(boxes), slide_map.lattice.pitch * (1 - slide_map.lattice.overlap)
        # Whole pixels to a tile, or tiles of one size would be drawn in two.
        fitting = MAX_RASTER_PX * side / (box[2:] - box[:2]).max()
        step = side / (min(math.floor(fitting), RASTER_PX_A_TILE) or fitting)
        x0, y0, x1, y1 = np.rint((boxes - np.tile(box[:2], 2)) / step).astype(int).T
        x1, y1 = np.maximum(x1, x0 + 1), np.maximum(y1, y0 + 1)
        tile = np.full((y1.max(), x1.max()), -1, np.int32)
        for down, across in np.ndindex((y1 - y0).max(), (x1 - x0).max()):
            x, y = np.minimum(x0 + across, x1 - 1), np.minimum(y0 + down, y1 - 1)
            tile[y, x] = np.arange(len(boxes))
        return cls(tile, np.concatenate([box[:2], box[:2] + step * np.array(tile.shape[::-1])]))

    def painted(self, values: np.ndarray, elsewhere: int) -> np.ndarray:
        """A picture of one byte a tile."""
        return np.append(values, elsewhere).astype(np.uint8)[self.tile]


def region_shapes(slide_map: SlideMap, context: str) -> dict[int, shapely.Geometry]:
    """The tissue of each region, by its row in the context's scores."""
    boxes, region = footprints(slide_map), slide_map.region_of_tiles(context)
    order = np.lexsort((boxes[:, 0], boxes[:, 1], region))
    boxes, region = boxes[order], region[order]
    # Joining each row's neighbours first leaves far fewer shapes to unite.
    joins = (boxes[1:, :2] == boxes[:-1, [2, 1]]).all(axis=1) & (region[1:] == region[:-1])
    first, last = np.flatnonzero(np.r_[True, ~joins]), np.flatnonzero(np.r_[~joins, True])
    runs = shapely.box(*boxes[first, :2].T, *boxes[last, 2:].T)
    rows, starts = np.unique(region[first], return_index=True)
    shapes = [shapely.union_all(part) for part in np.split(runs, starts[1:])]
    return dict(zip(rows.tolist(), shapely.simplify(shapes, 0), strict=True))


@dataclass(frozen=True)
class Borders:
    """The sides of a context's regions. One is drawn when `low < threshold <= high`."""

    lines: np.ndarray  # (n, 4) x and y of both ends
    low: np.ndarray  # the neighbour's probability, or -1 for glass
    high: np.ndarray

    @classmethod
    def of(cls, slide_map: SlideMap, context: str) -> "Borders":
        scores, side = slide_map.regions[context], REGION_UM[context] / slide_map.lattice.slide_mpp
        probability = np.append(scores.probability.astype(float), -1)
        steps = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])
        ends = np.array([(0, 0, 0, 1), (1, 0, 1, 1), (0, 0, 1, 0), (0, 1, 1, 1)])
        low = probability[scores.find((scores.cells[:, None] + steps).reshape(-1, 2))]
        high = probability[:-1].repeat(len(steps))
        lines = (np.tile(scores.cells, 2)[:, None] + ends).reshape(-1, 4) * side
        # A region at the tissue's edge may reach far out of the picture.
        tissue = box_around(footprints(slide_map))
        lines = lines.clip(np.tile(tissue[:2], 2), np.tile(tissue[2:], 2))
        return cls(lines[low < high], low[low < high], high[low < high])

    def around(self, threshold: float) -> np.ndarray:
        return self.lines[(self.low < threshold) & (threshold <= self.high)]


def outline_rings(area: shapely.Geometry, mpp: float) -> Sequence[np.ndarray]:
    """An area's edges, few enough to draw. Holes wind the other way, so that they stay unfilled."""
    tolerance = OUTLINE_TOLERANCE_UM / mpp
    while True:
        simple = shapely.simplify(area, tolerance, preserve_topology=False)
        if shapely.get_num_coordinates(simple) <= MAX_OUTLINE_POINTS:
            break
        tolerance *= 2
    parts = shapely.orient_polygons(shapely.get_parts(shapely.get_parts(simple)))
    return [shapely.get_coordinates(ring) for ring in shapely.get_rings(parts)]
