"""A folder of shards that were all made by one recipe."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pcmil.errors import EncoderError, StoreError
from pcmil.features.adapted import is_adapted, read_adapted
from pcmil.features.recipe import Recipe
from pcmil.features.shard import Shard, ShardInfo, read_info, read_shard, verify_shard, write_shard
from pcmil.storage import (
    PathLike,
    file_name,
    location,
    read_versioned,
    remembered,
    write_json,
)

FORMAT = 1


class Store:
    def __init__(self, path: "PathLike | Store") -> None:
        self.path: Path = path.path if isinstance(path, Store) else location(path)
        self.notes = self.path / ".checked"
        self.predictors_path = self.path / "predictors.safetensors"  # of a derived store
        self._record_path = self.path / "store.json"

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r})"

    @cached_property
    def recipe(self) -> Recipe:
        if self._record_path.exists():
            return Recipe.model_validate(read_versioned(self._record_path, FORMAT)["recipe"])
        # Shards that were copied on their own still say how they were made.
        for shard in self._shards():
            with suppress(StoreError):
                return read_info(shard).recipe
        raise StoreError(f"{self.path} holds no features. Run `pcmil extract` first.")

    @property
    def exists(self) -> bool:
        try:
            return bool(self.recipe)
        except StoreError:
            return self._record_path.exists()

    @property
    def weights_path(self) -> Path | None:
        """Where the user's own weights were when the store was last written."""
        path = self._record().get("weights_path")
        return location(path, follow_link=False) if path else None

    @property
    def seen(self) -> list[str]:
        """Marks of the patients and files that distillation learnt from, to make these features."""
        seen = self._record().get("seen")
        if seen is None and (self.recipe.derived or is_adapted(self.recipe.encoder)):
            raise StoreError(
                f"{self.path} does not say which slides its features were distilled from, so they "
                "cannot be tested. Copy its store.json too, or make it again."
            )
        return seen or []

    @property
    def slide_ids(self) -> list[str]:
        return [unquote(shard.stem) for shard in self._shards()]

    def shard_path(self, slide_id: str) -> Path:
        return self.path / f"{file_name(slide_id)}.parquet"

    def thumbnail_path(self, slide_id: str) -> Path:
        return self.path / "thumbnails" / f"{file_name(slide_id)}.jpg"

    def info(self, slide_id: str) -> ShardInfo:
        """A shard's metadata, once the shard is known to be whole and of this store's recipe."""
        path = self.shard_path(slide_id)
        if not path.is_file():
            raise StoreError(f"{self.path} has no features of {slide_id}. Run `pcmil extract`.")
        info = read_info(path)
        if info.slide.slide_id != slide_id:
            raise StoreError(f"{path} holds slide {info.slide.slide_id}. Run `pcmil extract`.")
        if info.recipe != self.recipe:
            raise StoreError(
                f"{path} was made differently from its store "
                f"({info.recipe.differences(self.recipe)}). Run `pcmil extract`."
            )
        remembered(self.notes, [path], lambda: verify_shard(path).content_sha256)
        return info

    def write(self, shard: Shard) -> None:
        path = self.shard_path(shard.info.slide.slide_id)
        write_shard(path, shard)
        # It was verified as it was written, so the next run need not read it all again.
        remembered(self.notes, [path], lambda: shard.info.content_sha256)

    def read(self, slide_id: str) -> Shard:
        self.info(slide_id)
        return read_shard(self.shard_path(slide_id))

    def adopt(
        self, recipe: Recipe, weights_path: Path | None, seen: list[str] | None = None
    ) -> Path | None:
        """Make `recipe` the store's. Return where another recipe's shards were set aside, if any.

        They cost too much to delete, and they come back when their recipe does.
        """
        aside = None
        if seen is None and is_adapted(recipe.encoder):
            try:
                seen = read_adapted(recipe.encoder)["seen"]
            except EncoderError:  # its folder has moved, and the weights were given
                seen = self._record().get("seen") if self.exists and self.recipe == recipe else None
        if self.exists and self.recipe != recipe and self._shards():
            aside = self._aside(self.recipe)
            _move_results(self.path, aside)
        record = {"recipe": recipe.model_dump(), "weights_path": weights_path and str(weights_path)}
        write_json(self._record_path, {"format": FORMAT, **record, "seen": seen})
        self.recipe = recipe
        _move_results(self._aside(recipe), self.path)
        return aside

    def _record(self) -> dict[str, Any]:
        return read_versioned(self._record_path, FORMAT) if self._record_path.exists() else {}

    def _aside(self, recipe: Recipe) -> Path:
        name = file_name(recipe.encoder)[:60]  # it may hold a long path
        return self.path / "set-aside" / f"{name}-{recipe.fingerprint}"

    def _shards(self) -> list[Path]:
        return sorted(self.path.glob("[!.]*.parquet"))


def _move_results(source: Path, target: Path) -> None:
    for path in [*source.glob("thumbnails/*.jpg"), *source.glob("*.parquet")]:
        moved = target / path.relative_to(source)
        moved.parent.mkdir(parents=True, exist_ok=True)
        path.replace(moved)
