"""Checks that open no slide, and so can run before any embedding."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from pcmil.cohort.annotations.coverage import is_mask, read_annotations, require_usable
from pcmil.cohort.entry import Slide
from pcmil.cohort.problems import Problem, refuse_errors
from pcmil.errors import CohortError
from pcmil.grid import TILE_MPP, Frame
from pcmil.storage import listings

if TYPE_CHECKING:
    from pcmil.mil.settings import TrainSettings


@listings()
def training_problems(
    slides: Sequence[Slide], settings: "TrainSettings | None" = None
) -> list[Problem]:
    """What would stop training, or mislead it."""
    from pcmil.mil.settings import TrainSettings
    from pcmil.workflows.bag_counts import slide_bags
    from pcmil.workflows.splitting import fold_problems, plan_folds, pose_task

    settings = settings or TrainSettings()
    task, problems = pose_task(slides, settings)
    if task and not any(slide.label_from_annotations for slide in slides):
        folds, files = plan_folds(slides, task, settings, {}), {s.slide_id: s.path for s in slides}
        found = fold_problems(slide_bags(slides, task), task, folds, files)
        problems += [each for each in found if each.severity == "error"]
    for slide in slides if task is None or task.has_regions else ():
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


@listings()
def require_files(slides: Sequence[Slide]) -> None:
    refuse_errors(missing_files(slides))
