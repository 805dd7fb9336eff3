"""Write a store in TRIDENT's layout, which MIL-Lab and many other tools read."""

from pathlib import Path

import h5py
import numpy as np

from pcmil.errors import StoreError
from pcmil.features.adapted import is_adapted
from pcmil.features.foreign import MPP_AT_1X, TRIDENT_NAMES
from pcmil.features.shard import Shard, ShardInfo
from pcmil.features.store import Store
from pcmil.storage import file_name, fingerprint, writing

_OUR_MARK = "exported_by_pcmil"


def export_store(store: Store, folder: Path) -> Path:
    """Return the folder of the feature files."""
    recipe = store.recipe
    magnification = MPP_AT_1X / recipe.mpp
    encoder = TRIDENT_NAMES.get(recipe.encoder, recipe.encoder)
    if is_adapted(encoder):  # its name is a path
        encoder = f"adapted_{recipe.fingerprint}"
    job = folder / f"{magnification:g}x_{recipe.tile_px}px_{recipe.overlap_px}px_overlap"
    if recipe.derived:  # its tiles may differ from those of the encoder's own export, too
        job = job.with_name(f"{job.name}_{recipe.derived.inputs[:100]}_{recipe.fingerprint}")
    features = job / file_name(f"features_{encoder}")
    if any(store.info(slide_id).slide.zoomed is not None for slide_id in store.slide_ids):
        raise StoreError(f"{store.path} holds only parts of slides. Export a store of `extract`.")
    targets = {
        slide_id: (
            job / "patches" / f"{file_name(slide_id)}_patches.h5",
            features / f"{file_name(slide_id)}.h5",
        )
        for slide_id in store.slide_ids
    }
    marks = {slide_id: set(map(_mark_in, paths)) for slide_id, paths in targets.items()}
    for slide_id, (patches_path, features_path) in targets.items():
        if marks[slide_id] == {_mark_of(store.info(slide_id))}:
            continue
        shard = store.read(slide_id)
        _write(patches_path, shard, magnification, None)
        _write(features_path, shard, magnification, encoder)
    return features


def _mark_of(info: ShardInfo) -> str:
    return fingerprint(info.model_dump())


def _mark_in(path: Path) -> str | None:
    """Refuses TRIDENT's own files: they hold float32, which an export could not give back."""
    if not path.exists():
        return None
    if h5py.is_hdf5(path):
        with h5py.File(path, locking=False) as file:
            if _OUR_MARK in file.attrs:
                return file.attrs[_OUR_MARK]
    raise StoreError(f"{path} exists, and pcmil did not write it. Export to another folder.")


def _write(path: Path, shard: Shard, magnification: float, encoder: str | None) -> None:
    recipe, slide, pitch = shard.info.recipe, shard.info.slide, shard.info.lattice.pitch
    attributes = {
        "name": slide.slide_id,
        "patch_size": recipe.tile_px,
        "patch_size_level0": round(pitch),
        "level0_magnification": round(magnification * pitch / recipe.tile_px),
        "target_magnification": int(magnification) if magnification % 1 == 0 else magnification,
        "overlap": recipe.overlap_px,
    }
    if slide.size:
        attributes |= {"level0_width": slide.size[0], "level0_height": slide.size[1]}
    with writing(path) as stream, h5py.File(stream, "w") as file:
        file.attrs[_OUR_MARK] = _mark_of(shard.info)
        file.create_dataset("coords", data=shard.corners).attrs.update(attributes)
        if encoder:
            features = file.create_dataset("features", data=shard.features.astype(np.float32))
            features.attrs.update(name=slide.slide_id, encoder=encoder)
