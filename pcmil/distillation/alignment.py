"""One slide's 5x and 20x shards, lined up on the tissue that is compared."""

from collections.abc import Callable
from functools import cache, cached_property

import numpy as np

from pcmil.errors import StoreError
from pcmil.features.recipe import Tissue
from pcmil.features.shard import Shard
from pcmil.grid import CHILDREN, children_of, find_cells
from pcmil.storage import fingerprint

# Roles of the stores that others are derived from. Adapted encoders go by their own names.
NATIVE, TEACHER, SECOND, GRID = "x", "teacher", "second", "grid"


class Aligned:
    """`read` gives the slide's shard in the store of a role."""

    def __init__(self, read: Callable[[str], Shard], tissue: Tissue, cap: int | None) -> None:
        self._read, self._tissue, self._cap = cache(read), tissue, cap
        self.info = self._read(NATIVE).info

    @cached_property
    def cells(self) -> np.ndarray:
        """The 5x tiles, row by row. A complete one has all of its sixteen children."""
        cells = self.info.lattice.cells(self._read(NATIVE).corners)
        if self._tissue == "all":
            return cells
        found = self._rows(TEACHER, children_of(cells)).reshape(-1, CHILDREN)
        complete = cells[(found >= 0).all(axis=1)]
        # By the file and not the seed, so that every input of a comparison has the same.
        draw = np.random.RandomState(int(fingerprint(self.info.identity)[:8], 16))
        return complete[np.sort(draw.permutation(len(complete))[: self._cap])]

    def coarse(self, role: str) -> np.ndarray:
        """(tiles, width)."""
        return self._features(role, self.cells)

    @cached_property
    def children(self) -> np.ndarray:
        """(tiles, 16, width), row by row."""
        features = self._features(TEACHER, children_of(self.cells))
        return features.reshape(-1, CHILDREN, features.shape[1])

    def _features(self, role: str, cells: np.ndarray) -> np.ndarray:
        rows = self._rows(role, cells)
        if (rows < 0).any():
            raise StoreError(
                f"The `{role}` features of {self.info.slide.slide_id} lack tiles that its other "
                "features have. Delete its shards, and run this again."
            )
        return self._read(role).features[rows].astype(np.float32)

    def _rows(self, role: str, cells: np.ndarray) -> np.ndarray:
        shard, own = self._read(role), self.info.slide
        if (shard.info.slide.sha256, shard.info.slide.mpp) != (own.sha256, own.mpp):
            raise StoreError(
                f"The `{role}` and 5x features of {own.slide_id} are of different files. Put the "
                "slide where the cohort says, and run this again."
            )
        return find_cells(shard.info.lattice.cells(shard.corners), cells)
