"""One slide's features, as a Parquet file. docs/formats.md describes it."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pcmil.errors import StoreError
from pcmil.features.recipe import Recipe
from pcmil.grid import PAPER_TILE_UM, Box, Frame, Lattice, Runs, from_runs, reading_order
from pcmil.settings import Settings
from pcmil.storage import readable, require_format, writing

FORMAT = 1
ROW_GROUP_TILES = 4096
_METADATA_KEY = b"pcmil"


class SlideSource(Settings):
    """The slide that features came from."""

    slide_id: str
    sha256: str  # of the slide's file, or of the feature file that was imported
    mpp: float
    mpp_given: bool  # by the cohort, in place of the file's own
    size: tuple[int, int] | None
    bounds: Box | None
    centre_offset_nm: tuple[float, float] | None = None
    tissue_mask_sha256: str | None = None
    tile_um: float | None = None  # where imported tiles are not the recipe's nominal size
    pixels_per_unit: float | None = None  # of an imported file's coordinates
    fine_tiles: Runs | None = None  # of a 5x shard: the 20x tiles that hold tissue
    zoomed: Runs | None = None  # of a shard that holds only these 2 mm regions

    @property
    def frame(self) -> Frame:
        return Frame(self.mpp, self.size, self.bounds, self.centre_offset_nm)


class ShardInfo(Settings):
    format: int = FORMAT
    recipe: Recipe
    slide: SlideSource
    tiles: int
    unreadable_tiles: int
    content_sha256: str
    made_from: str | None = None  # of derived features: a fingerprint of their sources' shards

    @property
    def identity(self) -> str:
        """Equal for two copies of one slide, whatever they are called."""
        return self.content_sha256 if self.recipe.imported_from else self.slide.sha256

    @property
    def lattice(self) -> Lattice:
        recipe, slide = self.recipe, self.slide
        return Lattice(
            slide.tile_um or recipe.tile_um, slide.mpp, recipe.overlap_px / recipe.tile_px
        )

    @property
    def fine_tiles(self) -> tuple[Lattice, np.ndarray] | None:
        """Of 5x and derived features: the lattice and corners of all the slide's 20x tiles."""
        if self.slide.fine_tiles is None:
            return None
        lattice = Lattice(PAPER_TILE_UM, self.slide.mpp)
        return lattice, lattice.corners(from_runs(self.slide.fine_tiles))


@dataclass(frozen=True)
class Shard:
    info: ShardInfo
    corners: np.ndarray  # (n, 2) level-0 x and y, ordered by y then x
    features: np.ndarray  # (n, width) float16

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        slide: SlideSource,
        corners: np.ndarray,
        features: np.ndarray,
        unreadable_tiles: int = 0,
    ) -> "Shard":
        """From tiles in any order."""
        order = reading_order(corners)
        corners, features = corners[order], features[order]
        info = ShardInfo(
            recipe=recipe,
            slide=slide,
            tiles=len(corners),
            unreadable_tiles=unreadable_tiles,
            content_sha256=content_sha256(corners, features),
        )
        return cls(info, corners, features)

    def where(self, is_kept: np.ndarray) -> "Shard":
        """Some of its tiles, to be scored and never stored."""
        info = self.info.model_copy(update={"tiles": int(is_kept.sum())})
        return Shard(info, self.corners[is_kept], self.features[is_kept])


def content_sha256(corners: np.ndarray, features: np.ndarray) -> str:
    digest = hashlib.sha256(np.ascontiguousarray(corners, np.int64).data)
    digest.update(np.ascontiguousarray(features).data)
    return digest.hexdigest()


def write_shard(path: Path, shard: Shard) -> None:
    """The file appears only after it has been read back and found whole."""
    values = pa.array(shard.features.reshape(-1), pa.float16())
    table = pa.table(
        {
            "x": shard.corners[:, 0],
            "y": shard.corners[:, 1],
            "feature": pa.FixedSizeListArray.from_arrays(values, shard.info.recipe.width),
        },
        metadata={_METADATA_KEY: shard.info.model_dump_json()},
    )
    with writing(path, verify=verify_shard) as file:
        pq.write_table(
            table,
            file,
            row_group_size=ROW_GROUP_TILES,
            compression="none",
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
        )


def is_shard(path: Path) -> bool:
    try:
        return _METADATA_KEY in (pq.read_schema(readable(path)).metadata or {})
    except (OSError, ValueError):
        return False


def read_info(path: Path) -> ShardInfo:
    try:
        record = json.loads((pq.read_schema(readable(path)).metadata or {})[_METADATA_KEY])
        require_format(path, record["format"], FORMAT)
        return ShardInfo.model_validate(record)
    except (OSError, KeyError, ValueError) as error:
        raise _damaged(path, error) from error


def read_corners(path: Path) -> np.ndarray:
    return _corners(_read_columns(path, ["x", "y"]))


def read_shard(path: Path) -> Shard:
    info, table = read_info(path), _read_columns(path, ["x", "y", "feature"])
    if table.num_rows != info.tiles:
        raise _damaged(path, f"{table.num_rows} tiles where {info.tiles} were written")
    values = table["feature"].combine_chunks().flatten().to_numpy()
    return Shard(info, _corners(table), values.reshape(info.tiles, info.recipe.width))


def verify_shard(path: Path) -> ShardInfo:
    shard = read_shard(path)
    if content_sha256(shard.corners, shard.features) != shard.info.content_sha256:
        raise _damaged(path, "its values are not those written")
    return shard.info


def _read_columns(path: Path, columns: list[str]) -> pa.Table:
    try:
        with pq.ParquetFile(readable(path), page_checksum_verification=True) as file:
            return file.read(columns)
    except (OSError, KeyError, ValueError) as error:
        raise _damaged(path, error) from error


def _corners(table: pa.Table) -> np.ndarray:
    return np.stack([table["x"].to_numpy(), table["y"].to_numpy()], axis=1)


def _damaged(path: Path, reason: object) -> StoreError:
    return StoreError(f"{path} is damaged ({reason}). Run `pcmil extract` to make it again.")
