"""`pcmil check`: all that is wrong with a cohort, in one pass, and what it would give."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pcmil.cohort.annotations.classes import CLASSES
from pcmil.cohort.annotations.coverage import (
    is_mask,
    read_annotations,
    require_usable,
    tile_coverage,
)
from pcmil.cohort.annotations.outlines import Outlines
from pcmil.cohort.cohort import Cohort, read_leniently
from pcmil.cohort.entry import Slide
from pcmil.cohort.labels import binary_label, confounding, label_problems
from pcmil.cohort.problems import Problem
from pcmil.cohort.splits import assign_splits, split_problems
from pcmil.errors import PcmilError, SlideError, reason_for
from pcmil.features.recipe import MIN_TISSUE
from pcmil.grid import PAPER_TILE_UM, TILE_MPP, Frame, reading_order
from pcmil.mil.bags import SlideBags, SlideTiles, contradictions, make_bags
from pcmil.mil.regions import RegionRule
from pcmil.mil.sampling import TrainingBags
from pcmil.mil.settings import TrainSettings
from pcmil.reports.console import progress
from pcmil.settings import read_yaml, shipped_files
from pcmil.slides.slide import slide_files
from pcmil.storage import PathLike, sha256_of
from pcmil.workflows.bag_counts import count_bags, count_problems, count_slides
from pcmil.workflows.extraction import choose_tiles, open_cohort_slide
from pcmil.workflows.findings import Findings, SlideFacts

SLIDES_AT_ONCE = 4


@dataclass
class _Inspection:
    facts: SlideFacts
    tiles: SlideTiles | None = None
    problems: list[Problem] = field(default_factory=list)


def check_cohort(cohort: Cohort | PathLike, open_slides: bool) -> Findings:
    try:
        slides, problems = read_leniently(cohort)
    except PcmilError as error:
        return Findings([], [Problem(None, str(error))])
    if open_slides:
        inspections = _inspect_all(slides)
    else:
        problems = [_as_warning(each) if each.needs_files else each for each in problems]
        inspections = [_inspect(slide, open_slides) for slide in slides]
    problems += [problem for each in inspections for problem in each.problems]
    # As in a sweep, a slide with no tissue takes no place in a split.
    kept = [each for each in inspections if each.facts.tiles != 0]
    for each, slide in zip(kept, assign_splits([e.facts.slide for e in kept], {}), strict=True):
        each.facts.slide = slide
    slides = [each.facts.slide for each in inspections]
    tiles = [replace(each.tiles, slide=each.facts.slide) for each in kept if each.tiles]
    problems += [*_label_problems(slides), *confounding(slides), *contradictions(tiles)]
    paths = {slide.slide_id: str(slide.path or "") for slide in slides}
    read = [facts.slide for each in inspections if (facts := each.facts).tiles]
    problems += split_problems(slides, paths | _contents(read))
    findings = Findings([each.facts for each in inspections], list(dict.fromkeys(problems)))
    findings.bags = count_slides(slides)
    if findings.bags is not None and open_slides:
        bags = [make_bags(each, RegionRule()) for each in tiles]
        findings.bags = count_bags(bags)
        findings.reachable = dict(_reachable([b for b in bags if b.slide.split == "train"]))
    if findings.bags is not None:
        findings.problems += map(_as_warning, count_problems(findings.bags))
    return findings


def _inspect_all(slides: Sequence[Slide]) -> list[_Inspection]:
    inspections = []
    with (
        ThreadPoolExecutor(SLIDES_AT_ONCE) as threads,
        progress("Checking", len(slides), "slides") as advance,
    ):
        for inspection in threads.map(lambda slide: _inspect(slide, True), slides):
            inspections.append(inspection)
            advance(1)
    return inspections


def _inspect(slide: Slide, open_slide: bool) -> _Inspection:
    found, frame = _Inspection(SlideFacts(slide, slide.mpp)), Frame(slide.mpp or TILE_MPP)
    if open_slide:
        try:
            tiling = choose_tiles(slide, PAPER_TILE_UM, MIN_TISSUE)
        except Exception as error:  # whatever it was, the other slides are still to be checked
            found.problems.append(Problem(slide.slide_id, reason_for(error)))
        else:
            frame, corners = tiling.image.frame, tiling.corners[reading_order(tiling.corners)]
            found.facts.mpp, found.facts.tiles = frame.mpp, len(corners)
            found.tiles = SlideTiles(slide, tiling.lattice, corners, None)
            if not len(corners):
                message = "No tissue was found, so it will be left out. Is the slide blank?"
                found.problems.append(Problem(slide.slide_id, message, "warning"))
            if slide.mpp and (stated := _stated_mpp(slide)) and abs(slide.mpp / stated - 1) > 0.1:
                message = f"The cohort's `mpp` is {slide.mpp:g}, but the slide says {stated:.3g}."
                found.problems.append(Problem(slide.slide_id, message, "warning"))
            if tiling.overview.unreadable.any():
                message = "Parts of it cannot be decoded, and will be left out. Copy it again."
                found.problems.append(Problem(slide.slide_id, message, "warning"))
    try:
        _inspect_annotations(found, frame)
    except (PcmilError, OSError) as error:
        found.problems.append(Problem(slide.slide_id, str(error)))
    return found


def _stated_mpp(slide: Slide) -> float | None:
    with suppress(SlideError):
        return open_cohort_slide(replace(slide, mpp=None)).mpp
    return None


def _inspect_annotations(found: _Inspection, frame: Frame) -> None:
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
            coverage = tile_coverage(annotations, files[0].path, tiles.corners, tiles.lattice.pitch)
            tiles = replace(tiles, coverage=coverage)
    if tiles:
        found.tiles = tiles.with_label()
        facts.slide = found.tiles.slide


def _label_problems(slides: Sequence[Slide]) -> list[Problem]:
    """A cohort with no labels, or with grades, can be extracted as it is."""
    labels = {slide.label for slide in slides if not slide.label_from_annotations}
    words = {binary_label(label) for label in labels if label and not label[0].isdigit()}
    # Beside "cancer" and "benign", a third label is more likely a slip than a grade.
    is_graded = None not in labels and len(labels) > 2 and not words >= {0, 1}
    is_not_binary = labels == {None} or is_graded
    return [_as_warning(each) if is_not_binary else each for each in label_problems(slides)]


def _contents(slides: Sequence[Slide]) -> dict[str, str]:
    """A content hash for each slide that might be a copy: files of a unique size are not read."""
    by_size: dict[int, list[tuple[str, list[Path]]]] = defaultdict(list)
    for slide in slides:
        if slide.path:
            files = slide_files(slide.path)
            by_size[sum(file.stat().st_size for file in files)].append((slide.slide_id, files))
    alike = [entry for group in by_size.values() if len(group) > 1 for entry in group]
    return {slide_id: sha256_of(files) for slide_id, files in alike}


def _reachable(training: Sequence[SlideBags]) -> Iterator[tuple[str, bool]]:
    for alpha in read_yaml(shipped_files("sweeps")["alpha"])["grid"]["alpha"] if training else ():
        yield (
            alpha,
            not TrainingBags.allocate(training, TrainSettings(alpha=alpha)).falls_short(alpha),
        )


def _as_warning(problem: Problem) -> Problem:
    return replace(problem, severity="warning")
