"""Checks that open no slide, and so can run before any embedding."""

from collections.abc import Sequence

from pcmil.cohort.annotations.coverage import is_mask, read_annotations, require_files
from pcmil.cohort.entry import Slide
from pcmil.cohort.labels import confounding, label_problems
from pcmil.cohort.problems import Problem
from pcmil.errors import CohortError
from pcmil.grid import TILE_MPP, Frame


def quick_problems(slides: Sequence[Slide]) -> list[Problem]:
    """What would stop training, or mislead it."""
    problems = [*label_problems(slides), *confounding(slides)]
    for slide in slides:
        try:
            require_files(slide.annotations)
            if not all(is_mask(file.path) for file in slide.annotations):
                read_annotations(slide.annotations, slide.classes, Frame(slide.mpp or TILE_MPP))
        except CohortError as error:
            problems.append(Problem(slide.slide_id, str(error)))
    return problems
