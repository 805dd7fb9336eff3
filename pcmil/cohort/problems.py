"""Problems are collected, so that one run shows the user all of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from pcmil.errors import MOST_SHOWN, CohortError


@dataclass(frozen=True)
class Problem:
    slide_id: str | None
    message: str
    severity: Literal["error", "warning"] = "error"
    needs_files: bool = False  # may only mean that the images are not on this machine

    def __str__(self) -> str:
        return f"{self.slide_id}: {self.message}" if self.slide_id else self.message


def refuse_errors(problems: Iterable[Problem]) -> list[str]:
    """Raise if any problem is an error. Return the warnings."""
    problems = list(problems)
    errors = [str(problem) for problem in problems if problem.severity == "error"]
    if len(errors) > MOST_SHOWN:
        errors[MOST_SHOWN:] = [f"... and {len(errors) - MOST_SHOWN:,} more."]
    if errors:
        raise CohortError("\n".join(errors))
    return [str(problem) for problem in problems]
