"""Everything but the slide that decides a feature's value."""

from typing import Any

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from pcmil.features.encoder import Encoder
from pcmil.grid import TILE_MPP, TILE_PX
from pcmil.settings import Settings
from pcmil.storage import fingerprint

MIN_TISSUE = 0.25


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

    @model_serializer(mode="wrap")
    def _without_an_empty_definition(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value or key != "definition"}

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
        return "; ".join(
            f"{key} {_brief(key, mine[key])} against {_brief(key, theirs[key])}"
            for key in mine
            if mine[key] != theirs[key]
        )


def _brief(key: str, value: object) -> str:
    return str(value)[: 16 if key.endswith("sha256") else 60]
