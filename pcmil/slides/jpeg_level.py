"""The fast path: JPEG tiles straight from a TIFF, shrunk inside the decoder where that will do."""

import math
import weakref
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
import tifffile

from pcmil.errors import SlideError, UnreadableAreaError
from pcmil.slides.level import Level, coarsest_within
from pcmil.slides.openslide_level import OpenSlideLevel
from pcmil.slides.segments import SegmentedLevel
from pcmil.slides.tiff_pages import opened_tiff

# Other vendors' TIFFs overlap or pad their tiles.
PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff")
MAX_TILE_PX = 8192

_START_OF_IMAGE = b"\xff\xd8"
# Aperio stores RGB without saying so in the stream. This Adobe marker tells the decoder.
_CHANNELS_ARE_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


def jpeg_level(
    path: Path, reference: OpenSlideLevel, wanted: float, background: tuple[int, ...]
) -> Level | None:
    """A faster reader of `reference`'s pixels, or None if they are not plain JPEG tiles."""
    try:
        with opened_tiff(path) as tiff:
            (page,) = (page for page in tiff.pages if _holds_jpeg_tiles(page, reference.size))
            tiles = _JpegTiles(path, page, reference)
    except SlideError:  # no such page, several, or one that only OpenSlide makes sense of
        return None
    if not tiles.agree_with_openslide():
        return None
    shrinks = [n for n in (1, 2, 4, 8) if tiles.width % n == 0 and tiles.height % n == 0]
    shrink = shrinks[coarsest_within([n * reference.downsample for n in shrinks], wanted)]
    return SegmentedLevel(
        lambda column, row: tiles.read(column, row, shrink),
        (tiles.width // shrink, tiles.height // shrink),
        (reference.size[0] // shrink, reference.size[1] // shrink),
        reference.downsample * shrink,
        np.array(background, np.uint8),
    )


def _holds_jpeg_tiles(page: tifffile.TiffPage, size: tuple[int, int]) -> bool:
    return (
        page.is_tiled
        and max(page.tilewidth, page.tilelength) <= MAX_TILE_PX
        and page.shape == (size[1], size[0], 3)
        and page.compression == tifffile.COMPRESSION.JPEG
    )


class _JpegTiles:
    def __init__(self, path: Path, page: tifffile.TiffPage, reference: OpenSlideLevel) -> None:
        self.width, self.height = page.tilewidth, page.tilelength
        self._across = math.ceil(page.imagewidth / self.width)
        self._offsets, self._lengths = page.dataoffsets, page.databytecounts
        self._reference = reference
        is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
        shared_tables = (page.jpegtables or b"")[2:-2]
        self._header = _START_OF_IMAGE + _CHANNELS_ARE_RGB * is_rgb + shared_tables
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)

    def read(self, column: int, row: int, shrink: int) -> np.ndarray:
        try:
            return self._decode(column, row, shrink)
        except (ValueError, IndexError):
            # OpenSlide decides whether the tile is absent, unusual or damaged.
            size = (self.width // shrink, self.height // shrink)
            return cv2.resize(self._by_openslide(column, row), size, interpolation=cv2.INTER_AREA)

    def agree_with_openslide(self) -> bool:
        """Compare the busiest tile, since some writers mislabel their colour space."""
        row, column = divmod(int(np.argmax(self._lengths)), self._across)
        try:
            ours, theirs = self._decode(column, row, 1), self._by_openslide(column, row)
        except (ValueError, IndexError, UnreadableAreaError):
            return False
        width, height = self._reference.size
        inside = np.s_[: height - row * self.height, : width - column * self.width]
        # Means, because OpenSlide interpolates a level whose downsample is fractional.
        return bool(np.allclose(cv2.mean(ours[inside]), cv2.mean(theirs[inside]), atol=2))

    def _decode(self, column: int, row: int, shrink: int) -> np.ndarray:
        index = row * self._across + column
        self._file.seek(self._offsets[index])
        stream = self._header + self._file.read(self._lengths[index])[2:]
        height, width = self.height // shrink, self.width // shrink
        # Strict: a lenient decoder paints the damaged part grey and reports success.
        pixels = simplejpeg.decode_jpeg(stream, min_height=height, min_width=width, strict=True)
        if pixels.shape != (height, width, 3):
            raise ValueError("the tile is not the size that the TIFF declares")
        return pixels

    def _by_openslide(self, column: int, row: int) -> np.ndarray:
        return self._reference.read(column * self.width, row * self.height, self.width, self.height)
