"""The settings of `distill`. docs/distillation.md explains each."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_validator

from pcmil.features.inputs import ADAPTATIONS, student_name
from pcmil.settings import Settings

MAX_STUDENTS = 1000
Seed = Annotated[int, Field(ge=0, lt=2**32)]
_OFF = ("none", "null", "off", "")


class Setup(Settings):
    """What a folder's students and comparisons all share, and so what it remembers."""

    leave_out: str | None = None
    cap: int | None = Field(default=None, ge=1)
    second_encoder: str | None = None

    @field_validator("leave_out", "cap", "second_encoder", mode="before")
    @classmethod
    def _may_be_off(cls, value: object) -> object:
        text = str(value).strip()
        return None if text.lower() in _OFF else text


class Schedule(Settings):
    """Where a value is None, each kind of student has its own."""

    epochs: int | None = Field(default=None, ge=1, le=10_000)
    patience: int = Field(default=5, ge=1)
    lr: float | None = Field(default=None, gt=0, le=1)


class Student(Settings):
    name: Annotated[str, AfterValidator(student_name)]
    seed: Seed
    epochs: int
    patience: int
    lr: float

    @property
    def is_encoder(self) -> bool:
        return self.name in ADAPTATIONS

    @property
    def label(self) -> str:
        return f"{self.name} seed={self.seed}"


class DistillSettings(Setup, Schedule):
    students: tuple[Annotated[str, AfterValidator(student_name)], ...] = Field(
        default=("direct", "residual", "direct-random", "residual-random"), max_length=MAX_STUDENTS
    )
    seed: tuple[Seed, ...] = Field(default=(0, 1, 2, 3, 4), min_length=1, max_length=100)

    @field_validator("students", "seed", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> object:
        if isinstance(value, list | tuple | range):
            return tuple(value)
        text = str(value).strip("[]() ")
        return () if text.lower() in _OFF else tuple(each.strip() for each in text.split(","))

    @property
    def setup(self) -> Setup:
        return Setup(**self.model_dump(include=set(Setup.model_fields)))

    @property
    def planned(self) -> list[Student]:
        return [
            Student(
                name=name,
                seed=seed,
                epochs=self.epochs or (10 if name in ADAPTATIONS else 30),
                patience=self.patience,
                lr=self.lr or (1e-5 if name in ADAPTATIONS else 3e-4),
            )
            for name in dict.fromkeys(self.students)
            for seed in dict.fromkeys(self.seed)
        ]
