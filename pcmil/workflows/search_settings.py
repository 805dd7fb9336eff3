"""The `search` block of a sweep. docs/search.md explains each key."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from pcmil.evaluation.objective import Objective
from pcmil.evaluation.selection import ByContext, mean_score
from pcmil.mil.settings import TrainSettings
from pcmil.settings import Settings

Percent = Annotated[int, BeforeValidator(lambda v: str(v).rstrip("% ")), Field(ge=0, le=100)]
Context = Annotated[
    Literal["slide", "4mm", "2mm", "1mm"],
    BeforeValidator(lambda v: str(v).lower().replace(" ", "")),
]


class SearchSettings(Settings):
    objective: str | None = None  # a metric, `regional` or `pareto`; by default what picks epochs
    margin: float = Field(default=0.02, ge=0)
    budget: int = Field(default=20, ge=1, le=1000)
    bounds: dict[Context, tuple[Percent, Percent]] = {}
    settings: dict[str, list[Any] | dict[str, Any]] = {}
    presets: bool = True
    prune: bool = True
    sampler: Literal["tpe", "random"] = "tpe"
    finalists: int = Field(default=3, ge=1, le=100)
    confirm_seeds: int = Field(default=3, ge=1, le=100)

    @field_validator("objective", "sampler", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        name = "_".join(value.lower().replace("-", " ").split())
        return "specificity_at_98" if name == "s@98" else name

    @model_validator(mode="after")
    def _bounds_hold_a_mix(self) -> "SearchSettings":
        lows, highs = zip(*map(self.bounds_of, ("slide", "4mm", "2mm", "1mm")), strict=True)
        if not sum(lows) <= 100 <= sum(highs) or any(a > b for a, b in self.bounds.values()):
            raise ValueError(
                "give each as [lowest, highest] percent, such that a mix can add to 100"
            )
        return self

    def bounds_of(self, context: str) -> tuple[int, int]:
        return {str(key): pair for key, pair in self.bounds.items()}.get(context, (0, 100))

    def metric(self, base: TrainSettings) -> str:
        return (
            base.metric if self.objective in (None, "regional", "pareto") else str(self.objective)
        )

    def objective_for(
        self, base: TrainSettings, contexts: Sequence[str], slide_only: Sequence[ByContext]
    ) -> Objective:
        """`slide_only` holds the baseline's validation scores, once there are any."""
        metric = self.metric(base)
        if self.objective != "regional":
            return Objective(metric, contexts)
        floor = mean_score(slide_only, ["slide"], metric) - self.margin if slide_only else None
        return Objective(metric, [context for context in contexts if context != "slide"], floor)
