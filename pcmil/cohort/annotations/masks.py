"""Label masks at any scale: one file, one file a class, or one a rater."""

import re
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import numpy as np

from pcmil.cohort.annotations.classes import CLASSES, PATTERNS, role_of, unknown_classes
from pcmil.cohort.entry import AnnotationFile
from pcmil.errors import CohortError, SlideError
from pcmil.grid import PAPER_TILE_UM, Frame, Lattice
from pcmil.slides.flat_files import open_mask
from pcmil.storage import staged

SAMPLES = 32  # along each side of a tile: one every 4 µm
TILES_AT_ONCE = 256
MAX_ASPECT_ERROR = 0.01

# The lowest code wins an overlap or a tied vote.
_CUT_OUT, _UNMARKED = -1, len(PATTERNS) + len(CLASSES)
_CODES = {name: code for code, name in enumerate((*PATTERNS, *CLASSES))} | {"cutout": _CUT_OUT}


class Masks:
    """Masks are sampled tile by tile, so memory does not grow with their size."""

    def __init__(
        self, files: Sequence[AnnotationFile], mapping: Mapping[str, str], frame: Frame
    ) -> None:
        self._frame, self._by_rater = frame, defaultdict(list)
        for file in files:
            self._by_rater[file.rater].append(_Mask(file, mapping, frame))

    def areas_px(self) -> np.ndarray:
        """Each class's area on the whole slide, in level-0 pixels."""
        lattice = Lattice(PAPER_TILE_UM, self._frame.mpp)
        cells = lattice.cells_over(0, 0, *(self._frame.size or (0, 0)))
        shares = self.coverage(lattice.corners(cells), lattice.pitch)
        return shares.sum(axis=0, dtype=float) * lattice.pitch**2

    def coverage(self, corners: np.ndarray, pitch: float) -> np.ndarray:
        """(tiles, classes): the share of each tile that most raters gave to each class."""
        return self._shares(corners, pitch, graded=False)

    def pattern_coverage(self, corners: np.ndarray, pitch: float) -> np.ndarray:
        """(tiles, PATTERNS): within the tumour, the same among the raters who graded it."""
        return self._shares(corners, pitch, graded=True)

    def _shares(self, corners: np.ndarray, pitch: float, graded: bool) -> np.ndarray:
        shares = np.zeros((len(corners), len(PATTERNS if graded else CLASSES)), np.float32)
        for start in range(0, len(corners), TILES_AT_ONCE):
            batch = np.s_[start : start + TILES_AT_ONCE]
            votes = np.zeros((_UNMARKED + 1, len(corners[batch]), SAMPLES**2), np.uint8)
            for masks in self._by_rater.values():
                codes = np.minimum.reduce([mask.codes(corners[batch], pitch) for mask in masks])
                codes[codes == _CUT_OUT] = _UNMARKED
                votes += codes == np.arange(_UNMARKED + 1, dtype=np.int8)[:, None, None]
            patterns, classes = np.split(votes, [len(PATTERNS)])
            classes[0] += patterns.sum(axis=0, dtype=np.uint8)
            wins = _winners(classes)[: len(CLASSES)]
            shares[batch] = (_winners(patterns) & wins[0] if graded else wins).mean(axis=2).T
        return shares


def _winners(votes: np.ndarray) -> np.ndarray:
    """At each point, true for the first choice that has the most votes, if it has any."""
    most = votes.max(axis=0)
    wins, undecided = votes == most, most > 0
    for each in wins:
        each &= undecided
        undecided &= ~each
    return wins


class _Mask:
    def __init__(self, file: AnnotationFile, mapping: Mapping[str, str], frame: Frame) -> None:
        self._file, self._mapping = file, mapping
        try:
            with ExitStack() as stack:
                # Its slide may be held already, so it does not wait for room.
                self._level, size = open_mask(stack.enter_context(staged([file.path], wait=False)))
                weakref.finalize(self, stack.pop_all().close)
        except SlideError as error:
            raise CohortError(str(error)) from error
        self._origin, self._scale = _placement(file, size, frame)
        if file.class_name and not role_of(file.class_name, mapping):
            raise unknown_classes(file.path, [file.class_name])

    def codes(self, corners: np.ndarray, pitch: float) -> np.ndarray:
        values = self._sample(corners, pitch)
        if self._file.class_name:
            role = role_of(self._file.class_name, self._mapping)
            code = _CODES.get(str(role), _UNMARKED)
            return np.where(values != 0, np.int8(code), np.int8(_UNMARKED))
        codes, unknown = np.full(values.shape, _UNMARKED, np.int8), []
        for value in np.unique(values).tolist():
            name = f"#{value & 0xFFFFFF:06x}" if value >> 24 == 1 else str(value)
            if role := self._mapping.get(name):
                codes[values == value] = _CODES.get(role, _UNMARKED)
            elif value:
                unknown.append(name)
        if unknown:
            raise unknown_classes(self._file.path, unknown)
        return codes

    def _sample(self, corners: np.ndarray, pitch: float) -> np.ndarray:
        steps = (np.arange(SAMPLES) + 0.5) * pitch / SAMPLES
        points = (corners - self._origin)[:, :, None] + steps
        pixels = np.floor(points * self._scale[:, None]).astype(np.int64)
        samples = []
        for xs, ys in pixels:
            left, top = int(xs[0]), int(ys[0])
            try:
                block = self._level.read(left, top, int(xs[-1]) - left + 1, int(ys[-1]) - top + 1)
            except SlideError as error:
                raise CohortError(f"{self._file.path} is damaged ({error}).") from error
            samples.append(block.take(ys - top, axis=0).take(xs - left, axis=1))
        stored = np.stack(samples)
        if stored.dtype.kind == "f" and (stored % 1 != 0).any():
            raise CohortError(
                f"{self._file.path} holds fractions. Save whole numbers, one a class."
            )
        return _values(stored.astype(np.int32)).reshape(len(corners), -1)


def _values(samples: np.ndarray) -> np.ndarray:
    """One number a point: the first channel (as in PANDA), or else the colour, flagged."""
    if samples.shape[-1] in (2, 4):
        samples = samples[..., :-1] * (samples[..., -1:] > 0)  # transparent is unmarked
    if samples.shape[-1] < 3:
        return samples[..., 0]
    red, green, blue = (samples[..., channel] for channel in range(3))
    # A bright red is a colour, and must not be taken for the white of the same value.
    is_plain = (green == blue) & ((green == red) | ((green == 0) & (red < 64)))
    return np.where(is_plain, red, 1 << 24 | red << 16 | green << 8 | blue)


def _placement(
    file: AnnotationFile, size: tuple[int, int], frame: Frame
) -> tuple[np.ndarray, np.ndarray]:
    """Where the mask's corner lies on the slide, and mask pixels for each slide pixel."""
    if frame.size is None:
        raise CohortError(
            f"{file.path} is a mask, which needs the slide's size. Give the slide's `path`."
        )
    # HistomicsTK names a mask of part of a slide after its corner. Its shape may fit by chance.
    is_part = re.search(r"_left-\d+_top-\d+", file.path.name)
    for left, top, width, height in (
        () if is_part else filter(None, [(0, 0, *frame.size), frame.bounds])
    ):
        scale = np.array(size) / (width, height)
        # Rounding moves each side of a small mask by up to a pixel.
        if abs(scale[0] / scale[1] - 1) <= MAX_ASPECT_ERROR + 1 / size[0] + 1 / size[1]:
            return np.array([left, top]), scale
    raise CohortError(
        f"{file.path} is {size[0]} x {size[1]}, and does not fit its slide "
        f"({frame.size[0]} x {frame.size[1]}). It may cover only a part, or belong to another "
        "slide. Give a mask of the whole slide, at any scale."
    )
