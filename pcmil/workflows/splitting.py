"""A run's splits, whether one or a fold's worth, and all that is wrong with them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pcmil.cohort.entry import Slide
from pcmil.cohort.folds import Fold, make_folds
from pcmil.cohort.labels import confounding
from pcmil.cohort.problems import Problem
from pcmil.cohort.splits import assign_splits, split_problems
from pcmil.errors import CohortError, listing
from pcmil.mil.bags import SlideBags
from pcmil.mil.settings import SharedSettings, TrainSettings
from pcmil.mil.tasks.base import Task
from pcmil.mil.tasks.registry import TASKS
from pcmil.workflows.bag_counts import count_problems

Folds = dict[int | None, Fold]  # by the setting `fold`, so a single split is under None


def pose_task(
    slides: Sequence[Slide], settings: TrainSettings
) -> tuple[Task | None, list[Problem]]:
    """The task, unless the labels do not suit it, and all that is wrong with them."""
    try:
        task = TASKS[settings.task].of(slides, settings)
    except CohortError as error:
        return None, [Problem(None, str(error))]
    problems = task.problems(slides)
    return None if problems else task, problems + (confounding(slides) if task.classes else [])


def plan_folds(
    slides: Sequence[Slide], task: Task, settings: SharedSettings, earlier: Mapping[str, str]
) -> Folds:
    if settings.is_cross_validated:
        locked = locked_patients(slides)
        slides = [slide for slide in slides if slide.patient not in locked]
    labels = np.array([task.label(slide) for slide in slides], float)
    strata = task.strata(labels).tolist() if slides else []
    by_slide = {slide.slide_id: stratum for slide, stratum in zip(slides, strata, strict=True)}
    if settings.is_cross_validated:
        return dict(enumerate(make_folds(slides, by_slide, settings.folds, settings.hold_out)))
    splits = {s.slide_id: str(s.split) for s in assign_splits(slides, earlier, by_slide)}
    return {None: Fold(splits, [])}


def locked_patients(slides: Sequence[Slide]) -> set[str]:
    """Folds would train on a test set that the cohort names, so they leave it out."""
    return {slide.patient for slide in slides if slide.split == "test"}


def in_fold(slides: Sequence[SlideBags], fold: Fold) -> list[SlideBags]:
    return [
        replace(each, slide=replace(each.slide, split=fold.splits[each.slide.slide_id]))
        for each in slides
        if each.slide.slide_id in fold.splits
    ]


def fold_problems(
    slides: Sequence[SlideBags], task: Task, folds: Folds, files: Mapping[str, Hashable]
) -> Iterator[Problem]:
    def problems_in(fold: Fold) -> Iterator[Problem]:
        own = in_fold(slides, fold)
        yield from split_problems([each.slide for each in own], files)
        yield from count_problems(own, task)

    return _once_each(folds, problems_in)


def _once_each(folds: Folds, find: Callable[[Fold], Iterable[Problem]]) -> Iterator[Problem]:
    places = defaultdict(list)
    for number, fold in folds.items():
        for problem in find(fold):
            places[problem].append(f"{number} ({listing(fold.held_out)})".removesuffix(" ()"))
    for problem, names in places.items():
        which = "every fold" if len(names) == len(folds) else f"fold {listing(names)}"
        where = "" if None in folds else f"In {which}: "
        yield replace(problem, message=where + problem.message)
