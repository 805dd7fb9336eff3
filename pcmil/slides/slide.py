"""Open a slide file and choose how to read it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import openslide
from PIL import ImageColor

from pcmil.errors import SlideError
from pcmil.grid import Box, Frame
from pcmil.slides.fast_level import fast_level
from pcmil.slides.flat_files import open_colour_file
from pcmil.slides.level import Level, coarsest_within
from pcmil.slides.openslide_level import OpenSlideLevel
from pcmil.slides.resolution import stated_mpp
from pcmil.slides.stored_tiles import StoredTiles, stored_tiles
from pcmil.slides.tiff_pages import opened_tiff, unreadable
from pcmil.storage import is_remote, staged

MAX_SIDE_MM = 200
# Other vendors' TIFFs overlap or pad their tiles.
PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff")
_NDPI_FOCAL_PLANE = 65424
_OF_UNLISTED_FILES = (".dcm", ".vms", ".vmu")


@dataclass(frozen=True)
class SlideImage:
    path: Path
    size: tuple[int, int]
    bounds: Box
    mpp: float
    # The cheapest reader that holds the detail of a downsample. Each serves one thread.
    level_for: Callable[[float], Level]
    centre_offset_nm: tuple[float, float] | None = None

    @property
    def frame(self) -> Frame:
        return Frame(self.mpp, self.size, self.bounds, self.centre_offset_nm)


def open_slide(path: Path, mpp: float | None = None, *, fast: bool = True) -> SlideImage:
    """`mpp` overrides what the file says. With `fast` off, the fast path is not taken."""
    _require_file(path)
    if _suits_openslide(path):
        try:
            slide = _with_openslide(path, mpp, fast)
        except (openslide.OpenSlideError, KeyError, ValueError) as error:
            raise unreadable(path, error) from error
    else:
        file = open_colour_file(path, fast)
        mpp = mpp or stated_mpp(path, *file.mpp)
        slide = SlideImage(path, file.size, (0, 0, *file.size), mpp, file.level_for)
    side_mm = max(slide.bounds[2:]) * slide.mpp / 1000
    if side_mm > MAX_SIDE_MM:
        raise SlideError(
            f"{path} would be {side_mm:,.0f} mm long at {slide.mpp:.4g} µm/px, and the limit is "
            f"{MAX_SIDE_MM} mm. Give its true resolution in the cohort's `mpp` column."
        )
    return slide


def slide_files(path: Path) -> list[Path]:
    """The files that hold a slide's pixels. MIRAX keeps them in a folder beside its index."""
    parts = path.with_suffix("").glob("*") if path.suffix.lower() == ".mrxs" else ()
    return [path, *sorted(part for part in parts if part.is_file())]


@contextmanager
def slide_on_disk(path: Path | None) -> Iterator[Path | None]:
    """A remote slide's local copy, which is kept for as long as this lasts. Others need none."""
    if not (path and is_remote(path)):
        yield path
        return
    if path.suffix.lower() in _OF_UNLISTED_FILES:
        raise SlideError(
            f"{path} is one of a slide's several files, and pcmil cannot tell which others to "
            "fetch. Put the slide on a shared disk, or convert it to a tiled TIFF."
        )
    _require_file(path)
    with staged(slide_files(path)) as copy:
        yield copy


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise SlideError(f"{path} does not exist. Correct its `path` in the cohort.")


def _suits_openslide(path: Path) -> bool:
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor not in PLAIN_TIFF_VENDORS:
        return vendor is not None
    # OpenSlide would see neither an OME-TIFF's resolution nor a pyramid kept in SubIFDs.
    with opened_tiff(path) as tiff:
        return not (tiff.is_ome or (vendor == "generic-tiff" and tiff.pages.first.subifds))


def _stored_levels(path: Path) -> dict[tuple[int, int], StoredTiles | None]:
    """The size of each image in a TIFF, with its tiles if they suit the fast path."""
    levels: dict[tuple[int, int], StoredTiles | None] = {}
    with suppress(SlideError), opened_tiff(path) as tiff:  # OpenSlide may still make sense of it
        for page in tiff.pages:
            if page.is_ndpi and page.tags.valueof(_NDPI_FOCAL_PLANE):
                continue
            if page.is_tiled or page.is_ndpi:
                size = (page.imagewidth, page.imagelength)
                # Of two pages of one size, only OpenSlide knows which it shows.
                levels[size] = None if size in levels else stored_tiles(page)
        return levels
    return {}


def _with_openslide(path: Path, mpp: float | None, fast: bool) -> SlideImage:
    with openslide.OpenSlide(path) as handle:
        tags = {key.removeprefix("openslide."): value for key, value in handle.properties.items()}
        sizes, downsamples = handle.level_dimensions, list(handle.level_downsamples)
    background = ImageColor.getrgb("#" + tags.get("background-color", "ffffff"))
    size, is_hamamatsu = sizes[0], tags["vendor"] == "hamamatsu"
    may_be_fast = fast and (is_hamamatsu or tags["vendor"] in PLAIN_TIFF_VENDORS)
    stored = cache(lambda: _stored_levels(path) if may_be_fast else {})

    def level_for(downsample: float) -> Level:
        coarsest = coarsest_within(downsamples, downsample)
        # OpenSlide makes up levels between those that an NDPI stores.
        index = max((i for i in range(coarsest + 1) if sizes[i] in stored()), default=coarsest)
        if tiles := stored().get(sizes[index]):
            plain = OpenSlideLevel(path, index, background)
            colour = np.array(background, np.uint8)
            if level := fast_level(path, tiles, plain, downsample, colour):
                return level
        return OpenSlideLevel(path, coarsest, background, striped=is_hamamatsu)

    whole = {"x": 0, "y": 0, "width": size[0], "height": size[1]}
    left, top, width, height = (int(tags.get(f"bounds-{key}", whole[key])) for key in whole)
    if min(width, height) < 1:
        raise ValueError("its scanned area is empty")
    across, down = (tags.get(f"hamamatsu.{axis}OffsetFromSlideCentre") for axis in "XY")
    mpp = mpp or stated_mpp(path, float(tags.get("mpp-x", 0)), float(tags.get("mpp-y", 0)))
    offset = (float(across), float(down)) if across and down else None
    return SlideImage(path, size, (left, top, width, height), mpp, level_for, offset)
