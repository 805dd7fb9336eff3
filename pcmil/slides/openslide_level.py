"""Pixels through OpenSlide: the reader for every format, and the reference for the fast path."""

from pathlib import Path

import numpy as np
import openslide

from pcmil.errors import UnreadableAreaError
from pcmil.slides.level import on_background


class OpenSlideLevel:
    def __init__(
        self, path: Path, index: int, background: tuple[int, ...], striped: bool = False
    ) -> None:
        self.striped = striped
        self._path, self._index, self._background = path, index, background
        self._handle = openslide.OpenSlide(path)
        self.downsample = self._handle.level_downsamples[index]

    def read(
        self, left: int, top: int, width: int, height: int, out: np.ndarray | None = None
    ) -> np.ndarray:
        origin = (round(left * self.downsample), round(top * self.downsample))
        try:
            rgba = self._handle.read_region(origin, self._index, (width, height))
        except openslide.OpenSlideError as error:
            # After one error a handle fails every read, good areas included.
            self._handle = openslide.OpenSlide(self._path)
            raise UnreadableAreaError(str(error)) from error
        pixels = on_background(rgba, self._background)
        if out is not None:
            out[:] = pixels
        return pixels
