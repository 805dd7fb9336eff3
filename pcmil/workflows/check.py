"""`pcmil check`: all that is wrong with a cohort, in one pass, and what it would give."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from pcmil.cohort.cohort import Cohort, read_leniently
from pcmil.cohort.entry import Slide
from pcmil.cohort.labels import binary_label, confounding, label_problems
from pcmil.cohort.problems import Problem
from pcmil.cohort.splits import assign_splits, split_problems
from pcmil.errors import PcmilError
from pcmil.mil.bags import SlideBags, contradictions, make_bags
from pcmil.mil.regions import RegionRule
from pcmil.mil.sampling import TrainingBags
from pcmil.mil.settings import TrainSettings
from pcmil.reports.console import progress
from pcmil.settings import read_yaml, shipped_files
from pcmil.slides.slide import slide_files
from pcmil.storage import PathLike, sha256_of
from pcmil.workflows.bag_counts import count_bags, count_problems, count_slides
from pcmil.workflows.findings import Findings
from pcmil.workflows.inspection import Inspection, inspect_slide

SLIDES_AT_ONCE = 4


def check_cohort(cohort: Cohort | PathLike, open_slides: bool) -> Findings:
    try:
        slides, problems = read_leniently(cohort)
    except PcmilError as error:
        return Findings([], [Problem(None, str(error))])
    if open_slides:
        inspections = _inspect_all(slides)
    else:
        problems = [_as_warning(each) if each.needs_files else each for each in problems]
        inspections = [inspect_slide(slide, open_slides) for slide in slides]
    problems += [problem for each in inspections for problem in each.problems]
    # As in a sweep, a slide with no tissue takes no place in a split.
    kept = [each for each in inspections if each.facts.tiles != 0]
    for each, slide in zip(kept, assign_splits([e.facts.slide for e in kept], {}), strict=True):
        each.facts.slide = slide
    slides = [each.facts.slide for each in inspections]
    tiles = [replace(each.tiles, slide=each.facts.slide) for each in kept if each.tiles]
    problems += [*_label_problems(slides), *confounding(slides), *contradictions(tiles)]
    paths = {slide.slide_id: str(slide.path or "") for slide in slides}
    read = [each.facts.slide for each in inspections if each.facts.tiles]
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


def _inspect_all(slides: Sequence[Slide]) -> list[Inspection]:
    inspections = []
    with (
        ThreadPoolExecutor(SLIDES_AT_ONCE) as threads,
        progress("Checking", len(slides), "slides") as advance,
    ):
        for inspection in threads.map(lambda slide: inspect_slide(slide, True), slides):
            inspections.append(inspection)
            advance(1)
    return inspections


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
        bags = TrainingBags.allocate(training, TrainSettings(alpha=alpha))
        yield alpha, not bags.falls_short(alpha)


def _as_warning(problem: Problem) -> Problem:
    return replace(problem, severity="warning")
