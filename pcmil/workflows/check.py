"""`pcmil check`: all that is wrong with a cohort, in one pass, and what it would give."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from pcmil.cohort.cohort import Cohort, read_leniently
from pcmil.cohort.entry import Slide
from pcmil.cohort.labels import binary_label
from pcmil.cohort.problems import Problem
from pcmil.cohort.splits import assign_splits, split_problems
from pcmil.errors import CohortError, PcmilError
from pcmil.grid import CONTEXTS
from pcmil.mil.bags import SlideBags, contradictions, make_bags, with_or_without_regions
from pcmil.mil.sampling import TrainingBags
from pcmil.mil.settings import TrainSettings
from pcmil.mil.tasks.base import Task
from pcmil.reports.console import progress
from pcmil.settings import read_yaml, shipped_files
from pcmil.slides.slide import slide_files
from pcmil.storage import PathLike, sha256_of
from pcmil.workflows.bag_counts import count_bags, slide_bags
from pcmil.workflows.findings import Findings
from pcmil.workflows.inspection import Inspection, inspect_slide
from pcmil.workflows.splitting import fold_problems, in_fold, plan_folds, pose_task

SLIDES_AT_ONCE = 4


def check_cohort(cohort: Cohort | PathLike, open_slides: bool, settings: TrainSettings) -> Findings:
    try:
        slides, problems = read_leniently(cohort)
    except PcmilError as error:
        return Findings([], [Problem(None, str(error))])
    if not slides:
        return Findings([], problems)
    if open_slides:
        inspections = _inspect_all(slides, graded=settings.task == "grading")
    else:
        problems = [_as_warning(each) if each.needs_files else each for each in problems]
        inspections = [inspect_slide(slide, open_slides) for slide in slides]
    problems += [problem for each in inspections for problem in each.problems]
    findings = Findings([each.facts for each in inspections], problems)
    slides = [each.facts.slide for each in inspections]
    tiles = [replace(each.tiles, slide=each.facts.slide) for each in inspections if each.tiles]
    task, found = pose_task(slides, settings)
    is_optional = settings.task == "binary" and _is_for_another_task(slides)
    problems += [*(map(_as_warning, found) if is_optional else found), *contradictions(tiles)]
    files = {slide.slide_id: str(slide.path or "") for slide in slides}
    files |= _contents([each.facts.slide for each in inspections if each.facts.tiles])
    # As in a sweep, a slide with no tissue takes no place in a split.
    kept = [facts.slide for facts in findings.slides if facts.tiles != 0]
    if task and not any(s.label_from_annotations and s.label is None for s in kept):
        if open_slides:
            task = with_or_without_regions(task, tiles, problems)
            bags = [make_bags(each, settings, task) for each in tiles if len(each.corners)]
        else:
            bags = slide_bags(kept, task)
        splits = _count(findings, kept, bags, task, settings)
    else:
        splits = {slide.slide_id: str(slide.split) for slide in assign_splits(kept, {})}
    for facts in findings.slides:
        facts.slide = replace(
            facts.slide, split=splits.get(facts.slide.slide_id, facts.slide.split)
        )
    problems += split_problems([facts.slide for facts in findings.slides], files)
    milder = {_as_warning(each) for each in problems if each.severity == "error"}
    findings.problems = [each for each in dict.fromkeys(problems) if each not in milder]
    return findings


def _count(
    findings: Findings,
    slides: Sequence[Slide],
    bags: Sequence[SlideBags],
    task: Task,
    settings: TrainSettings,
) -> dict[str, str]:
    """Add the first fold's bags, and what any fold's are too few for. Return its splits."""
    try:
        folds = plan_folds(slides, task, settings, {})
    except CohortError as error:
        findings.problems.append(Problem(None, str(error)))
        return {}
    fold = next(iter(folds.values()))
    own = in_fold(bags, fold)
    findings.bags = count_bags(own, task)
    findings.problems += map(_as_warning, fold_problems(bags, task, folds, {}))
    training = [each for each in own if each.slide.split == "train" and len(each.bags) > 1]
    for alpha in read_yaml(shipped_files("sweeps")["alpha"])["grid"]["alpha"] if training else ():
        mix = TrainingBags.allocate(training, task, TrainSettings(alpha=alpha))
        asked = {c for c, share in zip(CONTEXTS, alpha.split("/"), strict=True) if float(share)}
        findings.reachable[alpha] = asked <= set(mix.slide_contexts) and not mix.falls_short(alpha)
    return fold.splits


def _inspect_all(slides: Sequence[Slide], graded: bool) -> list[Inspection]:
    inspections = []
    with (
        ThreadPoolExecutor(SLIDES_AT_ONCE) as threads,
        progress("Checking", len(slides), "slides") as advance,
    ):
        for inspection in threads.map(lambda slide: inspect_slide(slide, True, graded), slides):
            inspections.append(inspection)
            advance(1)
    return inspections


def _is_for_another_task(slides: Sequence[Slide]) -> bool:
    """A cohort with no labels, or with grades, can be extracted as it is."""
    labels = {slide.label for slide in slides if not slide.label_from_annotations}
    words = {binary_label(label) for label in labels if label and not label[0].isdigit()}
    # Beside "cancer" and "benign", a third label is more likely a slip than a grade.
    is_graded = None not in labels and len(labels) > 2 and not words >= {0, 1}
    return labels == {None} or is_graded


def _contents(slides: Sequence[Slide]) -> dict[str, str]:
    """A content hash for each slide that might be a copy: files of a unique size are not read."""
    by_size: dict[int, list[tuple[str, list[Path]]]] = defaultdict(list)
    for slide in slides:
        if slide.path:
            files = slide_files(slide.path)
            by_size[sum(file.stat().st_size for file in files)].append((slide.slide_id, files))
    alike = [entry for group in by_size.values() if len(group) > 1 for entry in group]
    return {slide_id: sha256_of(files) for slide_id, files in alike}


def _as_warning(problem: Problem) -> Problem:
    return replace(problem, severity="warning")
