"""A model's scout: the 5x model, and the band, that `predict --fast` uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from pcmil.cohort.entry import Slide
from pcmil.errors import SettingsError, StoreError
from pcmil.evaluation.band import SLIVER_TILES, Band, Scouted, fit_band
from pcmil.features.shard import ShardInfo
from pcmil.features.store import Store
from pcmil.grid import COARSE_MPP, TILE_MPP, ZOOMED_CONTEXT, find_cells
from pcmil.mil.model_files import marks_of
from pcmil.mil.tasks.binary import Binary
from pcmil.storage import fingerprint, read_versioned, write_json
from pcmil.workflows.model_choice import Chosen
from pcmil.workflows.results import Results

if TYPE_CHECKING:
    from pcmil.mil.cascade import Cascade

FORMAT = 1
FOLDER, BAND_FILE = "scout", "band.json"


@dataclass(frozen=True)
class Scout:
    chosen: Chosen
    band: Band

    @classmethod
    def of(cls, model: Chosen) -> "Scout":
        """It is in the model's folder, or in its run folder."""
        require_scoutable(model)
        homes = [folder / FOLDER for folder in (model.folders[0], model.folders[0].parent)]
        for home in (home for home in homes if (home / BAND_FILE).is_file()):
            record, chosen = read_versioned(home / BAND_FILE, FORMAT), Chosen.of([home])
            if (record["model"], record["scout"]) == (model.fingerprint, chosen.fingerprint):
                return cls(chosen, Band(**record["band"]))
        raise StoreError(
            f"--fast needs a 5x model that was fitted to {model.folders[0]} as it is now. Make one "
            "with `pcmil scout MODEL COHORT STORE 5X_STORE`."
        )

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.chosen.fingerprint, self.band.model_dump())

    def cascade(self, models: Sequence[Path], device: str) -> "Cascade":
        from pcmil.mil.cascade import Cascade
        from pcmil.mil.ensemble import Ensemble

        return Cascade(Ensemble(self.chosen.folders, device), Ensemble(models, device), self.band)


def require_scoutable(model: Chosen) -> None:
    recipe = model.recipe
    is_ours = recipe.mpp == TILE_MPP and not (recipe.imported_from or recipe.derived)
    if len(model.folders) > 1 or not (is_ours and isinstance(model.task, Binary)):
        raise SettingsError(
            "Fast prediction is for one model of cancer against benign, on features that `pcmil "
            f"extract` made at {TILE_MPP} µm/px. Predict with {model.folders[0]} in the usual way."
        )


def require_coarse(stores: Sequence[Store], model: Chosen) -> None:
    for recipe in (store.recipe for store in stores):
        if recipe.min_tissue != model.recipe.min_tissue:
            raise SettingsError(
                f"The 5x features have a --min-tissue of {recipe.min_tissue}, and the model's have "
                f"{model.recipe.min_tissue}. Distil from the model's own store."
            )
        derived = recipe.derived
        if (
            recipe.mpp != COARSE_MPP
            or recipe.imported_from
            or (derived and derived.tissue != "all")
        ):
            raise SettingsError("A scout must see all the tissue, at 5x alone. Set tissue=all.")


def in_the_models_splits(
    model: Chosen, slides: Sequence[Slide], infos: Mapping[str, ShardInfo]
) -> list[Slide]:
    """What the model has not met is for testing, so the scout may be tested wherever it may."""
    seen = model.records[0]["seen"]
    split_of = {mark: split for split in ("val", "train") for mark in seen[split]}
    return [
        replace(slide, split=split_of.get(file) or split_of.get(patient) or "test")
        for slide in slides
        for patient, file in [marks_of(slide, infos[slide.slide_id].identity)]
    ]


def fit_scout(
    model: Chosen,
    results: Results,
    stores: tuple[Store, Store],
    sensitivity: float,
    device: str,
) -> pd.DataFrame:
    """Save a band for the winner of `results`, and return what it makes of validation.

    `stores` are at 5x and at 20x.
    """
    coarse_model = Chosen.of([results.folder.path])
    bags = results.predictions(results.winner).where("split", "val").where("context", "slide").table
    slides = dict(zip(bags["slide_id"], bags["label"] == 1, strict=True))
    cascade = Scout(coarse_model, Band(low=0, high=0)).cascade(model.folders, device)
    scouted, decisions = [], {}
    for name, has_cancer in slides.items():
        far = cascade.scout.predict(stores[0].read(name)).regions[ZOOMED_CONTEXT]
        full = cascade.fine.predict(stores[1].read(name))
        near, decisions[name] = full.regions[ZOOMED_CONTEXT], full.values["decision"]
        rows = find_cells(near.cells, far.cells)
        is_kept = (rows >= 0) & (near.tiles[rows] >= SLIVER_TILES)
        logits, called = far.values["logit"][is_kept], near.values["called"][rows[is_kept]]
        scouted.append(Scouted(logits, called, has_cancer, decisions[name] == "cancer"))
    threshold = cascade.scout.models[0].calibration_of(ZOOMED_CONTEXT).threshold
    cascade = replace(cascade, band=fit_band(scouted, sensitivity, threshold))
    both = {"model": model.fingerprint, "scout": coarse_model.fingerprint}
    record = {"format": FORMAT, **both, "band": cascade.band.model_dump()}
    write_json(results.folder.path / BAND_FILE, record)
    return pd.DataFrame(
        {"slide_id": name, "decision": fast.values["decision"], "full_decision": decisions[name]}
        | {"tiles": tiles.info.tiles, "zoomed_tiles": fast.values["zoomed_tiles"]}
        for name in slides
        for tiles, fast in [cascade.predict(stores[0].read(name), [stores[1].read(name)])]
    )
