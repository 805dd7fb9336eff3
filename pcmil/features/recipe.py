"""Everything but the slide that decides a feature's value."""

from pydantic import Field

from pcmil.grid import TILE_MPP, TILE_PX
from pcmil.settings import Settings
from pcmil.storage import fingerprint


class Recipe(Settings):
    encoder: str
    weights_sha256: str
    pooling: str
    width: int
    input_px: int = Field(ge=28, le=1024)
    mpp: float = Field(default=TILE_MPP, ge=0.1, le=4)
    tile_px: int = TILE_PX
    min_tissue: float = Field(default=0.25, ge=0, le=1)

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
