"""What maps are drawn on: the slide's pixels, or else its tiles, and the user's outlines."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import shapely

from pcmil.cohort.annotations.classes import CLASSES
from pcmil.errors import SlideError
from pcmil.reports.maps.geometry import TileRaster, box_around, footprints, outline_rings
from pcmil.reports.maps.slide_map import SlideMap
from pcmil.slides.overview import OVERVIEW_MPP, Overview, read_overview
from pcmil.slides.slide import SlideImage
from pcmil.slides.tiling import read_tiles

TOP_TILES = 12
MAX_TILE_PX = 768
MAX_PIXELS = 16_000_000
MAX_DECODED_PIXELS = 100_000_000  # for the sake of a sharper picture
MARGIN = 0.03
TILE_GREY = 205
BLANK_UM = 10_000  # what is shown of a slide with neither tissue nor a known size


@dataclass(frozen=True)
class Backdrop:
    pixels: np.ndarray  # RGB
    box: np.ndarray  # left, top, right and bottom of `pixels`, at level 0
    focus: np.ndarray  # the box to show first
    from_slide: bool
    outlines: Mapping[str, Sequence[np.ndarray]]  # the rings of each class that has any
    tiles: Mapping[int, np.ndarray] = field(default_factory=dict)  # the top ones, by their index


def make_backdrop(
    slide_map: SlideMap, slide: SlideImage | None = None, outlines: Sequence[shapely.Geometry] = ()
) -> Backdrop:
    """`outlines` is `Outlines.areas`. Without `slide`, only the tiles' places are drawn."""
    rings = {
        name: found
        for name, area in zip(CLASSES, outlines, strict=False)
        if (found := outline_rings(area, slide_map.frame.mpp))
    }
    focus = _focus(slide_map, [area for area in outlines if not area.is_empty])
    if slide:
        overview = _sharpest_overview(slide)
        corners = np.array([(0, 0), overview.pixels.shape[1::-1]]) + overview.origin
        box = corners.ravel() * overview.downsample
        return Backdrop(overview.pixels, box, focus, True, rings, _top_tiles(slide_map, slide))
    if not len(slide_map.corners):
        return Backdrop(np.full((1, 1, 3), 255, np.uint8), focus, focus, False, rings)
    raster = TileRaster.of(slide_map)
    grey = raster.painted(np.full(len(slide_map.corners), TILE_GREY), 255)
    return Backdrop(np.dstack([grey] * 3), raster.box, focus, False, rings)


def _focus(slide_map: SlideMap, outlines: Sequence[shapely.Geometry]) -> np.ndarray:
    frame = slide_map.frame
    if not len(slide_map.corners):
        size = frame.size or (round(BLANK_UM / frame.mpp),) * 2
        left, top, width, height = frame.bounds or (0, 0, *size)
        return np.array([left, top, left + width, top + height], float)
    box = box_around(np.vstack([footprints(slide_map), *(area.bounds for area in outlines)]))
    size = box[2:] - box[:2]
    return box + np.array([-1, -1, 1, 1]) * MARGIN * np.sqrt(size.prod())


def _sharpest_overview(slide: SlideImage) -> Overview:
    """Down to 2 µm/px, where glands can be told apart, if the slide is small enough."""
    area, downsample = slide.bounds[2] * slide.bounds[3], OVERVIEW_MPP / slide.mpp
    for zoom in (4, 2):
        if area * (zoom / downsample) ** 2 > MAX_PIXELS:
            continue
        if area / slide.level_for(downsample / zoom).downsample ** 2 > MAX_DECODED_PIXELS:
            continue
        with suppress(SlideError):  # damage may be confined to the finer levels
            # Overviews have one scale, so a slide that claims to be larger gets a sharper one.
            return read_overview(replace(slide, mpp=slide.mpp * zoom))
    return read_overview(slide)


def _top_tiles(slide_map: SlideMap, slide: SlideImage) -> dict[int, np.ndarray]:
    top, pitch = np.array(slide_map.top_tiles(TOP_TILES), int), slide_map.lattice.pitch
    side = min(round(pitch), MAX_TILE_PX)
    tiles, readable = read_tiles(slide.level_for(pitch / side), slide_map.corners[top], pitch, side)
    return dict(zip(top[readable].tolist(), tiles, strict=True))
