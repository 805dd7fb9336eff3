"""From a cohort and its store to labelled bags in every context."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from pcmil.cohort.annotations.classes import CLASSES, PATTERNS
from pcmil.cohort.annotations.coverage import (
    is_mask,
    read_annotations,
    require_usable,
    tile_coverage,
)
from pcmil.cohort.entry import Slide
from pcmil.cohort.grades import grade_name
from pcmil.cohort.labels import binary_label
from pcmil.cohort.problems import Problem, refuse_errors
from pcmil.errors import CohortError, StoreError, listing
from pcmil.features.freshness import fresh_shards
from pcmil.features.shard import ShardInfo, read_corners
from pcmil.features.store import Store
from pcmil.grid import REGION_UM, Lattice
from pcmil.mil.regions import (
    UNANNOTATED,
    Bags,
    RegionRule,
    classify_tiles,
    no_bags,
    regional_bags,
    whole_slide,
)
from pcmil.mil.tasks.base import Task
from pcmil.mil.tasks.grading import Grading
from pcmil.storage import fingerprint, stamp, writing

T = TypeVar("T", bound=Task)


@dataclass(frozen=True)
class SlideTiles:
    """Where a slide's tiles are, and how much of each the annotations cover."""

    slide: Slide
    lattice: Lattice
    corners: np.ndarray
    # (tiles, CLASSES), and then PATTERNS if they were asked for. None without annotations.
    coverage: np.ndarray | None
    # The tiles that have features, where those above are only the 20x ones that give the labels.
    embedded: tuple[Lattice, np.ndarray] | None = None

    def tumor_and_patterns(self) -> tuple[np.ndarray, np.ndarray]:
        unmarked = np.zeros((len(self.corners), len(CLASSES) + len(PATTERNS)))
        shares = unmarked if self.coverage is None else self.coverage
        return shares[:, 0], shares[:, len(CLASSES) :]

    def with_label(self) -> "SlideTiles":
        if not self.slide.label_from_annotations:
            return self
        if self.coverage is None:
            raise CohortError("`label_from_annotations` is on, but it has none. Exclude it.")
        label = "cancer" if self.coverage[:, 0].any() else "benign"
        return replace(self, slide=replace(self.slide, label=label))


@dataclass(frozen=True)
class SlideBags:
    slide: Slide
    bags: dict[str, Bags]  # by context

    @property
    def label(self) -> float:
        return self.bags["slide"].labels[0].item()


def make_bags(tiles: SlideTiles, rule: RegionRule, task: Task) -> SlideBags:
    lattice, corners = tiles.embedded or (tiles.lattice, tiles.corners)
    bags = {"slide": whole_slide(len(corners), task.label(tiles.slide))}
    classes = np.full(len(tiles.corners), UNANNOTATED)
    if tiles.coverage is not None:
        classes = classify_tiles(tiles.coverage[:, : len(CLASSES)], rule)
    if rule.benign_is_normal and _is_benign(tiles.slide):
        classes[classes == UNANNOTATED] = 1
    for context in (context for context in REGION_UM if context in task.contexts):
        if (classes == UNANNOTATED).all():
            bags[context] = no_bags(len(corners))
            continue
        bags[context] = regional_bags(tiles.corners, classes, tiles.lattice, context, rule)
        if isinstance(task, Grading):
            bags[context] = task.graded(bags[context], *tiles.tumor_and_patterns())
        if tiles.embedded:
            bags[context] = bags[context].over(lattice.regions(corners, context))
    return SlideBags(tiles.slide, bags)


def with_or_without_regions(task: T, slides: Sequence[SlideTiles], problems: list[Problem]) -> T:
    """Grading has no regions unless annotations name patterns, since all would be benign."""
    if not isinstance(task, Grading):
        return task
    if not any(each.tumor_and_patterns()[1].any() for each in slides):
        return task.model_copy(update={"scale": None})
    if task.scale is None:
        message = (
            "Annotations name Gleason patterns, but the labels do not say what scale they are on, "
            "so regions have no grade. Set `grade_scale` to pattern, score, sum or isup."
        )
        problems.append(Problem(None, message, "warning"))
    return task


def _is_benign(slide: Slide) -> bool:
    return binary_label(grade_name(slide.label or "")) == 0


def require_shards(slides: Sequence[Slide], store: Store) -> dict[str, ShardInfo]:
    verb = "import" if store.recipe.imported_from else "extract"
    infos = fresh_shards(slides, store)
    if stale := [slide.slide_id for slide in slides if slide.slide_id not in infos]:
        raise StoreError(
            f"{store.path} lacks up-to-date features of {listing(stale)}. Run `pcmil {verb}` on "
            "this cohort, or remove them from it."
        )
    return infos


def read_tiles(
    slides: Sequence[Slide],
    store: Store,
    infos: Mapping[str, ShardInfo],
    task: Task,
    cache: Path | None = None,
) -> tuple[list[SlideTiles], list[str]]:
    """The slides that have tissue, in order of id, and warnings. `cache` keeps what masks gave."""
    found, problems = [], task.problems(slides)
    for slide in sorted(slides, key=lambda slide: slide.slide_id):
        info = infos[slide.slide_id]
        if not info.tiles:
            lack = "complete 5x tile" if info.slide.fine_tiles else "tissue"
            problems.append(Problem(slide.slide_id, f"has no {lack}, and is left out.", "warning"))
            continue
        corners = read_corners(store.shard_path(slide.slide_id))
        try:
            found.append(tiles_of(slide, info, corners, task, cache).with_label())
        except CohortError as error:
            problems.append(Problem(slide.slide_id, str(error)))
    return found, refuse_errors([*problems, *contradictions(found)])


def tiles_of(
    slide: Slide, info: ShardInfo, corners: np.ndarray, task: Task, cache: Path | None = None
) -> SlideTiles:
    """5x tiles are too large to judge a region by, so its label comes from the 20x lattice."""
    fine = info.fine_tiles
    tiles = SlideTiles(
        slide, *(fine or (info.lattice, corners)), None, fine and (info.lattice, corners)
    )
    if not (slide.annotations and task.has_regions):
        return tiles
    return replace(tiles, coverage=_coverage(tiles, info, isinstance(task, Grading), cache))


def contradictions(slides: Sequence[SlideTiles]) -> list[Problem]:
    names = [
        tiles.slide.slide_id
        for tiles in slides
        if tiles.coverage is not None
        and _is_benign(tiles.slide)
        and tiles.coverage[:, 0].sum() >= 1
    ]
    message = f"Labelled benign, yet with tumour annotated: {listing(names)}. Check both."
    return [Problem(None, message, "warning")] if names else []


def _coverage(tiles: SlideTiles, info: ShardInfo, graded: bool, cache: Path | None) -> np.ndarray:
    slide, files, saved = tiles.slide, tiles.slide.annotations, None
    require_usable(files, slide.classes)
    if cache and is_mask(files[0].path):
        inputs = (repr(files), dict(slide.classes), info.model_dump(), graded)
        saved = cache / f"{fingerprint(inputs, stamp([file.path for file in files]))}.npy"
        if saved.is_file():
            return np.load(io.BytesIO(saved.read_bytes()))
    annotations = read_annotations(files, slide.classes, info.slide.frame)
    coverage = tile_coverage(annotations, files[0].path, tiles.corners, tiles.lattice.pitch, graded)
    if saved:
        with writing(saved) as file:
            np.save(file, coverage)
    return coverage
