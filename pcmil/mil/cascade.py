"""Fast prediction: a scout scores every region at 5x, and the 20x model those that it doubts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pcmil.errors import SlideError
from pcmil.evaluation.band import Band
from pcmil.features.shard import Shard
from pcmil.grid import REGION_UM, ZOOM, ZOOMED_CONTEXT, find_cells
from pcmil.mil.ensemble import Ensemble, RegionReadout, SlidePrediction, cancer_mm2
from pcmil.mil.regions import all_regions
from pcmil.mil.tasks.base import Readout

_UNREADABLE = "Part of its tissue could not be read. Predict it without --fast."


@dataclass(frozen=True)
class Cascade:
    scout: Ensemble
    fine: Ensemble
    band: Band

    def to_zoom(self, coarse: Shard, first: Shard | None = None) -> np.ndarray:
        """The (column, row) of the regions to see first, or, given those, of any to see next."""
        doubted, called, top = self._triage(coarse, self.scout.predict(coarse))
        return self._unconfirmed(called, top, first) if first else doubted

    def predict(self, coarse: Shard, fine: Sequence[Shard]) -> tuple[Shard, SlidePrediction]:
        """`fine` holds what `to_zoom` asked for. Return the 20x tiles too, without features.

        A bag that is partly zoomed is cancer if either part is. The scout speaks for its part by
        its most suspect region, since only regions' scores are known to be safe outside the band.
        """
        scouted, tiles = self.scout.predict(coarse), _fine_tiles(coarse)
        if not len(tiles.corners):
            return tiles, scouted
        (doubted, called, top), zoomed, regions = self._triage(coarse, scouted), None, {}
        if len(doubted):
            more = self._unconfirmed(called, top, fine[0])
            near = [_only(fine[0], doubted), _only(fine[-1], more)]
            corners, features = (
                np.concatenate([getattr(each, name) for each in near])
                for name in ("corners", "features")
            )
            if not len(corners):
                raise SlideError(_UNREADABLE)
            info, doubted = fine[0].info, np.concatenate([doubted, more])
            zoomed = self.fine.predict(Shard.of(info.recipe, info.slide, corners, features))
        is_zoomed, lattice = _lie_in(tiles, doubted), tiles.info.lattice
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

    def _triage(
        self, coarse: Shard, scouted: SlidePrediction
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A `Triage`, as cells. A region in which a 5x tile could not be read is in doubt too."""
        tiles, regions = _fine_tiles(coarse), scouted.regions.get(ZOOMED_CONTEXT)
        lattice, seen = tiles.info.lattice, coarse.info.lattice.cells(coarse.corners)
        own = lattice.regions(tiles.corners, ZOOMED_CONTEXT)
        unseen = own[find_cells(seen, lattice.cells(tiles.corners) // ZOOM) < 0]
        if not regions:
            return np.unique(unseen, axis=0), own[:0], own[:0]
        cells = regions.cells
        sizes = np.bincount(find_cells(cells, own) + 1, minlength=len(cells) + 1)[1:]
        found = self.band.triage(regions.values["logit"], sizes)
        doubted = np.unique(np.concatenate([unseen, cells[found.doubted]]), axis=0)
        return doubted, cells[found.called & (find_cells(doubted, cells) < 0)], cells[[found.top]]

    def _unconfirmed(self, called: np.ndarray, top: np.ndarray, first: Shard) -> np.ndarray:
        """All that the scout called, unless 20x finds cancer where the scout was surest.

        On tissue unlike its training, a 5x model can be sure of a whole benign slide.
        """
        checked = self.fine.predict(_only(first, top)).regions if len(called) else {}
        is_confirmed = bool(checked) and checked[ZOOMED_CONTEXT].values["called"].all()
        return called[:0] if is_confirmed else called


Part = tuple[np.ndarray, Readout]  # for each score, the region of a context that it speaks for


def _fine_tiles(coarse: Shard) -> Shard:
    fine = coarse.info.fine_tiles
    assert fine
    recipe = coarse.info.recipe.model_copy(update={"mpp": coarse.info.recipe.mpp / ZOOM})
    info = coarse.info.model_copy(update={"recipe": recipe, "tiles": len(fine[1])})
    return Shard(info, fine[1], np.empty((info.tiles, 0), np.float16))


def _lie_in(shard: Shard, regions: np.ndarray) -> np.ndarray:
    return find_cells(regions, shard.info.lattice.regions(shard.corners, ZOOMED_CONTEXT)) >= 0


def _only(shard: Shard, regions: np.ndarray) -> Shard:
    return shard.where(_lie_in(shard, regions))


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
        raise SlideError(_UNREADABLE)
    return {name: each[order[firsts]] for name, each in values.items()}
