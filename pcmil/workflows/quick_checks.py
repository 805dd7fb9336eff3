"""Checks that open no slide, and so can run before any embedding."""

from collections.abc import Iterator, Sequence

from pcmil.cohort.annotations.coverage import is_mask, read_annotations, require_usable
from pcmil.cohort.entry import Slide
from pcmil.cohort.labels import confounding, label_problems
from pcmil.cohort.problems import Problem
from pcmil.cohort.splits import assign_splits, split_problems
from pcmil.errors import CohortError
from pcmil.grid import TILE_MPP, Frame


def training_problems(slides: Sequence[Slide]) -> list[Problem]:
    """What would stop training, or mislead it."""
    from pcmil.workflows.bag_counts import count_problems, count_slides

    problems = [*label_problems(slides), *confounding(slides)]
    assigned = assign_splits(slides, {})
    problems += split_problems(assigned, {slide.slide_id: slide.path for slide in slides})
    if (counts := count_slides(assigned)) is not None:
        problems += [each for each in count_problems(counts) if each.severity == "error"]
    for slide in slides:
        try:
            require_usable(slide.annotations, slide.classes)
            if not all(is_mask(file.path) for file in slide.annotations):
                read_annotations(slide.annotations, slide.classes, Frame(slide.mpp or TILE_MPP))
        except CohortError as error:
            problems.append(Problem(slide.slide_id, str(error)))
    return problems


def missing_files(slides: Sequence[Slide]) -> Iterator[Problem]:
    for slide in slides:
        if slide.path is None:
            yield Problem(slide.slide_id, "The store lacks it, and the cohort gives no `path`.")
        for path in (slide.path, slide.tissue_mask):
            if path and not path.is_file():
                yield Problem(slide.slide_id, f"{path} does not exist. Correct the cohort.")
