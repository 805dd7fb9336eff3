"""Everything but the slide that decides a feature's value."""

from pydantic import Field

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

    @property
    def tile_um(self) -> float:
        return self.tile_px * self.mpp

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.model_dump())

    def differences(self, other: "Recipe") -> str:
        mine, theirs = self.model_dump(), other.model_dump()
        return "; ".join(
            f"{key} {str(mine[key])[:16]} against {str(theirs[key])[:16]}"
            for key in mine
            if mine[key] != theirs[key]
        )
