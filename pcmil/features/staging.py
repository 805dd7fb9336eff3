"""A slide on its way to a shard: a plan, then chunks in any order, then one commit.

Each step leaves a whole file, so a killed run loses only the chunks in flight. The plan fixes the
chunks, so a resumed run embeds the very same batches.
"""

import io
import math
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BeforeValidator

from pcmil.errors import SlideError
from pcmil.features.recipe import Recipe
from pcmil.features.shard import Shard, ShardInfo, SlideSource, content_sha256
from pcmil.features.store import Store
from pcmil.grid import Lattice
from pcmil.settings import Settings
from pcmil.storage import fingerprint, is_remote, remove_tree, write_bytes, writing

MAX_UNREADABLE_SHARE = 0.05
# One damaged stored tile can touch four of ours, which is over that share of a small core.
ALWAYS_TOLERATED_TILES = 4


class Plan(Settings):
    slide_path: Annotated[str, BeforeValidator(str)]  # it may be a URI
    slide: SlideSource
    recipe: Recipe
    tiles: int
    chunk_tiles: int

    @property
    def lattice(self) -> Lattice:
        return Lattice(self.recipe.tile_um, self.slide.mpp)

    @property
    def chunks(self) -> range:
        return range(math.ceil(self.tiles / self.chunk_tiles))

    def tiles_in(self, chunk: int) -> int:
        return min(self.chunk_tiles, self.tiles - chunk * self.chunk_tiles)


def staging_folder(store: Store) -> Path:
    return store.path / ".staging"


def clear_stages(store: Store, slide_ids: Iterable[str]) -> None:
    """Drop what earlier runs left of slides that are now done. Other cohorts' work is kept."""
    done = set(map(fingerprint, slide_ids))
    for folder in staging_folder(store).glob("*"):
        if folder.name.partition("-")[0] in done:
            remove_tree(folder)
    with suppress(OSError):
        staging_folder(store).rmdir()


@dataclass(frozen=True)
class Stage:
    folder: Path

    @classmethod
    def begin(cls, store: Store, plan: Plan, corners: np.ndarray, thumbnail: bytes) -> "Stage":
        """The folder is named after the plan, so chunks of any other plan are never picked up."""
        tiles = content_sha256(corners, np.empty(0))
        name = fingerprint(plan.model_dump(mode="json", exclude={"slide_path"}), tiles)
        stage = cls(staging_folder(store) / f"{fingerprint(plan.slide.slide_id)}-{name}")
        np.save(array := io.BytesIO(), corners)  # to a file, numpy would hide a full disk's errno
        # Every run writes these anew, so they need not outlast a power cut.
        write_bytes(stage.folder / "corners.npy", array.getvalue(), durable=False)
        write_bytes(stage.folder / "thumbnail.jpg", thumbnail, durable=False)
        write_bytes(stage.folder / "plan.json", plan.model_dump_json().encode(), durable=False)
        return stage

    def plan(self) -> Plan:
        return Plan.model_validate_json((self.folder / "plan.json").read_bytes())

    def corners(self) -> np.ndarray:
        return np.load(io.BytesIO((self.folder / "corners.npy").read_bytes()))

    def missing_chunks(self, plan: Plan) -> list[int]:
        present = {path.name for path in self.folder.iterdir()}
        return [chunk for chunk in plan.chunks if f"{chunk}.npz" not in present]

    def write_chunk(self, chunk: int, readable: np.ndarray, features: np.ndarray) -> None:
        with writing(self.folder / f"{chunk}.npz") as file:
            np.savez(file, readable=readable, features=features)

    def commit(self, store: Store) -> ShardInfo:
        plan = self.plan()
        readable, features = self._gather(plan)
        unreadable = plan.tiles - len(features)
        tolerated = max(ALWAYS_TOLERATED_TILES, MAX_UNREADABLE_SHARE * plan.tiles)
        if unreadable > tolerated or (unreadable and not len(features)):
            self.discard()  # the cause may pass, like a dropped network share
            raise SlideError(
                f"{plan.slide_path} is unreadable: {unreadable:,} of {plan.tiles:,} tiles cannot "
                f"be decoded, and the limit is {MAX_UNREADABLE_SHARE:.0%}. Copy or scan it again."
            )
        shard = Shard.of(plan.recipe, plan.slide, self.corners()[readable], features, unreadable)
        picture = (self.folder / "thumbnail.jpg").read_bytes()
        write_bytes(store.thumbnail_path(plan.slide.slide_id), picture)
        store.write(shard)
        self.discard()
        return shard.info

    def discard(self) -> None:
        remove_tree(self.folder)

    def _gather(self, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
        readable, features = [np.empty(0, bool)], [np.empty((0, plan.recipe.width), np.float16)]
        paths = [self.folder / f"{chunk}.npz" for chunk in plan.chunks]
        with ThreadPoolExecutor(8) as threads:
            each = threads.map if is_remote(self.folder) else map  # on S3, each is a request
            contents = each(lambda path: path.read_bytes(), paths)
        for chunk, path, content in zip(plan.chunks, paths, contents, strict=True):
            try:
                with np.load(io.BytesIO(content)) as arrays:
                    readable.append(arrays["readable"])
                    features.append(arrays["features"])
                if (len(readable[-1]), readable[-1].sum()) != (
                    plan.tiles_in(chunk),
                    len(features[-1]),
                ):
                    raise ValueError("it has the wrong number of tiles")
            except (zipfile.BadZipFile, EOFError, ValueError) as error:
                path.unlink()
                raise SlideError(f"{path} was damaged ({error}). Run this again.") from error
        return np.concatenate(readable), np.concatenate(features)
