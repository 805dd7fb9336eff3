"""From what the user asked for, and what a store already holds, to a recipe and its weights."""

from pathlib import Path
from typing import Any

from pcmil.errors import EncoderError, StoreError
from pcmil.features.adapted import folder_of, is_adapted, read_adapted
from pcmil.features.encoder import Encoder
from pcmil.features.encoders import DEFAULT_ENCODER, PREFIXES, encoder_named
from pcmil.features.recipe import Recipe
from pcmil.features.store import Store
from pcmil.features.weights import (
    encoder_of,
    find_weights,
    local_folder,
    settings_beside,
    weights_sha256,
)
from pcmil.settings import Settings
from pcmil.storage import local_path, location
from pcmil.workflows.distillation_folder import DistillationFolder


class ExtractOptions(Settings):
    """Whatever is left as None is taken from the store, or else from the defaults."""

    encoder: str | None = None
    weights: Path | None = None
    mpp: float | None = None
    input_px: int | None = None
    min_tissue: float | None = None


def resolve_recipe(
    options: ExtractOptions, store: Store, trust_remote_code: bool = False
) -> tuple[Recipe, Path | None]:
    """The recipe, and the path of the user's own weights if it has any."""
    if DistillationFolder(store.path).exists:
        raise StoreError(f"{store.path} is a distillation's folder. Extract into another.")
    values = store.recipe.model_dump() if store.exists else {}
    if values.get("imported_from") or values.get("derived"):
        how = (
            f"imported from {tool}" if (tool := values["imported_from"]) else "derived from others"
        )
        if options != ExtractOptions():
            raise StoreError(
                f"{store.path} holds features {how}, which cannot be mixed with new ones. Extract "
                "into another folder."
            )
        return store.recipe, None
    name = _spelled(options.encoder) if options.encoder else values.get("encoder", DEFAULT_ENCODER)
    weights = location(options.weights, follow_link=False) if options.weights else None
    if name != values.get("encoder"):
        values |= _encoder_values(name, weights, trust_remote_code)
    elif _may_have_changed(store.recipe, weights, is_named=bool(options.encoder)):
        own_size = encoder_of(store.recipe).input_px
        chosen_size = {} if values["input_px"] == own_size else {"input_px": values["input_px"]}
        values |= _encoder_values(name, weights, trust_remote_code) | chosen_size
    else:
        weights = weights or store.weights_path
    values |= options.model_dump(exclude={"encoder", "weights"}, exclude_none=True)
    return Recipe.parse(values, "extract"), weights


def unchanged_recipe(
    options: ExtractOptions, store: Store, trust_remote_code: bool
) -> tuple[Recipe, Path | None]:
    recipe, weights = resolve_recipe(options, store, trust_remote_code)
    if store.slide_ids and store.recipe != recipe:
        raise StoreError(
            f"{store.path} was made differently ({store.recipe.differences(recipe)}). Leave those "
            "options out to use it as it is, or name another store."
        )
    return recipe, weights


def _spelled(name: str) -> str:
    """One spelling for each encoder. What follows a prefix is case sensitive."""
    if is_adapted(name.lower()):
        return f"{name.partition(':')[0].lower()}:{folder_of(name)}"
    if not name.lower().startswith(PREFIXES):
        return name.lower()
    prefix, _, source = name.partition(":")
    source = source.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if not source:
        raise EncoderError(f"{name!r} names no model. Write timm:NAME or hf:OWNER/NAME.")
    may_be_a_folder = prefix.lower() == "hf" or "/" in source
    if source.startswith((".", "~")) or (may_be_a_folder and Path(source).is_dir()):
        source = str(local_path(source))
    return f"{prefix.lower()}:{source}"


def _may_have_changed(recipe: Recipe, weights: Path | None, is_named: bool) -> bool:
    """A store keeps its definition unless it is pointed at other weights, or at local settings."""
    definition = recipe.definition
    if is_named and definition and settings_beside(weights or local_folder(definition.repository)):
        return True
    if not weights:
        return False
    return weights_sha256(find_weights(encoder_of(recipe), weights)) != recipe.weights_sha256


def _encoder_values(name: str, weights: Path | None, trust_remote_code: bool) -> dict[str, Any]:
    definition: Encoder | None = None
    own = {}
    if is_adapted(name):
        record = read_adapted(name)
        definition, own = record["definition"], {"mpp": record["mpp"]}
    elif name.startswith(PREFIXES):
        from pcmil.features.discovery import discover

        definition = discover(name, weights, trust_remote_code)
    encoder = definition or encoder_named(name)
    return encoder.model_dump(include={"pooling", "width", "input_px"}) | {
        "encoder": name,
        "weights_sha256": weights_sha256(find_weights(encoder, weights)),
        "definition": definition,
        **own,
    }
