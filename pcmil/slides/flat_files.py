"""Images that OpenSlide does not read: OME-TIFF, untiled TIFF, JPEG and PNG; and label masks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import tifffile
from defusedxml import ElementTree
from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

from pcmil.errors import SlideError
from pcmil.slides.fast_level import fast_level
from pcmil.slides.level import Level, coarsest_within, on_background
from pcmil.slides.segments import SegmentedLevel
from pcmil.slides.stored_tiles import stored_tiles
from pcmil.slides.tiff_pages import (
    PageDecoder,
    opened_tiff,
    require_decodable_size,
    require_intact_jpeg,
    unreadable,
)

_WHITE = np.full(3, 255, np.uint8)
# Pillow's own classes, because `Image.open` refuses images far smaller than our limit.
_PICTURES = {b"\xff\xd8": JpegImagePlugin.JpegImageFile, b"\x89P": PngImagePlugin.PngImageFile}
_MICROMETRES = {"nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "mm": 1e3, "cm": 1e4, "m": 1e6}
_TIFF_UNIT_UM = {2: 25_400, 3: 1e4, 4: 1e3, 5: 1}


@dataclass(frozen=True)
class ColourFile:
    size: tuple[int, int]
    mpp: tuple[float | None, float | None]  # as stated, across and down
    level_for: Callable[[float], Level]


def open_colour_file(path: Path, fast: bool) -> ColourFile:
    picture = _picture_header(path)
    if picture is None:
        return _colour_tiff(path, fast)
    if picture.mode not in ("RGB", "RGBA", "P"):
        raise _not_colour(path, f"mode {picture.mode}")
    across, down = (25_400 / dpi if dpi else None for dpi in picture.info.get("dpi", (0, 0)))
    pixels = cache(lambda: _on_white(_picture_pixels(path, picture, colour=True)))
    level = SegmentedLevel(lambda *_: pixels(), picture.size, picture.size, 1, _WHITE)
    return ColourFile(picture.size, (across, down), lambda _: level)


def open_mask(path: Path) -> tuple[Level, tuple[int, int]]:
    """A mask's stored values, at its full size: a pyramid's other levels may blend them."""
    lossy = SlideError(
        f"{path} is stored as JPEG, which alters values. Save it as PNG or LZW TIFF."
    )
    if picture := _picture_header(path):
        if picture.format == "JPEG":
            raise lossy
        pixels = _picture_pixels(path, picture, colour=False)
        nothing = np.zeros(pixels.shape[-1], pixels.dtype)
        return SegmentedLevel(
            lambda *_: pixels, picture.size, picture.size, 1, nothing
        ), picture.size
    with opened_tiff(path) as tiff:
        page = tiff.pages.first
        if page.compression == tifffile.COMPRESSION.JPEG:
            raise lossy
        if any(other.shape == page.shape for other in tiff.pages[1:2]):
            raise SlideError(f"{path} holds several masks. Save each to its own file.")
        decoder = PageDecoder(path, [page])
    nothing = np.zeros(decoder.channels, decoder.dtype)
    return _level(decoder, 1, nothing, lambda segment: segment), decoder.size


def _picture_header(path: Path) -> ImageFile.ImageFile | None:
    with path.open("rb") as file:
        kind = _PICTURES.get(file.read(2))
    if kind is None:
        return None
    try:
        with kind(path) as picture:
            require_decodable_size(path, picture.width * picture.height * len(picture.getbands()))
            return picture
    except (SyntaxError, OSError, ValueError) as error:
        raise unreadable(path, error) from error


def _picture_pixels(path: Path, header: ImageFile.ImageFile, colour: bool) -> np.ndarray:
    try:
        with type(header)(path) as picture:
            if picture.format == "JPEG":
                require_intact_jpeg(path.read_bytes())
            is_palette = colour and picture.mode == "P"
            return np.atleast_3d(np.asarray(picture.convert("RGBA") if is_palette else picture))
    except (SyntaxError, OSError, ValueError) as error:
        raise unreadable(path, error) from error


def _colour_tiff(path: Path, fast: bool) -> ColourFile:
    with opened_tiff(path) as tiff:
        # Labels and macro photographs are further series, always smaller than the scan.
        series = max(tiff.series, key=lambda series: series.size)
        page = series.keyframe
        is_channels = series.axes == "CYX" and series.shape[0] == 3 and len(series.pages) == 3
        is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB or (
            page.photometric == tifffile.PHOTOMETRIC.YCBCR and page.samplesperpixel == 3
        )
        if page.dtype != np.uint8 or not (is_channels or (is_rgb and series.ndim == 3)):
            raise _not_colour(path, f"{page.dtype}, with axes {series.axes} of {series.shape}")
        decoders = [PageDecoder(path, list(level.pages)) for level in series.levels]
        stored = [stored_tiles(level.keyframe) if fast else None for level in series.levels]
        mpp = _ome_mpp(tiff.ome_metadata, decoders[0].size) if tiff.is_ome else None
        mpp = mpp or _tag_mpp(page)
    downsamples = [decoders[0].size[0] / decoder.size[0] for decoder in decoders]

    def level_for(downsample: float) -> Level:
        index = coarsest_within(downsamples, downsample)
        plain, tiles = _level(decoders[index], downsamples[index], _WHITE, _on_white), stored[index]
        return (tiles and fast_level(path, tiles, plain, downsample, _WHITE)) or plain

    return ColourFile(decoders[0].size, mpp, level_for)


def _level(
    decoder: PageDecoder,
    downsample: float,
    background: np.ndarray,
    convert: Callable[[np.ndarray], np.ndarray],
) -> Level:
    empty = np.broadcast_to(background, (*decoder.segment_size[::-1], len(background)))

    def decode(column: int, row: int) -> np.ndarray:
        segment = decoder.segment(column, row)
        return empty if segment is None else convert(segment)

    return SegmentedLevel(decode, decoder.segment_size, decoder.size, downsample, background)


def _on_white(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[-1] == 3:
        return pixels
    return on_background(Image.fromarray(np.ascontiguousarray(pixels[..., :4])), (255, 255, 255))


def _ome_mpp(xml: str, size: tuple[int, int]) -> tuple[float | None, float | None] | None:
    for pixels in ElementTree.fromstring(xml).iterfind(".//{*}Pixels"):
        if pixels.get("SizeX") == str(size[0]) and pixels.get("PhysicalSizeX"):
            across, down = (
                float(pixels.get(f"PhysicalSize{axis}", 0))
                * _MICROMETRES.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
                for axis in "XY"
            )
            return across, down
    return None


def _tag_mpp(page: tifffile.TiffPage) -> tuple[float | None, float | None]:
    unit_um = _TIFF_UNIT_UM.get(page.resolutionunit) if "XResolution" in page.tags else None
    across, down = (unit_um / dots if unit_um and dots else None for dots in page.resolution)
    return across, down


def _not_colour(path: Path, found: str) -> SlideError:
    return SlideError(f"{path} is not an 8-bit colour image ({found}). Export it as 8-bit RGB.")
