"""Everything but the slide that decides a feature's value."""

from typing import Any, Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from pcmil.features.encoder import Encoder
from pcmil.grid import TILE_MPP, TILE_PX
from pcmil.settings import Settings
from pcmil.storage import fingerprint

MIN_TISSUE = 0.25

Tissue = Literal["all", "complete"]


class Derivation(Settings):
    """How a store is computed from others. `features/inputs.py` reads `inputs`."""

    inputs: str
    tissue: Tissue
    cap: int | None  # on the complete 5x tiles of a slide
    seed: int | None  # of the controls
    sources: dict[str, "Recipe"]  # by their role
    predictors: dict[str, str]  # the SHA-256 of each one's weights
    mse: float | None = None  # of its prediction of the teacher's mean, if it holds just one


class Recipe(Settings):
    encoder: str
    weights_sha256: str | None  # unknown for imported features
    pooling: str
    width: int
    input_px: int | None = Field(ge=28, le=1024)
    mpp: float = Field(default=TILE_MPP, ge=0.1, le=8)
    tile_px: int = Field(default=TILE_PX, ge=1)
    min_tissue: float | None = Field(default=MIN_TISSUE, ge=0, le=1)
    overlap_px: int = 0
    imported_from: str | None = None
    definition: Encoder | None = None  # of a `timm:` or `hf:` encoder, whose source may change
    derived: Derivation | None = None

    @model_serializer(mode="wrap")
    def _without_empty_blocks(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {k: v for k, v in dump(self).items() if v or k not in ("definition", "derived")}

    @property
    def tile_um(self) -> float:
        return self.tile_px * self.mpp

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.model_dump())

    def differences(self, other: "Recipe") -> str:
        mine, theirs = self.model_dump(), other.model_dump()
        definitions = mine.pop("definition", {}), theirs.pop("definition", {})
        if self.encoder == other.encoder and all(definitions):
            mine, theirs = definitions[0] | mine, definitions[1] | theirs
        mine, theirs = (
            {"inputs": None} | each.pop("derived", {}) | each for each in (mine, theirs)
        )
        return "; ".join(
            f"{key} {_brief(key, mine[key])} against {_brief(key, theirs[key])}"
            for key in mine
            if mine[key] != theirs.get(key, mine[key])
        )


def _brief(key: str, value: object) -> str:
    return str(value)[: 16 if key.endswith("sha256") else 60]
