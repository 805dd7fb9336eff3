"""Look at one slide and its annotations, and note all that is wrong with them."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from pcmil.cohort.annotations.classes import CLASSES
from pcmil.cohort.annotations.coverage import (
    is_mask,
    read_annotations,
    require_usable,
    tile_coverage,
)
from pcmil.cohort.annotations.outlines import Outlines
from pcmil.cohort.entry import Slide
from pcmil.cohort.problems import Problem
from pcmil.errors import PcmilError, SlideError, reason_for
from pcmil.features.recipe import MIN_TISSUE
from pcmil.grid import PAPER_TILE_UM, TILE_MPP, Frame, reading_order
from pcmil.mil.bags import SlideTiles
from pcmil.slides.slide import slide_on_disk
from pcmil.workflows.extraction import choose_tiles, open_cohort_slide
from pcmil.workflows.findings import SlideFacts


@dataclass
class Inspection:
    facts: SlideFacts
    tiles: SlideTiles | None = None
    problems: list[Problem] = field(default_factory=list)


def inspect_slide(slide: Slide, open_slide: bool, graded: bool = False) -> Inspection:
    found, frame = Inspection(SlideFacts(slide, slide.mpp)), Frame(slide.mpp or TILE_MPP)
    if open_slide:
        try:
            with slide_on_disk(slide.path) as copy:
                here = replace(slide, path=copy)
                tiling = choose_tiles(here, PAPER_TILE_UM, MIN_TISSUE)
                stated = slide.mpp and _stated_mpp(here)
        except Exception as error:  # whatever it was, the other slides are still to be checked
            found.problems.append(Problem(slide.slide_id, reason_for(error)))
        else:
            frame, corners = tiling.image.frame, tiling.corners[reading_order(tiling.corners)]
            found.facts.mpp, found.facts.tiles = frame.mpp, len(corners)
            found.tiles = SlideTiles(slide, tiling.lattice, corners, None)
            if not len(corners):
                message = "No tissue was found, or too little for a tile. It will be left out."
                found.problems.append(Problem(slide.slide_id, message, "warning"))
            if slide.mpp and stated and abs(slide.mpp / stated - 1) > 0.1:
                message = f"The cohort's `mpp` is {slide.mpp:g}, but the slide says {stated:.3g}."
                found.problems.append(Problem(slide.slide_id, message, "warning"))
            if tiling.overview.unreadable.any():
                message = "Parts of it cannot be decoded, and will be left out. Copy it again."
                found.problems.append(Problem(slide.slide_id, message, "warning"))
    try:
        _inspect_annotations(found, frame, graded)
    except (PcmilError, OSError) as error:
        found.problems.append(Problem(slide.slide_id, str(error)))
    return found


def _stated_mpp(slide: Slide) -> float | None:
    with suppress(SlideError):
        return open_cohort_slide(replace(slide, mpp=None)).mpp
    return None


def _inspect_annotations(found: Inspection, frame: Frame, graded: bool) -> None:
    facts, files, tiles = found.facts, found.facts.slide.annotations, found.tiles
    require_usable(files, facts.slide.classes)
    if not files:
        facts.annotated_mm2 = dict.fromkeys(CLASSES, 0.0)
    elif tiles or not all(is_mask(file.path) for file in files):
        annotations = read_annotations(files, facts.slide.classes, frame)
        if facts.mpp:
            areas = annotations.areas_px() * (facts.mpp / 1000) ** 2
            facts.annotated_mm2 = dict(zip(CLASSES, areas.tolist(), strict=True))
        if isinstance(annotations, Outlines):
            facts.ignored_shapes = annotations.ignored
        if tiles:
            coverage = tile_coverage(
                annotations, files[0].path, tiles.corners, tiles.lattice.pitch, graded
            )
            tiles = replace(tiles, coverage=coverage)
    if tiles:
        found.tiles = tiles.with_label()
        facts.slide = found.tiles.slide
