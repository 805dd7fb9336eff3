"""What a model says about one slide. Positions are level-0 pixels from the slide's origin."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from pydantic import Field, field_validator

from pcmil.grid import REGION_UM, Frame, Lattice, find_cells
from pcmil.settings import Settings


class MapSettings(Settings):
    threshold: float = Field(default=0.9, ge=0, le=1)  # for display only, as in Figure 2
    context: str = "2mm"

    @field_validator("context")
    @classmethod
    def _is_regional(cls, context: str) -> str:
        if context not in REGION_UM:
            raise ValueError(f"give one of {', '.join(REGION_UM)}")
        return context


@dataclass(frozen=True)
class RegionScores:
    cells: np.ndarray  # (n, 2) column and row, as from Lattice.regions, in any order
    probability: np.ndarray
    called: np.ndarray  # the calibrated decision, whose threshold need not be 0.5
    names: np.ndarray | None = None  # a graded model's predicted class
    zoomed: np.ndarray | None = None  # in fast prediction, whether any of it was seen at 20x

    def __post_init__(self) -> None:
        columns = [self.probability, self.called, *([] if self.names is None else [self.names])]
        if any(np.shape(column) != (len(self.cells),) for column in columns):
            raise ValueError(f"{len(self.cells)} regions need one score each")
        if not ((self.probability >= 0) & (self.probability <= 1)).all():
            raise ValueError("a region's probability is not between 0 and 1")

    def find(self, cells: np.ndarray) -> np.ndarray:
        """The row of each (column, row) in `cells`, or -1 where no region was scored."""
        return find_cells(self.cells, cells)


@dataclass(frozen=True)
class SlideMap:
    slide_id: str
    frame: Frame
    lattice: Lattice
    corners: np.ndarray  # (n, 2), and empty for a slide with no tissue
    attention: np.ndarray  # (n,), summing to 1
    regions: Mapping[str, RegionScores]  # by context; empty if the model scores no regions
    probability: float | None
    decision: str
    cancer_mm2: float | None
    model: str  # a caption

    def __post_init__(self) -> None:
        if self.attention.shape != (len(self.corners),) or not np.isfinite(self.attention).all():
            raise ValueError(f"{len(self.corners)} tiles need one finite attention value each")
        for context in self.regions:
            if (self.region_of_tiles(context) < 0).any():
                raise ValueError(f"a {context} region that holds tissue has no score")

    @property
    def contexts(self) -> list[str]:
        """Those with something to draw, the largest first."""
        return [context for context in REGION_UM if context in self.regions and len(self.corners)]

    @property
    def relative_attention(self) -> np.ndarray:
        """As a multiple of an even share, which means the same on slides of any size."""
        return self.attention.astype(float) * len(self.attention)

    def region_of_tiles(self, context: str) -> np.ndarray:
        return self.regions[context].find(self.lattice.regions(self.corners, context))

    def top_tiles(self, count: int) -> list[int]:
        return np.argsort(-self.attention, kind="stable")[:count].tolist()
