"""The paper's rule: which regions of an annotated slide become bags, and with what label."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np
from pydantic import Field

from pcmil.grid import PAPER_TILE_UM, Lattice, find_cells
from pcmil.settings import Settings

UNANNOTATED = -1
NO_COMPLETE_TILE = "without a complete 5x tile"


class RegionRule(Settings):
    min_tiles: int = Field(default=26, ge=1)  # of the paper's size: it stands for an area
    min_normal_share: float = Field(default=0.5, ge=0, le=1)
    min_coverage: float = Field(default=0.5, gt=0, le=1)
    min_tumor_coverage: float | None = Field(default=None, gt=0, le=1)
    benign_is_normal: bool = False

    def tiles_needed(self, lattice: Lattice) -> int:
        """The nearest whole number, so that a tile of 127.7 µm counts like the paper's."""
        return max(math.floor(self.min_tiles * PAPER_TILE_UM**2 / lattice.area_um2 + 0.5), 1)


class Verdict(Enum):
    NON_CANCER = 0
    CANCER = 1
    TOO_LITTLE_ANNOTATED = "too little annotated"
    SMALL_FOCUS = "small tumour focus"
    MOSTLY_STROMA = "mostly stroma"


@dataclass(frozen=True)
class Bags:
    """The bags of one slide in one context. They index its tiles and never copy them."""

    member: np.ndarray  # for each tile, its bag's number, or -1
    labels: np.ndarray  # for each bag, as its task reads it
    regions: np.ndarray  # for each bag, its region's (column, row)
    dropped: Counter[str]  # annotated regions that became no bag, by reason

    def __len__(self) -> int:
        return len(self.labels)

    def tiles_of(self, bag: int) -> np.ndarray:
        return np.flatnonzero(self.member == bag)

    def relabelled(self, labels: Sequence[int | str]) -> "Bags":
        """A bag whose new label is text is dropped for that reason."""
        kept = np.array([not isinstance(label, str) for label in labels], bool)
        numbers = np.append(np.where(kept, kept.cumsum() - 1, -1), -1).astype(np.int32)
        return Bags(
            numbers[self.member],
            np.array([label for label in labels if not isinstance(label, str)], int),
            self.regions[kept],
            self.dropped + Counter(label for label in labels if isinstance(label, str)),
        )

    def over(self, regions: np.ndarray) -> "Bags":
        """The same bags, of other tiles, which lie in these regions."""
        moved = replace(self, member=find_cells(self.regions, regions).astype(np.int32))
        sizes = np.bincount(moved.member + 1, minlength=len(self) + 1)[1:]
        labels = zip(self.labels.tolist(), sizes, strict=True)
        return moved.relabelled([label if size else NO_COMPLETE_TILE for label, size in labels])


def whole_slide(tiles: int, label: float) -> Bags:
    return Bags(
        np.broadcast_to(np.int32(0), tiles), np.array([label]), np.zeros((1, 2), int), Counter()
    )


def no_bags(tiles: int) -> Bags:
    nothing = np.empty((0, 2), int)
    return Bags(np.broadcast_to(np.int32(-1), tiles), nothing[:, 0], nothing, Counter())


def classify_tiles(coverage: np.ndarray, rule: RegionRule) -> np.ndarray:
    """Each tile's column in `coverage` (tumour, normal, stroma), or UNANNOTATED."""
    shares = coverage.round(5)  # so that exactly half is not lost to rounding
    is_annotated = shares.sum(axis=1) >= rule.min_coverage - 1e-5
    classes = np.where(is_annotated, shares.argmax(axis=1), UNANNOTATED)
    if rule.min_tumor_coverage:
        classes[shares[:, 0] >= rule.min_tumor_coverage - 1e-5] = 0
    return classes


def judge_region(tumor: int, normal: int, stroma: int, needed: int, rule: RegionRule) -> Verdict:
    annotated = tumor + normal + stroma
    if annotated < needed:
        return Verdict.TOO_LITTLE_ANNOTATED
    if tumor >= needed:
        return Verdict.CANCER
    if tumor > 0:
        return Verdict.SMALL_FOCUS
    if normal >= rule.min_normal_share * annotated or stroma == annotated:
        return Verdict.NON_CANCER
    return Verdict.MOSTLY_STROMA


def all_regions(corners: np.ndarray, lattice: Lattice, context: str) -> Bags:
    """Every region that holds a tile, row by row, without labels."""
    cells = lattice.regions(corners, context)
    _, first, member = np.unique(
        (cells[:, 1] << 32) + cells[:, 0], return_index=True, return_inverse=True
    )
    return Bags(member.astype(np.int32), np.full(len(first), np.nan), cells[first], Counter())


def regional_bags(
    corners: np.ndarray, classes: np.ndarray, lattice: Lattice, context: str, rule: RegionRule
) -> Bags:
    """A bag holds all of its region's tiles, annotated or not."""
    every = all_regions(corners, lattice, context)
    counts = np.bincount(4 * every.member + classes + 1, minlength=4 * len(every))
    counts = counts.reshape(-1, 4)[:, 1:]
    needed = rule.tiles_needed(lattice)
    bag_of = np.full(len(every), -1, np.int32)
    labels: list[int] = []
    dropped: Counter[str] = Counter()
    for region in np.flatnonzero(counts.any(axis=1)):
        tumor, normal, stroma = counts[region].tolist()
        verdict = judge_region(tumor, normal, stroma, needed, rule).value
        if isinstance(verdict, str):
            dropped[verdict] += 1
        else:
            bag_of[region] = len(labels)
            labels.append(verdict)
    return Bags(bag_of[every.member], np.array(labels, int), every.regions[bag_of >= 0], dropped)
