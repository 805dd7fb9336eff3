"""The tasks by name."""

from typing import Annotated, Literal

from pydantic import Field

from pcmil.mil.tasks.binary import Binary
from pcmil.mil.tasks.grading import Grading
from pcmil.mil.tasks.multiclass import Multiclass
from pcmil.mil.tasks.regression import Regression
from pcmil.mil.tasks.survival import Survival

TaskName = Literal["binary", "multiclass", "grading", "survival", "regression"]
AnyTask = Annotated[
    Binary | Multiclass | Grading | Survival | Regression, Field(discriminator="name")
]
TASKS: dict[str, type[AnyTask]] = {
    "binary": Binary,
    "multiclass": Multiclass,
    "grading": Grading,
    "survival": Survival,
    "regression": Regression,
}
