"""The order of grades, and the grade of a region whose outlines name Gleason patterns."""

import math
import re
from collections.abc import Sequence
from typing import Literal

import numpy as np

from pcmil.cohort.annotations.classes import PATTERNS
from pcmil.cohort.labels import binary_label, class_name

GradeScale = Literal["pattern", "score", "sum", "isup"]
Rank = tuple[float, ...]

BENIGN: Rank = (-math.inf,)
MIN_PATTERN_SHARE = 0.05  # of a region's graded tumour; less is not reported in practice either

_SCORE = re.compile(r"(?<!\d)([1-5])_?\+_?([1-5])(?!\d)")
_ZERO = re.compile(r"0\+0|(isup|gg|grade_group|gleason|gs)[a-z_]*0(\+0)?")
_NUMBERED = re.compile(r"(\D*?)_?(\d{1,6}(?:\.\d+)?)\+?")


def grade_name(label: str) -> str:
    """One spelling for `3+4`, `3 + 4 = 7` and `Gleason 7 (3+4)`. `ISUP 0` is `negative`."""
    name = class_name(label)
    score = _SCORE.search(name)
    return f"{score[1]}+{score[2]}" if score else "negative" if _ZERO.fullmatch(name) else name


def parse_grade(name: str) -> tuple[str, Rank] | None:
    """A grade's kind, which is the word before its number, and its place among that kind."""
    if binary_label(name) == 0:
        return "", BENIGN
    if score := _SCORE.fullmatch(name):
        return "+", (int(score[1]) + int(score[2]), int(score[1]))
    numbered = _NUMBERED.fullmatch(name)
    return (numbered[1], (float(numbered[2]),)) if numbered else None


def in_order(names: Sequence[str]) -> list[str] | None:
    """From lowest to highest, or None if the names do not say."""
    grades = {name: grade for name in names if (grade := parse_grade(name))}
    kinds = {kind for kind, rank in grades.values() if rank != BENIGN}
    if len({rank for _, rank in grades.values()}) < len(names) or len(kinds) > 1:
        return None
    return sorted(names, key=lambda name: grades[name][1])


def scale_of(names: Sequence[str]) -> GradeScale | None:
    """Only where it is plain: a bare 3 may be a pattern, an ISUP grade or neither."""
    if in_order(names) is None:
        return None
    grades = [grade for name in names if (grade := parse_grade(name)) and grade[1] != BENIGN]
    kind, numbers = grades[0][0], {rank[0] for _, rank in grades}
    if kind == "+":
        return "score"
    if kind in ("gleason", "gleason_score", "gs", "") and numbers <= {6, 7, 8, 9, 10}:
        return "sum"
    if kind in ("gleason", "gleason_pattern", "pattern", "gp", "g") and numbers <= {3, 4, 5}:
        return "pattern"
    if kind in ("isup", "isup_grade", "gg", "grade_group") or numbers == {1, 2, 3, 4, 5}:
        return "isup"
    return None


def region_rank(areas: np.ndarray, scale: str) -> Rank:
    """From the area of each of PATTERNS: the most extensive, then the worst of the others."""
    by_pattern = dict(zip(PATTERNS.values(), areas.round(3).tolist(), strict=True))
    first = max(by_pattern, key=lambda pattern: (by_pattern[pattern], pattern))
    least = MIN_PATTERN_SHARE * sum(by_pattern.values())
    second = max((p for p in by_pattern if p != first and by_pattern[p] >= least), default=first)
    total = first + second
    isup = {6: 1, 7: first - 1, 8: 4}.get(total, 5)
    return {"pattern": (first,), "score": (total, first), "sum": (total,), "isup": (isup,)}[scale]
