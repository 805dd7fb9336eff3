"""Any TIFF page, tiled or striped, decoded a piece at a time through tifffile."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import simplejpeg
import tifffile

from pcmil.errors import PcmilError, SlideError, UnreadableAreaError

MAX_PIECE_BYTES = 512 << 20
RAW_STRIP_ROWS = 64


def unreadable(path: Path, reason: object) -> SlideError:
    return SlideError(
        f"{path} is unreadable ({str(reason)[:200]}). If it was cut short, copy it again; "
        "otherwise export it as a tiled TIFF."
    )


def require_decodable_size(path: Path, size: int) -> None:
    if size > MAX_PIECE_BYTES:
        raise SlideError(
            f"{path} can only be decoded {size >> 20:,} MB at a time, and the limit is "
            f"{MAX_PIECE_BYTES >> 20} MB. Save it as a tiled TIFF."
        )


def is_jpeg_damage(error: ValueError) -> bool:
    """Whether simplejpeg found damage, rather than a kind of JPEG that it does not read."""
    return any(sign in str(error) for sign in ("Corrupt", "Premature"))


def require_intact_jpeg(stream: bytes) -> None:
    """The general decoders paint a damaged part grey and report success."""
    try:
        simplejpeg.decode_jpeg(stream, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        if is_jpeg_damage(error):
            raise


@contextmanager
def opened_tiff(path: Path) -> Iterator[tifffile.TiffFile]:
    """A TIFF whose first image lies wholly inside the file. Files that it names are not read."""
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # we report its complaints ourselves
    try:
        with tifffile.TiffFile(path, _multifile=False) as tiff:
            page = tiff.pages.first
            if np.add(page.dataoffsets, page.databytecounts).max() > tiff.filehandle.size:
                raise ValueError("it ends before its pixels do")
            yield tiff
    except PcmilError:
        raise
    except Exception as error:  # a damaged header can fail anywhere in the parser
        raise unreadable(path, error) from error


class PageDecoder:
    """`pages` is one page, or one for each colour channel. Make it while the TIFF is open."""

    def __init__(self, path: Path, pages: Sequence[tifffile.TiffPage]) -> None:
        page = pages[0].keyframe
        self._path, self._page, self._decode = path, page, page.decode
        self.size = (page.imagewidth, page.imagelength)
        planes, _, _, _, samples = page.shaped
        self.channels, self.dtype = len(pages) * planes * samples, page.dtype
        self._row_bytes = page.imagewidth * samples * page.dtype.itemsize
        # Uncompressed rows can be read anywhere, however few strips the file declares.
        self._is_raw = page.is_final and not page.is_tiled and planes == len(pages) == 1
        if page.is_tiled:
            self.segment_size = (page.tilewidth, page.tilelength)
        else:
            rows = RAW_STRIP_ROWS if self._is_raw else page.rowsperstrip
            self.segment_size = (page.imagewidth, rows)
        piece = math.prod(self.segment_size) * self.channels * page.dtype.itemsize
        if min(piece, *self.size) < 1:
            raise ValueError("it declares an empty image")
        require_decodable_size(path, piece)
        self._across = math.ceil(page.imagewidth / self.segment_size[0])
        each = len(page.dataoffsets) // planes
        self._planes = [
            (source.dataoffsets, source.databytecounts, plane * each)
            for source in pages
            for plane in range(planes)
        ]

    def segment(self, column: int, row: int) -> np.ndarray | None:
        """(height, width, channels), or None where the file stores nothing."""
        try:
            if self._is_raw:
                return self._raw_rows(row * RAW_STRIP_ROWS)
            planes = []
            for offsets, lengths, first in self._planes:
                index = first + row * self._across + column
                if not lengths[index]:
                    return None
                planes.append(self._decoded(self._bytes(offsets[index], lengths[index]), index))
            pixels = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=-1)
            width, height = self.segment_size
            rows = min(height, self.size[1] - row * height)
            if len(pixels) < rows or pixels.shape[1:] != (width, self.channels):
                raise ValueError("a piece is not the size that the TIFF declares")
            return pixels
        except Exception as error:  # each codec has errors of its own
            raise UnreadableAreaError(str(error)) from error

    def _decoded(self, stream: bytes, index: int) -> np.ndarray:
        page = self._page
        if page.compression == tifffile.COMPRESSION.JPEG:
            require_intact_jpeg((page.jpegtables or stream[:4])[:-2] + stream[2:])
        return self._decode(stream, index, jpegtables=page.jpegtables, _fullsize=page.is_tiled)[0][
            0
        ]

    def _raw_rows(self, top: int) -> np.ndarray:
        rows = min(RAW_STRIP_ROWS, self.size[1] - top)
        data = self._bytes(
            self._page.dataoffsets[0] + top * self._row_bytes, rows * self._row_bytes
        )
        dtype = self.dtype.newbyteorder(self._page.parent.byteorder)
        return np.frombuffer(data, dtype).reshape(rows, self.size[0], self.channels)

    def _bytes(self, offset: int, length: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(offset)
            return file.read(min(length, 2 * MAX_PIECE_BYTES))
