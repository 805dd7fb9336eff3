"""Tell stained tissue from glass, fill and ink, in an overview at 8 µm/px.

Thresholds are fixed. One fitted to the slide (Otsu's) always finds two groups, so it loses pale
tissue beside dark tissue, and half of a slide that is all tissue.
"""

import cv2
import numpy as np

MIN_STAIN = 10  # spread between colour channels, of 255, once the glass is made neutral
MIN_STAIN_IF_DARK = 24  # black ink and fill have a faint cast
DARK = 110
UNLIT = 50
GAP_PX = 5
SPECK_PX = 3
INK_FRINGE_PX = 5
MAX_HOLE_PX = 1024  # four tiles: gland lumens and fat cells belong to the tissue


def find_tissue(pixels: np.ndarray) -> np.ndarray:
    """A boolean mask of an RGB overview."""
    balanced = cv2.transform(pixels, np.diag(_white_balance(pixels)))
    brightest, stain = _brightest_and_spread(balanced)
    dark = brightest < DARK
    black = dark & (stain < MIN_STAIN_IF_DARK)
    ink = _morph(black | _coloured_ink(balanced), cv2.MORPH_OPEN, SPECK_PX)
    ink = _morph(ink, cv2.MORPH_DILATE, INK_FRINGE_PX)
    stained = (stain >= MIN_STAIN) & ~black & ~ink
    tissue = _fill_holes(_morph(stained, cv2.MORPH_CLOSE, GAP_PX))
    return _morph(tissue & ~ink, cv2.MORPH_OPEN, SPECK_PX)


def is_dark_field(pixels: np.ndarray) -> bool:
    """Largely black, with next to nothing as light as glass or eosin: a fluorescence scan."""
    brightest, spread = _brightest_and_spread(
        pixels[:-1, :-1] if min(pixels.shape[:2]) > 1 else pixels
    )
    return bool((brightest < UNLIT).mean() > 0.25 and (brightest - spread > DARK).mean() < 0.001)


def _brightest_and_spread(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    red, green, blue = cv2.split(pixels)
    brightest = cv2.max(cv2.max(red, green), blue)
    return brightest, brightest - cv2.min(cv2.min(red, green), blue)


def _white_balance(pixels: np.ndarray) -> np.ndarray:
    """Gains that remove the scanner's tint, judged from bright, smooth, nearly grey pixels."""
    brightest, spread = _brightest_and_spread(pixels)
    roughness = cv2.morphologyEx(brightest, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
    is_padding = (brightest == 255) & (spread == 0)
    is_glass = (brightest > 170) & (spread < 2 * MIN_STAIN) & (roughness < 5) & ~is_padding
    if is_glass.mean() < 0.02:
        return np.ones(3)
    glass = np.median(pixels[::2, ::2][is_glass[::2, ::2]], axis=0)
    # Eosin absorbs green, so a pink "tint" that strong is pale tissue.
    is_pink = min(glass[0], glass[2]) - glass[1] >= MIN_STAIN / 2 and np.ptp(glass) >= MIN_STAIN
    return np.ones(3) if is_pink else glass.max() / glass


def _coloured_ink(pixels: np.ndarray) -> np.ndarray:
    """Greens and blues. Haematoxylin is violet, or a much greyer blue. OpenCV halves hues."""
    hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)
    green = cv2.inRange(hsv, (40, 30, 0), (100, 255, 255))
    blue = cv2.inRange(hsv, (100, 70, 0), (112, 255, 255))
    pure_blue = cv2.inRange(hsv, (112, 160, 0), (123, 255, 255))
    return (green | blue | pure_blue) > 0


def _morph(mask: np.ndarray, operation: int, size: int) -> np.ndarray:
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size))
    return cv2.morphologyEx(mask.view(np.uint8), operation, disc).view(bool)


def _fill_holes(mask: np.ndarray) -> np.ndarray:
    # The frame joins all that touches the edge into one piece, which is no hole.
    gaps = np.pad(~mask, 1, constant_values=True).view(np.uint8)
    _, pieces, stats, _ = cv2.connectedComponentsWithStats(gaps, connectivity=4)
    is_hole = stats[:, cv2.CC_STAT_AREA] <= MAX_HOLE_PX
    is_hole[pieces[0, 0]] = False
    return mask | is_hole[pieces[1:-1, 1:-1]]
