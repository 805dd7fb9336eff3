"""Read the HDF5 feature files of TRIDENT, CLAM and STAMP. What a file does not say is asked for."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import h5py
import numpy as np
from pydantic import Field

from pcmil.errors import StoreError
from pcmil.features.recipe import Recipe
from pcmil.grid import PAPER_TILE_UM, TILE_PX
from pcmil.settings import Settings

MAX_VALUES = 2**31  # in one slide: over a million tiles of UNI2-h
MAX_TILES = 5_000_000
TRIDENT_NAMES = {"uni2-h": "uni_v2"}
MPP_AT_1X = 10


class ImportOptions(Settings):
    encoder: str | None = None
    units: Literal["px", "um"] | Annotated[float, Field(gt=0)] | None = None
    tile_px: int | None = Field(default=None, ge=1)
    tile_um: float | None = Field(default=None, gt=0)


@dataclass(frozen=True)
class Layout:
    """How to read one file's tiles onto its slide."""

    recipe: Recipe
    tile_um: float  # on this slide; a recipe's size is only nominal
    pixels_per_unit: float
    slide_size: tuple[int, int] | None


def read_layout(path: Path, patches: Path | None, mpp: float, options: ImportOptions) -> Layout:
    """`patches` is CLAM's file of the same slide's coordinates, where there is one."""
    with _opened(path) as (file, features, coords):
        said = _attributes(file) | _attributes(features) | _attributes(coords)
        tool = "TRIDENT" if "patch_size_level0" in said else "CLAM"
        tool = tool if "features" in file else "STAMP"
        if said.get("feat_type", "tile") != "tile":
            raise StoreError(f"{path} holds one vector a {said['feat_type']}. Give tile features.")
        if tool == "CLAM" and patches:
            said = _clam_attributes(patches, path, len(coords)) | said
        is_known = "patch_size" in said or (tool == "CLAM" and path.parent.name == "h5_files")
        unit_um = _unit_um(path, "px" if is_known else said.get("unit"), mpp, options)
        tile_um, nominal = _tile_size(path, tool, said, mpp, options)
        values = {
            "encoder": _encoder(path, said, options),
            "weights_sha256": None,
            "pooling": "as imported",
            "width": features.shape[1] if features.ndim == 2 else 0,
            "input_px": None,
            "min_tissue": None,
            "imported_from": tool,
        }
        width, height = said.get("level0_width"), said.get("level0_height")
        size = (int(width), int(height)) if width and height else None
        return Layout(Recipe.parse(values | nominal, str(path)), tile_um, unit_um / mpp, size)


def read_arrays(path: Path, layout: Layout, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Level-0 corners and float16 features, in the file's order."""
    with _opened(path) as (file, features, coords):
        if not len(features):
            return np.empty((0, 2), np.int64), np.empty((0, width), np.float16)
        corners = np.rint(coords[:, :2].astype(float) * layout.pixels_per_unit)
        with np.errstate(over="ignore"):
            values = features[:].astype(np.float16)
        if "augmented" in file:  # STAMP 1 appends altered copies of the tiles
            original = ~_dataset(file, "augmented")[:].astype(bool)
            corners, values = corners[original], values[original]
    if not (np.isfinite(values).all() and (np.abs(corners) < 2**31).all()):
        raise StoreError(f"{path} holds values that are not finite, or too large. Make it again.")
    return corners.astype(np.int64), values


@contextmanager
def _opened(path: Path) -> Iterator[tuple[h5py.File, h5py.Dataset, h5py.Dataset]]:
    if path.with_name(f"{path.name}.lock").exists():
        raise StoreError(
            f"{path} has a .lock file, so TRIDENT has not finished it. Run that again."
        )
    try:
        with h5py.File(path, locking=False) as file:
            name = "features" if "features" in file else "feats"
            if name not in file or "coords" not in file:
                raise StoreError(
                    f"{path} holds only {', '.join(list(file)[:8]) or 'nothing'}. Regions need "
                    "features and coords: give the folder that feature extraction wrote."
                )
            features, coords = _dataset(file, name), _dataset(file, "coords")
            if len(features) and (features.ndim != 2 or coords.shape[:1] != features.shape[:1]):
                raise StoreError(
                    f"{path} has features of {features.shape} and coords of {coords.shape}, which "
                    "is not one vector a tile. Give tile features."
                )
            if features.size > MAX_VALUES or len(coords) > MAX_TILES:
                raise StoreError(f"{path} holds over {MAX_VALUES:,} values or {MAX_TILES:,} tiles.")
            yield file, features, coords
    except (OSError, ValueError, TypeError, LookupError, ArithmeticError, RuntimeError) as error:
        raise StoreError(
            f"{path} cannot be read ({error!r:.200}). Copy or make it again."
        ) from error


def _dataset(file: h5py.File, name: str) -> h5py.Dataset:
    is_own = isinstance(file.get(name, getlink=True), h5py.HardLink)
    if not (is_own and isinstance(file[name], h5py.Dataset)) or file[name].external:
        raise ValueError(f"`{name}` is not an array stored in the file itself")
    return file[name]


def _attributes(node: Any) -> dict[str, Any]:
    values = {k: v.decode() if isinstance(v, bytes) else v for k, v in node.attrs.items()}
    return {key: value for key, value in values.items() if str(value) != "None"}


def _clam_attributes(patches: Path, path: Path, tiles: int) -> dict[str, Any]:
    with h5py.File(patches, locking=False) as file:
        coords = _dataset(file, "coords")
        if len(coords) != tiles:
            raise StoreError(
                f"{path} holds {tiles:,} of the {len(coords):,} tiles in {patches}, so CLAM was "
                "interrupted. Extract that slide again."
            )
        return _attributes(coords)


def _encoder(path: Path, said: Mapping[str, Any], options: ImportOptions) -> str:
    folder = path.parent.name
    in_folder = folder.removeprefix("features_") if "patch_size_level0" in said else folder
    stated = said.get("encoder") or said.get("extractor")
    name = stated or options.encoder or (in_folder if in_folder != folder else None)
    if not name:
        raise StoreError(f"{path} does not say which encoder made it. Name it with --encoder.")
    ours = {theirs: ours for ours, theirs in TRIDENT_NAMES.items()}
    if options.encoder and ours.get(name, name) != ours.get(options.encoder, options.encoder):
        raise StoreError(f"{path} says that {name} made it. Leave --encoder out, or name that.")
    return ours.get(name, str(name))


def _unit_um(path: Path, stated: object, mpp: float, options: ImportOptions) -> float:
    """How many µm one unit of the coordinates is."""
    units = str(stated) if stated in ("px", "um") else options.units
    if units is None:
        raise StoreError(
            f"{path} does not say the units of its coordinates. Give --units px (level-0 pixels), "
            "--units um, or the µm in one unit; with --tile-px or --tile-um, and --encoder. "
            "STAMP 1 used --units 1.142857 --tile-um 256, and sometimes swapped x with y."
        )
    return mpp if units == "px" else 1.0 if units == "um" else float(units)


def _tile_size(
    path: Path, tool: str, said: Mapping[str, Any], mpp: float, options: ImportOptions
) -> tuple[float, dict[str, Any]]:
    """The true side in µm, and the recipe's nominal fields."""
    if tool == "TRIDENT":
        nominal = {
            "tile_px": int(said["patch_size"]),
            "mpp": MPP_AT_1X / float(said["target_magnification"]),
            "overlap_px": int(said.get("overlap", 0)),
        }
        return float(said["patch_size_level0"]) * mpp, nominal
    if stated := said.get("tile_size_um", said.get("tile_size")) if tool == "STAMP" else None:
        tile_px = int(said.get("tile_size_px", 224))
        return float(stated), {"tile_px": tile_px, "mpp": float(stated) / tile_px}
    if "patch_size" in said and "downsample" in said:
        tile_um = int(said["patch_size"]) * int(np.ravel(said["downsample"])[0]) * mpp
    elif bool(options.tile_px) != bool(options.tile_um):
        tile_um = options.tile_um or (options.tile_px or 0) * mpp
    else:
        raise StoreError(
            f"{path} does not say how large its tiles are. Give one of --tile-px (level-0 pixels) "
            "and --tile-um; or, for CLAM, a SOURCE that also holds its patches folder."
        )
    # Scanners differ by some percent, which is one recipe. A factor of two is another.
    nominal_um = PAPER_TILE_UM * 2.0 ** round(math.log2(tile_um / PAPER_TILE_UM))
    return tile_um, {"tile_px": TILE_PX, "mpp": nominal_um / TILE_PX}
