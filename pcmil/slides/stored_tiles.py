"""Decode a TIFF page's stored tiles at full, half, quarter or eighth size."""

import io
import math
import struct
from abc import ABC, abstractmethod
from typing import BinaryIO

import cv2
import imagecodecs
import numpy as np
import simplejpeg
import tifffile
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile

from pcmil.errors import UnreadableAreaError
from pcmil.slides.tiff_pages import is_jpeg_damage

MAX_TILE_PX = 8192
NDPI_STACK = 4  # restart intervals decoded at once

_START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
# Aperio stores RGB without saying so in the stream. This Adobe marker tells the decoder.
_CHANNELS_ARE_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_JPEG_2000_YCBCR = 33003
_JPEG_2000 = (_JPEG_2000_YCBCR, 33005, 34712)
_CODESTREAM = b"\xff\x4f\xff\x51"
_CHROMA_STEPS = slice(46, 48)  # of a bare codestream: its second channel's, across and down


class StoredTiles(ABC):
    """Make it while the TIFF is open. It holds no file, so threads may share it."""

    def __init__(self, page: tifffile.TiffPage) -> None:
        self.level_size = (page.imagewidth, page.imagelength)
        self.width, self.height = page.tilewidth, page.tilelength
        self._across = math.ceil(page.imagewidth / self.width)
        self._offsets, self._lengths = page.dataoffsets, page.databytecounts
        self._max_length = 16 * self.width * self.height + (1 << 20)  # noise, and a long header

    def busiest(self) -> tuple[int, int]:
        """The (column, row) that takes the most bytes."""
        row, column = divmod(self._lengths.index(max(self._lengths)), self._across)
        return column, row

    def decode(self, file: BinaryIO, column: int, row: int, shrink: int) -> np.ndarray | None:
        """RGB pixels, or None for a tile that may be absent, unusual or damaged.

        Raises UnreadableAreaError for damage that the plain reader would miss.
        """
        try:
            pixels = self._pixels(self._stream(file, column, row), shrink)
        except UnreadableAreaError:
            raise
        except Exception:  # each codec has errors of its own
            return None
        shape = (self.height // shrink, self.width // shrink, 3)
        return pixels if pixels.shape == shape and pixels.dtype == np.uint8 else None

    def _stream(self, file: BinaryIO, column: int, row: int) -> bytes:
        index = row * self._across + column
        file.seek(self._offsets[index])
        if not 0 < self._lengths[index] <= self._max_length:
            raise ValueError("the tile is absent, or its length is damaged")
        return file.read(self._lengths[index])

    @abstractmethod
    def _pixels(self, stream: bytes, shrink: int) -> np.ndarray: ...


class _AnyJpegTiles(StoredTiles):
    def _pixels(self, stream: bytes, shrink: int) -> np.ndarray:
        height, width = self.height // shrink, self.width // shrink
        # Strict: a lenient decoder paints the damaged part grey and reports success.
        return simplejpeg.decode_jpeg(stream, min_height=height, min_width=width, strict=True)


class JpegTiles(_AnyJpegTiles):
    def __init__(self, page: tifffile.TiffPage) -> None:
        super().__init__(page)
        is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
        shared_tables = (page.jpegtables or b"")[2:-2]
        self._header = _START_OF_IMAGE + _CHANNELS_ARE_RGB * is_rgb + shared_tables

    def _stream(self, file: BinaryIO, column: int, row: int) -> bytes:
        return self._header + super()._stream(file, column, row)[2:]


class NdpiTiles(_AnyJpegTiles):
    """A level is one JPEG, cut by restart markers into wide intervals of 8 rows.

    A tile is a stack of these, joined into a JPEG of its own.
    """

    def __init__(self, page: tifffile.TiffPage) -> None:
        super().__init__(page)
        self._header, self._interval_rows = page.jpegheader, self.height
        self._height_at = self._header.rindex(struct.pack(">BHH", 8, self.height, self.width)) + 1
        self._down = math.ceil(page.imagelength / self._interval_rows)
        self.height *= NDPI_STACK

    def busiest(self) -> tuple[int, int]:
        column, interval_row = super().busiest()
        return column, interval_row // NDPI_STACK

    def _stream(self, file: BinaryIO, column: int, row: int) -> bytes:
        header, at = self._header, self._height_at
        parts = [header[:at], struct.pack(">H", self.height), header[at + 2 :]]
        for number in range(NDPI_STACK):
            # Below the level's edge, the last interval fills the stack.
            interval_row = min(row * NDPI_STACK + number, self._down - 1)
            interval = super()._stream(file, column, interval_row)
            index = interval_row * self._across + column
            is_last = index == len(self._offsets) - 1
            # The file's list of offsets is only a hint, so each is checked by its marker.
            if not interval.endswith(_END_OF_IMAGE if is_last else _restart_marker(index)):
                raise ValueError("the interval does not end where the file says")
            parts += [interval[:-2], _restart_marker(number)]
        return b"".join([*parts[:-1], _END_OF_IMAGE])

    def _pixels(self, stream: bytes, shrink: int) -> np.ndarray:
        try:
            return super()._pixels(stream, shrink)
        except ValueError as error:
            # OpenSlide stops at an interval's last pixel, so it misses the bytes left over.
            if is_jpeg_damage(error):
                raise UnreadableAreaError(str(error)) from error
            raise


class Jpeg2000Tiles(StoredTiles):
    def __init__(self, page: tifffile.TiffPage) -> None:
        super().__init__(page)
        self._is_ycbcr = page.compression == _JPEG_2000_YCBCR

    def _pixels(self, stream: bytes, shrink: int) -> np.ndarray:
        # OpenJPEG makes pixels of a tile whose end was never written, so OpenSlide is no judge.
        if stream.startswith(_CODESTREAM) and not stream.rstrip(b"\0").endswith(_END_OF_IMAGE):
            raise UnreadableAreaError("a JPEG 2000 tile is cut short")
        with Jpeg2KImageFile(io.BytesIO(stream)) as picture:
            # Before decoding, since a damaged header can ask for any amount of memory.
            if picture.size != (self.width, self.height) or picture.mode != "RGB":
                raise ValueError("the tile is not what the TIFF declares")
            # imagecodecs is the faster at full size, but only Pillow can skip the finest wavelets.
            pixels = _low_pass(picture, shrink) if shrink > 1 else imagecodecs.jpeg2k_decode(stream)
        # Both decoders convert to RGB only where the chroma is subsampled.
        if self._is_ycbcr and stream[_CHROMA_STEPS] == b"\x01\x01":
            return cv2.cvtColor(np.take(pixels, [0, 2, 1], axis=2), cv2.COLOR_YCrCb2RGB)
        return pixels


def stored_tiles(page: tifffile.TiffPage) -> StoredTiles | None:
    """None unless the page holds colour tiles in JPEG or JPEG 2000."""
    if not (page.is_tiled and page.shape[2:] == (3,)):
        return None
    if max(page.tilewidth, page.tilelength) > MAX_TILE_PX:
        return None
    if page.compression in _JPEG_2000:
        return Jpeg2000Tiles(page)
    if page.compression != tifffile.COMPRESSION.JPEG:
        return None
    if not page.jpegheader:
        return JpegTiles(page)
    return NdpiTiles(page) if page.imagewidth % page.tilewidth == 0 else None


def _restart_marker(number: int) -> bytes:
    return bytes([0xFF, 0xD0 + number % 8])


def _low_pass(picture: Jpeg2KImageFile, shrink: int) -> np.ndarray:
    picture.reduce = shrink.bit_length() - 1
    picture.load()
    pixels = np.asarray(picture)
    # A wavelet's sample lies on the first of the pixels that it stands for, not in their middle.
    weights = _cubic_weights((shrink - 1) / (2 * shrink))
    return cv2.sepFilter2D(
        pixels, -1, weights, weights, anchor=(1, 1), borderType=cv2.BORDER_REPLICATE
    )


def _cubic_weights(step: float) -> np.ndarray:
    """Catmull-Rom's, for four samples and a point that is `step` past the second."""
    by_power = np.array([[0, 2, 0, 0], [-1, 0, 1, 0], [2, -5, 4, -1], [-1, 3, -3, 1]]) / 2
    return step ** np.arange(4) @ by_power
