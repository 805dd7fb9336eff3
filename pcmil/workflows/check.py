"""`pcmil check`: all that is wrong with a cohort, in one pass, and what it would give."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from pcmil.cohort.annotations.classes import CLASSES
from pcmil.cohort.annotations.coverage import (
    is_mask,
    read_annotations,
    require_files,
    tile_coverage,
)
from pcmil.cohort.annotations.outlines import Outlines
from pcmil.cohort.cohort import read_leniently
from pcmil.cohort.entry import Slide
from pcmil.cohort.labels import binary_label, confounding, label_problems
from pcmil.cohort.problems import Problem
from pcmil.cohort.splits import assign_splits, split_problems
from pcmil.errors import PcmilError, reason_for
from pcmil.features.recipe import MIN_TISSUE
from pcmil.grid import CONTEXTS, PAPER_TILE_UM, TILE_MPP, Frame, reading_order
from pcmil.mil.bags import SlideBags, SlideTiles, contradictions, make_bags
from pcmil.mil.regions import RegionRule, whole_slide
from pcmil.mil.sampling import TrainingBags
from pcmil.mil.settings import TrainSettings
from pcmil.reports.console import progress
from pcmil.settings import read_yaml, shipped_files
from pcmil.slides.slide import slide_files
from pcmil.storage import PathLike, sha256_of
from pcmil.workflows.bag_counts import count_bags, count_problems
from pcmil.workflows.extraction import choose_tiles
from pcmil.workflows.findings import Findings, SlideFacts

SLIDES_AT_ONCE = 4


@dataclass
class _Inspection:
    facts: SlideFacts
    tiles: SlideTiles | None = None
    problems: list[Problem] = field(default_factory=list)


def check_cohort(path: PathLike, open_slides: bool) -> Findings:
    try:
        slides, problems = read_leniently(path)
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
    if open_slides:
        problems += split_problems(slides, _contents(slides))
    findings = Findings([each.facts for each in inspections], list(dict.fromkeys(problems)))
    if slides and all(binary_label(slide.label) is not None for slide in slides):
        _count(
            findings, [make_bags(t, RegionRule()) for t in tiles] if open_slides else None, slides
        )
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
            if tiling.overview.unreadable.any():
                message = "Parts of it cannot be decoded, and will be left out. Copy it again."
                found.problems.append(Problem(slide.slide_id, message, "warning"))
    try:
        _inspect_annotations(found, frame)
    except PcmilError as error:
        found.problems.append(Problem(slide.slide_id, str(error)))
    return found


def _inspect_annotations(found: _Inspection, frame: Frame) -> None:
    facts, files, tiles = found.facts, found.facts.slide.annotations, found.tiles
    require_files(files)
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
    is_not_binary = labels == {None} or (None not in labels and len(labels) > 2)
    return [_as_warning(each) if is_not_binary else each for each in label_problems(slides)]


def _contents(slides: Sequence[Slide]) -> dict[str, str]:
    """A content hash for each slide that might be a copy: files of a unique size are not read."""
    by_size: dict[int, list[tuple[str, list[Path]]]] = defaultdict(list)
    for slide in slides:
        if slide.path and slide.path.is_file():
            files = slide_files(slide.path)
            by_size[sum(file.stat().st_size for file in files)].append((slide.slide_id, files))
    alike = [entry for group in by_size.values() if len(group) > 1 for entry in group]
    return {slide_id: sha256_of(files) for slide_id, files in alike}


def _count(findings: Findings, bags: list[SlideBags] | None, slides: Sequence[Slide]) -> None:
    """Without the slides' tiles, only the slide context can be counted."""
    if bags is None:
        whole = [{"slide": whole_slide(1, label)} for label in (0, 1)]
        labels = [binary_label(slide.label) or 0 for slide in slides]
        plain = [SlideBags(s, label, whole[label]) for s, label in zip(slides, labels, strict=True)]
        findings.bags = count_bags(plain, CONTEXTS[:1])
    else:
        findings.bags = count_bags(bags)
        findings.reachable = dict(_reachable([b for b in bags if b.slide.split == "train"]))
    findings.problems += map(_as_warning, count_problems(findings.bags))


def _reachable(training: Sequence[SlideBags]) -> Iterator[tuple[str, bool]]:
    for alpha in read_yaml(shipped_files("sweeps")["alpha"])["grid"]["alpha"] if training else ():
        yield (
            alpha,
            not TrainingBags.allocate(training, TrainSettings(alpha=alpha)).falls_short(alpha),
        )


def _as_warning(problem: Problem) -> Problem:
    return replace(problem, severity="warning")
