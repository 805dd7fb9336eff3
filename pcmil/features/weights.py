"""Find an encoder's weights, on this machine or on the hub, and tell one set from another."""

import json
from functools import cache
from pathlib import Path

from pcmil.errors import EncoderError
from pcmil.features.encoder import GRID, Encoder
from pcmil.features.encoders import encoder_named
from pcmil.features.hub import hub_file
from pcmil.features.recipe import Recipe
from pcmil.storage import is_remote, kept, location, sha256_of, stamp

_INDEX = ".index.json"  # lists the parts of weights that come in several files
_SETTINGS_FILES = ("config.json", "preprocessor_config.json")
_USUAL_FILES = ("model.safetensors", "pytorch_model.bin")


def encoder_of(recipe: Recipe) -> Encoder:
    if recipe.imported_from:
        raise EncoderError(
            f"These features were imported from {recipe.imported_from}, so pcmil cannot embed new "
            "slides in the same way. Make their features with that tool, and import them."
        )
    if recipe.derived:
        raise EncoderError(
            f"These features ({recipe.derived.inputs}) are derived from others, and no encoder "
            "makes them. Give the folder of `pcmil distill` as the store, and set `inputs`."
        )
    encoder = recipe.definition or encoder_named(recipe.encoder)
    as_grid = {"pooling": GRID, "width": recipe.width}
    return encoder.model_copy(update=as_grid) if recipe.pooling == GRID else encoder


def weights_of(recipe: Recipe, given: Path | None) -> Path:
    """The recipe's weights on this machine. Others would give another kind of feature."""
    path = find_weights(encoder_of(recipe), given)
    if weights_sha256(path) != recipe.weights_sha256:
        raise EncoderError(
            f"{path} is not the file that the {recipe.encoder} features were made with (SHA-256 "
            f"{recipe.weights_sha256!s:.16}...). Pass that file as --weights, or pass this one to "
            "`pcmil extract` to embed every slide again."
        )
    return path


def find_weights(encoder: Encoder | str, given: Path | None = None) -> Path:
    """`given` is a weights file, or a folder that holds the repository's files."""
    encoder = encoder_named(encoder) if isinstance(encoder, str) else encoder
    repository, wanted = encoder.repository, encoder.weights_file
    names = list(dict.fromkeys([wanted, *_USUAL_FILES, *(n + _INDEX for n in _USUAL_FILES)]))
    if place := given or local_folder(repository):
        for path in (place, *(place / name for name in names)):
            if path.is_file():
                return on_this_machine(path)
        raise EncoderError(
            f"There are no weights at {place}. Give --weights the path of {encoder}'s {wanted}."
        )
    found = hub_file(repository, names) if repository else None
    if not found:
        raise EncoderError(f"The hub has no weights of {encoder}. Pass a file as --weights PATH.")
    for part in parts_of(found):
        if not part.exists():  # the cache names each folder after its revision
            hub_file(repository, [part.name], revision=found.parent.name)
    return found


def local_folder(repository: str) -> Path | None:
    is_folder = Path(repository).is_absolute() or "://" in repository
    return location(repository, follow_link=False) if is_folder else None


def settings_beside(given: Path | None, name: str = "config.json") -> Path | None:
    """A file in the user's weights folder, or next to their weights file."""
    path = given and (given if given.is_dir() else given.parent) / name
    return on_this_machine(path) if path and path.is_file() else None


def on_this_machine(file: Path) -> Path:
    return kept(bundle_of(file)) if is_remote(file) else file


def bundle_of(file: Path) -> list[Path]:
    """A file of a model, and those beside it that loading it may read."""
    beside = [*map(file.with_name, _SETTINGS_FILES), *sorted(file.parent.glob("*.py"))]
    return [path for path in dict.fromkeys([file, *parts_of(file), *beside]) if path.is_file()]


def parts_of(weights: Path) -> list[Path]:
    if not weights.name.endswith(_INDEX):
        return [weights]
    try:
        names = set(json.loads(weights.read_bytes())["weight_map"].values())
        return [weights.with_name(name) for name in sorted(names)]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise EncoderError(f"{weights} does not list weights files. Download it again.") from error


def weights_sha256(weights: Path) -> str:
    parts = tuple(parts_of(weights))
    if absent := [part.name for part in parts if not part.is_file()]:
        raise EncoderError(f"{weights} lists {absent[0]}, which is not beside it. Put it there.")
    return _sha256_as_of(parts, stamp(parts))


@cache
def _sha256_as_of(parts: tuple[Path, ...], _stamp: str) -> str:
    """One command asks several times, about gigabytes."""
    return sha256_of(parts)
