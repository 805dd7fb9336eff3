"""What every slide reader provides: pixels at one scale."""

from typing import Protocol

import cv2
import numpy as np
from PIL import Image

# Pyramids say 4.0004 for 4, and scanners 0.253 µm/px for 0.25. Neither is worth 4x the pixels.
DOWNSAMPLE_TOLERANCE = 1.05


class Level(Protocol):
    downsample: float
    striped: bool  # stored in wide, low pieces, so cheapest to read row by row

    def read(
        self, left: int, top: int, width: int, height: int, out: np.ndarray | None = None
    ) -> np.ndarray:
        """A rectangle of this level's own pixels, with background where none is stored.

        It is written to `out`, if given. Raises UnreadableAreaError if any of it cannot be decoded.
        """
        ...


def coarsest_within(downsamples: list[float], wanted: float) -> int:
    """Index of the largest downsample that still holds the detail wanted, else of the first."""
    fine_enough = [i for i, d in enumerate(downsamples) if d <= wanted * DOWNSAMPLE_TOLERANCE]
    return max(fine_enough, key=downsamples.__getitem__, default=0)


def on_background(rgba: Image.Image, colour: tuple[int, ...]) -> np.ndarray:
    """Unscanned areas are transparent, and dropping alpha would turn them black."""
    rgb = Image.new("RGB", rgba.size, colour)
    rgb.paste(rgba, mask=rgba)
    return np.asarray(rgb)


def read_resized(level: Level, box: tuple[float, float, float, float], out: np.ndarray) -> None:
    """Fill `out` with (left, top, width, height), which is given in level-0 pixels."""
    left, top, width, height = (round(value / level.downsample) for value in box)
    size = out.shape[1::-1]
    if (width, height) == size:
        level.read(left, top, width, height, out)
        return
    pixels = level.read(left, top, max(width, 1), max(height, 1))
    # Near 1:1, averaging areas would blur some stripes of the tile and not others.
    method = cv2.INTER_AREA if width > 1.25 * size[0] else cv2.INTER_CUBIC
    cv2.resize(pixels, size, out, interpolation=method)
