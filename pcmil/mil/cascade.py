"""Fast prediction: a scout scores every region at 5x, and the 20x model those that it doubts."""

from dataclasses import dataclass

import numpy as np

from pcmil.errors import SlideError
from pcmil.evaluation.band import Band
from pcmil.features.shard import Shard
from pcmil.grid import REGION_UM, ZOOM, ZOOMED_CONTEXT, find_cells
from pcmil.mil.ensemble import Ensemble, RegionReadout, SlidePrediction, cancer_mm2
from pcmil.mil.regions import all_regions
from pcmil.mil.tasks.base import Readout


@dataclass(frozen=True)
class Cascade:
    scout: Ensemble
    fine: Ensemble
    band: Band

    def doubted(self, coarse: Shard) -> np.ndarray:
        """The (column, row) of the regions to zoom in on."""
        return self._doubted(coarse, self.scout.predict(coarse))

    def predict(self, coarse: Shard, fine: Shard | None) -> tuple[Shard, SlidePrediction]:
        """Return the slide's 20x tiles too, without features, as what the prediction is laid on.

        A bag that is partly zoomed is cancer if either part is. The scout speaks for its part by
        its most suspect region, since only regions' scores are known to be safe outside the band.
        """
        scouted, tiles = self.scout.predict(coarse), _fine_tiles(coarse)
        doubted, lattice = self._doubted(coarse, scouted), tiles.info.lattice
        is_zoomed = _lie_in(tiles, doubted)
        near = fine and fine.where(_lie_in(fine, doubted))
        if not len(tiles.corners):
            return tiles, scouted
        if len(doubted) and not (near and len(near.corners)):
            raise SlideError("The regions in doubt gave no 20x tile. Predict it without --fast.")
        zoomed, regions = self.fine.predict(near) if near and len(doubted) else None, {}
        for context in ("slide", *REGION_UM):
            parts = [_far(scouted, context, doubted), *([_near(zoomed, context)] if zoomed else [])]
            if context == "slide":
                cells, member = np.zeros((1, 2), int), np.zeros(len(is_zoomed), int)
            else:
                bags = all_regions(tiles.corners, lattice, context)
                cells, member = bags.regions, bags.member
            counts = {"zoomed_tiles": np.bincount(member, is_zoomed).astype(int)}
            values = _most_suspect(cells, parts) | counts
            regions[context] = RegionReadout(cells, np.bincount(member), values)
        whole = {k: v.item() for k, v in regions.pop("slide").values.items() if k != "called"}
        parents = find_cells(
            coarse.info.lattice.cells(coarse.corners), lattice.cells(tiles.corners) // ZOOM
        )
        shares = np.where(parents < 0, 0, scouted.attention[parents] if len(coarse.corners) else 0)
        attention = shares / np.bincount(parents + 1)[parents + 1]
        return tiles, SlidePrediction(whole | cancer_mm2(regions, lattice), regions, attention)

    def _doubted(self, coarse: Shard, scouted: SlidePrediction) -> np.ndarray:
        """A region in which a 5x tile could not be read is in doubt too."""
        tiles = _fine_tiles(coarse)
        lattice, regions = tiles.info.lattice, scouted.regions.get(ZOOMED_CONTEXT)
        seen = coarse.info.lattice.cells(coarse.corners)
        is_unseen = find_cells(seen, lattice.cells(tiles.corners) // ZOOM) < 0
        cells = [lattice.regions(tiles.corners[is_unseen], ZOOMED_CONTEXT)]
        cells += [regions.cells[self.band.holds(regions.values["logit"])]] if regions else []
        return np.unique(np.concatenate(cells), axis=0)


Part = tuple[np.ndarray, Readout]  # for each score, the region of a context that it speaks for


def _fine_tiles(coarse: Shard) -> Shard:
    fine = coarse.info.fine_tiles
    assert fine
    recipe = coarse.info.recipe.model_copy(update={"mpp": coarse.info.recipe.mpp / ZOOM})
    info = coarse.info.model_copy(update={"recipe": recipe, "tiles": len(fine[1])})
    return Shard(info, fine[1], np.empty((info.tiles, 0), np.float16))


def _lie_in(shard: Shard, regions: np.ndarray) -> np.ndarray:
    return find_cells(regions, shard.info.lattice.regions(shard.corners, ZOOMED_CONTEXT)) >= 0


def _far(scouted: SlidePrediction, context: str, doubted: np.ndarray) -> Part:
    """The scout's scores outside the doubted regions."""
    is_small = context != "slide" and REGION_UM[context] < REGION_UM[ZOOMED_CONTEXT]
    own = context if is_small else ZOOMED_CONTEXT
    if own not in scouted.regions:
        return np.empty((0, 2), int), {}
    regions = scouted.regions[own]
    is_far = find_cells(doubted, _within(regions.cells, own, ZOOMED_CONTEXT)) < 0
    values = {name: each[is_far] for name, each in regions.values.items()}
    return _within(regions.cells[is_far], own, context), values


def _near(zoomed: SlidePrediction, context: str) -> Part:
    if context != "slide":
        return zoomed.regions[context].cells, zoomed.regions[context].values
    values = {
        name: np.array([zoomed.values[name]]) for name in ("probability", "threshold", "logit")
    }
    decision = np.array([zoomed.values["decision"]])
    return np.zeros((1, 2), int), values | {"decision": decision, "called": decision == "cancer"}


def _within(cells: np.ndarray, own: str, larger: str) -> np.ndarray:
    return 0 * cells if larger == "slide" else cells // round(REGION_UM[larger] / REGION_UM[own])


def _most_suspect(cells: np.ndarray, parts: list[Part]) -> Readout:
    parts = [part for part in parts if len(part[0])]
    owners = find_cells(cells, np.concatenate([own for own, _ in parts]))
    values = {name: np.concatenate([each[name] for _, each in parts]) for name in parts[0][1]}
    order = np.lexsort((-values["probability"], ~values["called"], owners))
    spoken_for, firsts = np.unique(owners[order], return_index=True)
    if not np.array_equal(spoken_for, np.arange(len(cells))):
        raise SlideError("Part of its tissue could not be read. Predict it without --fast.")
    return {name: each[order[firsts]] for name, each in values.items()}
