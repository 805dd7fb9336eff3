"""Open a slide file and choose how to read it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import openslide
from PIL import ImageColor

from pcmil.errors import SlideError
from pcmil.slides.jpeg_level import PLAIN_TIFF_VENDORS, jpeg_level
from pcmil.slides.level import Bounds, Level, coarsest_within
from pcmil.slides.openslide_level import OpenSlideLevel
from pcmil.slides.resolution import stated_mpp

MAX_SIDE_MM = 200


@dataclass(frozen=True)
class SlideImage:
    path: Path
    size: tuple[int, int]
    bounds: Bounds
    mpp: float
    # The cheapest reader that holds the detail of a downsample. Each serves one thread.
    level_for: Callable[[float], Level]


def open_slide(path: Path, mpp: float | None = None, *, fast: bool = True) -> SlideImage:
    """`mpp` overrides what the file says. With `fast` off, OpenSlide reads every pixel."""
    if not path.is_file():
        raise SlideError(f"{path} does not exist. Correct its `path` in the cohort.")
    try:
        slide = _with_openslide(path, mpp, fast)
    except openslide.OpenSlideError as error:
        raise SlideError(
            f"{path} is unreadable ({error}). If it was cut short, copy it again; "
            "otherwise export it as a tiled TIFF."
        ) from error
    side_mm = max(slide.bounds.width, slide.bounds.height) * slide.mpp / 1000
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


def _with_openslide(path: Path, mpp: float | None, fast: bool) -> SlideImage:
    with openslide.OpenSlide(path) as handle:
        tags = {key.removeprefix("openslide."): value for key, value in handle.properties.items()}
        size, downsamples = handle.dimensions, list(handle.level_downsamples)
    background = ImageColor.getrgb("#" + tags.get("background-color", "ffffff"))

    def level_for(downsample: float) -> Level:
        level = OpenSlideLevel(path, coarsest_within(downsamples, downsample), background)
        if fast and tags["vendor"] in PLAIN_TIFF_VENDORS:
            return jpeg_level(path, level, downsample, background) or level
        return level

    whole = {"x": 0, "y": 0, "width": size[0], "height": size[1]}
    bounds = Bounds(*(int(tags.get(f"bounds-{key}", value)) for key, value in whole.items()))
    mpp = mpp or stated_mpp(path, float(tags.get("mpp-x", 0)), float(tags.get("mpp-y", 0)))
    return SlideImage(path, size, bounds, mpp, level_for)
