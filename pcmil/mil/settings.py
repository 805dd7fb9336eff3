"""The settings of one training run. docs/settings.md explains each."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from pcmil.mil.alpha import SLIDE_ONLY, spell_alpha
from pcmil.mil.backbones.registry import backbone_name
from pcmil.mil.regions import RegionRule


class TrainSettings(RegionRule):
    alpha: Annotated[str, BeforeValidator(spell_alpha)] = SLIDE_ONLY
    backbone: Annotated[str, BeforeValidator(backbone_name)] = "abmil"
    seed: int = Field(default=0, ge=0, lt=2**32)
    epochs: int = Field(default=20, ge=1, le=10_000)
    min_epochs: int = Field(default=10, ge=0)
    min_updates: int = Field(default=300, ge=0)
    patience: int = Field(default=5, ge=1)
    lr: float = Field(default=1e-4, gt=0, le=1)
    weight_decay: float = Field(default=1e-5, ge=0, le=1)
    dropout: float = Field(default=0.25, ge=0, le=0.9)
    input_dropout: float = Field(default=0.1, ge=0, le=0.9)
    balance: Literal["context", "pooled", "none"] = "context"
    standardize: bool = True

    @field_validator("balance", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    @property
    def rule(self) -> RegionRule:
        return RegionRule(**self.model_dump(include=set(RegionRule.model_fields)))
