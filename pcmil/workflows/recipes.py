"""From what the user asked for, and what a store already holds, to a recipe and its weights."""

from functools import cache
from pathlib import Path

from pcmil.errors import EncoderError, StoreError
from pcmil.features.encoders import DEFAULT_ENCODER, encoder_named
from pcmil.features.recipe import Recipe
from pcmil.features.store import Store
from pcmil.features.weights import find_weights
from pcmil.settings import Settings
from pcmil.storage import local_path, sha256_of, stamp


class ExtractOptions(Settings):
    """Whatever is left as None is taken from the store, or else from the defaults."""

    encoder: str | None = None
    weights: Path | None = None
    mpp: float | None = None
    input_px: int | None = None
    min_tissue: float | None = None


def resolve_recipe(options: ExtractOptions, store: Store) -> tuple[Recipe, Path | None]:
    """The recipe, and the path of the user's own weights if it has any."""
    values = store.recipe.model_dump() if store.exists else {}
    if values.get("imported_from"):
        if options != ExtractOptions():
            raise StoreError(
                f"{store.path} holds features imported from {values['imported_from']}, which "
                "cannot be mixed with new ones. Extract into another folder."
            )
        return store.recipe, None
    name = (options.encoder or values.get("encoder", DEFAULT_ENCODER)).lower()
    weights = local_path(options.weights, follow_link=False) if options.weights else None
    is_new = name != values.get("encoder")
    if is_new:
        encoder = encoder_named(name)
        values |= {key: getattr(encoder, key) for key in ("pooling", "width", "input_px")}
    if is_new or weights:
        values |= {"encoder": name, "weights_sha256": _sha256(find_weights(name, weights))}
    else:
        weights = store.weights_path
    values |= options.model_dump(exclude={"encoder", "weights"}, exclude_none=True)
    return Recipe.parse(values, "extract"), weights


def weights_of(recipe: Recipe, given: Path | None) -> Path:
    """The recipe's weights on this machine. Others would put two kinds of feature in one store."""
    path = find_weights(recipe.encoder, given)
    if _sha256(path) != recipe.weights_sha256:
        raise EncoderError(
            f"{path} is not the file that this store's features were made with (SHA-256 "
            f"{recipe.weights_sha256!s:.16}...). Pass that file as --weights, or pass this one to "
            "embed every slide again."
        )
    return path


def _sha256(path: Path) -> str:
    return _sha256_as_of(path, stamp([path]))


@cache
def _sha256_as_of(path: Path, _stamp: str) -> str:
    """One command asks several times, about a file of gigabytes."""
    return sha256_of([path])
