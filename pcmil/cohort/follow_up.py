"""Survival columns. They are read only for that task, since `time` may mean something else."""

import re

from pcmil.cohort.entry import Slide
from pcmil.cohort.labels import class_name, number
from pcmil.errors import CohortError

_YES_OR_NO = dict.fromkeys(("1", "true", "yes", "y"), True)
_YES_OR_NO |= dict.fromkeys(("0", "false", "no", "n"), False)
# These say what happened, whichever way round their column is named.
_OUTCOMES = dict.fromkeys(
    ("dead", "died", "death", "deceased", "event", "recurred", "progression", "relapsed"), True
)
_OUTCOMES |= dict.fromkeys(("alive", "living", "censored", "diseasefree", "disease_free"), False)


def follow_up(slide: Slide) -> tuple[float, bool]:
    """The time of the event or of the last contact, and whether it was the event."""
    if slide.time is None or (slide.event is None and slide.censored is None):
        raise CohortError(
            "survival needs `time`, and `event` or `censored`. Name those columns, fill the "
            "cells in, or leave the slide out."
        )
    time = number(slide.time, "time")
    if time <= 0:
        raise CohortError(f"`time` is {slide.time}, and must be above 0. Leave the slide out.")
    cells = {"event": slide.event, "censored": slide.censored}
    answers = {_had_event(cell, column) for column, cell in cells.items() if cell is not None}
    if len(answers) > 1:
        raise CohortError("`event` and `censored` contradict each other. Correct one.")
    return time, answers.pop()


def _had_event(cell: str, column: str) -> bool:
    name = re.sub(r"^\d:", "", class_name(cell))  # cBioPortal writes 1:DECEASED
    if name in _OUTCOMES:
        return _OUTCOMES[name]
    if name not in _YES_OR_NO:
        raise CohortError(f"`{column}` is {cell[:80]!r}. Write 1 or 0, or dead or alive.")
    return _YES_OR_NO[name] == (column == "event")
