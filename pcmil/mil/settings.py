"""The settings of one training run. docs/commands.md explains each."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from pcmil.cohort.folds import MAX_FOLDS, HoldOut
from pcmil.cohort.grades import GradeScale
from pcmil.features.inputs import spell_inputs, terms_of
from pcmil.features.recipe import Tissue
from pcmil.mil.alpha import SLIDE_ONLY, spell_alpha
from pcmil.mil.backbones.registry import backbone_name
from pcmil.mil.regions import RegionRule
from pcmil.mil.tasks.registry import TASKS, TaskName

PathText = Annotated[
    str | None, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v or None)
]

_TASK_SYNONYMS = {"ordinal": "grading", "multi-class": "multiclass", "multi_class": "multiclass"}


class SharedSettings(RegionRule):
    """They decide what is scored, so all the trials of a sweep have the same."""

    task: TaskName = "binary"
    grades: tuple[str, ...] = ()
    grade_scale: GradeScale | None = None
    survival_bins: int = Field(default=4, ge=2, le=100)
    folds: int | None = Field(default=None, ge=2, le=MAX_FOLDS)
    hold_out: HoldOut | None = None
    tissue: Annotated[Tissue, BeforeValidator(lambda text: str(text).strip().lower())] = "all"

    @field_validator("task", mode="before")
    @classmethod
    def _one_name(cls, value: object) -> object:
        name = str(value).strip().lower()
        return _TASK_SYNONYMS.get(name, name)

    @field_validator("grades", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> object:
        names = value.strip("[] ").split(",") if isinstance(value, str) else value
        is_list = isinstance(names, list | tuple)
        return tuple(filter(None, (str(name).strip() for name in names))) if is_list else value

    @property
    def is_cross_validated(self) -> bool:
        return bool(self.folds or self.hold_out)


class TrainSettings(SharedSettings):
    alpha: Annotated[str, BeforeValidator(spell_alpha)] = SLIDE_ONLY
    backbone: Annotated[str, BeforeValidator(backbone_name)] = "abmil"
    backbone_weights: PathText = None
    features: PathText = None
    inputs: Annotated[str | None, BeforeValidator(spell_inputs)] = None
    seed: int = Field(default=0, ge=0, lt=2**32)
    fold: int | None = Field(default=None, ge=0)
    epochs: int = Field(default=20, ge=1, le=10_000)
    min_epochs: int = Field(default=10, ge=0)
    min_updates: int = Field(default=300, ge=0)
    patience: int = Field(default=5, ge=1)
    select_on: str | None = None
    lr: float = Field(default=1e-4, gt=0, le=1)
    weight_decay: float = Field(default=1e-5, ge=0, le=1)
    warmup: float = Field(default=0.0, ge=0, lt=1)
    accumulate: int = Field(default=1, ge=1, le=10_000)
    clip_norm: float | None = Field(default=None, gt=0)
    dropout: float = Field(default=0.25, ge=0, le=0.9)
    input_dropout: float = Field(default=0.1, ge=0, le=0.9)
    balance: Literal["context", "pooled", "none"] = "context"
    standardize: bool = True
    gradient: Literal["exact", "sampled"] = "sampled"

    @field_validator("balance", "gradient", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator(
        *("min_tumor_coverage", "grade_scale", "folds", "hold_out", "select_on", "clip_norm"),
        mode="before",
    )
    @classmethod
    def _may_be_off(cls, value: object) -> object:
        text = str(value).strip().lower()
        return None if text in ("none", "null", "off", "") else {"nll": "loss"}.get(text, text)

    @model_validator(mode="after")
    def _fits_the_task(self) -> Self:
        task = TASKS[self.task]
        if self.select_on not in (None, *task.metrics):
            raise ValueError(
                f"for task={self.task}, `select_on` is one of {', '.join(task.metrics)}"
            )
        if not (self.is_slide_only or task.has_regions):
            raise ValueError(f"regions have no label in task={self.task}. Set alpha=slide-only")
        if (self.grades or self.grade_scale) and self.task != "grading":
            raise ValueError("`grades` and `grade_scale` need task=grading")
        if self.fold is not None and not self.is_cross_validated:
            raise ValueError("`fold` needs `folds` or `hold_out`")
        terms = terms_of(self.inputs) if self.inputs else []
        if self.tissue == "all" and any(term.needs_teacher for term in terms):
            raise ValueError(
                f"inputs={self.inputs} needs all sixteen 20x tiles of each 5x one. Set "
                "tissue=complete"
            )
        return self

    @property
    def store_key(self) -> str | None:
        """Equal for trials on the same features. A student, or a control, differs by seed."""
        if not self.inputs:
            return self.features
        is_seeded = any(term.is_seeded for term in terms_of(self.inputs))
        return f"{self.features or ''} inputs={self.inputs}{f' seed={self.seed}' * is_seeded}"

    @property
    def is_slide_only(self) -> bool:
        return self.alpha == SLIDE_ONLY

    @property
    def metric(self) -> str:
        """What chooses the epoch."""
        return self.select_on or TASKS[self.task].metrics[0]

    @property
    def without_repeats(self) -> Self:
        """Equal for the seeds and folds of one setting."""
        return self.model_copy(update={"seed": 0, "fold": None})
