"""Work out a `timm:` or `hf:` encoder's definition, once, for a recipe to keep."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from pcmil.errors import EncoderError, PcmilError, reason_for
from pcmil.features.checkpoints import load_network
from pcmil.features.encoder import Encoder, Pooling
from pcmil.features.hub import hub_file
from pcmil.features.networks import architecture_settings, pooled
from pcmil.features.preprocessing import Preprocessing
from pcmil.features.remote_code import code_sha256, require_trust
from pcmil.features.weights import find_weights, local_folder, settings_beside
from pcmil.grid import TILE_PX

# These describe a classifier or the run that saved the file, and not the features.
_IRRELEVANT = (
    *("architectures", "id2label", "label2id", "model_type"),
    *("dtype", "torch_dtype", "transformers_version"),
)
# Noise, since a wrong size, crop, filter or channel order then changes every pixel.
_PROBE_SHAPE = (1, TILE_PX, TILE_PX, 3)
_GREY_LEVELS_TOLERATED = 1.0  # on average; resizers round differently


def discover(name: str, given: Path | None, trust_remote_code: bool) -> Encoder:
    """`given` is the user's weights file or folder. The network is loaded and tried on a tile."""
    try:
        return _discover(name, given, trust_remote_code)
    except PcmilError:
        raise
    except Exception as error:  # a library may raise anything about a stranger's configuration
        raise EncoderError(
            f"{name} cannot be used as a tile encoder ({reason_for(error)[:300]}). Choose a model "
            "that takes an RGB image and nothing else."
        ) from error


def _discover(name: str, given: Path | None, trust_remote_code: bool) -> Encoder:
    prefix, _, source = name.partition(":")
    if prefix == "timm" and "/" not in source:
        draft = _from_timms_registry(source)
    else:
        draft = _from_config(source, _settings_file(source, given, "config.json"))
    require_trust(draft, trust_remote_code)
    probe = np.random.default_rng(0).integers(0, 256, _PROBE_SHAPE, np.uint8)
    if draft.library == "transformers":
        file = _settings_file(source, given, "preprocessor_config.json")
        draft = _fed_like_its_processor(draft, file, probe, trust_remote_code)
    weights = find_weights(draft, given)
    if draft.needs_remote_code:
        draft = _with(draft, code_sha256=code_sha256(draft, weights.parent))
    network = load_network(draft, weights, trust_remote_code)
    with torch.inference_mode():
        images = Preprocessing(draft, draft.input_px)(torch.from_numpy(probe))
        draft = _with(draft, pooling=_pooling(draft, network, images))
        first, second = (pooled(draft, network, images) for _ in range(2))
    if not torch.allclose(first, second, rtol=1e-3, atol=1e-3, equal_nan=True):
        raise ValueError("it gives other features each time that it sees a tile")
    millions = round(sum(parameter.numel() for parameter in network.parameters()) / 1e6, 1)
    return _with(draft, width=first.shape[1], million_parameters=millions)


def _with(encoder: Encoder, **values: Any) -> Encoder:
    return Encoder.parse(encoder.model_dump() | values, f"{encoder} is fed in a way pcmil lacks")


def _draft(repository: str, architecture: str, **values: Any) -> Encoder:
    blank = Encoder(repository=repository, architecture=architecture, width=0, million_parameters=0)
    return _with(blank, **values)


def _settings_file(repository: str, given: Path | None, name: str) -> Path:
    folder = local_folder(repository)
    path = settings_beside(given, name) or settings_beside(folder, name)
    if not (path or folder):
        try:
            path = hub_file(repository, [name])
        except EncoderError as error:
            raise EncoderError(f"{error} Keep {name} beside the weights.") from error
    if not path:
        raise EncoderError(
            f"{repository} has no {name}, and pcmil does not guess what it would say. Put one in a "
            "folder with the weights, and pass that folder as --weights."
        )
    return path


def _from_timms_registry(name: str) -> Encoder:
    import timm

    architecture = name.partition(".")[0]
    try:
        known = timm.is_model(name) and timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        known = None
    if not known:
        raise EncoderError(
            f"timm has no model {name!r}. Names are case sensitive, and "
            f"timm.list_pretrained('{architecture[:8].lower()}*') lists similar ones."
        )
    tagged = f"{architecture}.{known.tag}" if known.tag else architecture  # the default may move
    draft = _draft(known.hf_hub_id or "", tagged, **_timms_feeding(known.to_dict()))
    return _with(draft, weights_file=known.hf_hub_filename or draft.weights_file)


def _from_config(repository: str, file: Path) -> Encoder:
    try:
        config = dict(json.loads(file.read_bytes()))
    except (TypeError, ValueError) as error:
        raise EncoderError(f"{file} is not a JSON object. Download it again.") from error
    if "architecture" in config and config.get("model_type") in (None, "timm_wrapper"):
        feeding = config.get("pretrained_cfg", config)
        arguments = architecture_settings(config.get("model_args") or {})
        if feeding.get("fixed_input_size"):
            arguments.setdefault("img_size", feeding["input_size"][-1])
        values = _timms_feeding(feeding) | {"arguments": arguments}
        return _draft(repository, config["architecture"], **values)
    if "model_type" not in config:
        raise EncoderError(f"{file} is neither timm's nor transformers'. Choose a model of theirs.")
    arguments = {k: v for k, v in architecture_settings(config).items() if k not in _IRRELEVANT}
    if "AutoModel" in config.get("auto_map", ()):
        arguments["auto_map"] = config["auto_map"]
    return _draft(repository, config["model_type"], library="transformers", arguments=arguments)


def _timms_feeding(settings: dict[str, Any]) -> dict[str, Any]:
    from timm.data import resolve_data_config

    data = resolve_data_config(pretrained_cfg=settings)
    channels, height, width = data["input_size"]
    if (channels, height) != (3, width):
        raise ValueError(f"it takes {channels} channels of {width} x {height} px")
    crop_share = width / math.floor(width / data["crop_pct"])
    feeding = {key: data[key] for key in ("interpolation", "mean", "std")}
    return feeding | {"input_px": width, "crop_share": crop_share}


def _fed_like_its_processor(
    draft: Encoder, file: Path, probe: np.ndarray, trust_remote_code: bool
) -> Encoder:
    """Processors read the same settings in different ways, so each reading is tried."""
    import transformers

    if "auto_map" in json.loads(file.read_bytes()):
        require_trust(_with(draft, arguments={"auto_map": {}}), trust_remote_code)
    processor = transformers.AutoImageProcessor.from_pretrained(
        file.parent, trust_remote_code=trust_remote_code is True
    )
    theirs = processor(images=[Image.fromarray(probe[0])], return_tensors="pt")["pixel_values"]
    settings, px = processor.to_dict(), theirs.shape[-1]
    is_normalised = settings.get("do_normalize") and settings.get("image_mean") is not None
    mean, std = (settings["image_mean"], settings["image_std"]) if is_normalised else (0, 1)
    scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    mean, std = ((np.full(3, each) / (255 * scale)).round(8).tolist() for each in (mean, std))
    stated = [side for side in dict(settings.get("size") or {}).values() if side]
    sides = [px, *stated, int(px / (settings.get("crop_pct") or 0.875)), TILE_PX]
    for side in (side for side in sides if px <= side <= 4 * px):
        for method in ("bilinear", "bicubic"):
            values = {"crop_share": px / side, "interpolation": method, "mean": mean, "std": std}
            encoder = _with(draft, input_px=px, **values)
            prepare = Preprocessing(encoder, px)
            ours = prepare(torch.from_numpy(probe))
            if ours.shape == theirs.shape and (
                ((ours - theirs) * prepare.std).abs().mean() < _GREY_LEVELS_TOLERATED
            ):
                return encoder
    raise EncoderError(
        f"{draft}'s {type(processor).__name__} does more to a tile than a bilinear or bicubic "
        "resize, a central crop and a normalisation, which is all that pcmil does. Choose another."
    )


def _pooling(draft: Encoder, network: Any, images: torch.Tensor) -> Pooling:
    """The model's own pooled output if it has one, else its class token, else the mean."""
    if draft.library == "timm":
        is_bare = isinstance(getattr(network, "fc_norm", None), torch.nn.Identity)
        if getattr(network, "global_pool", None) == "token" and is_bare:
            tokens = network.forward_features(images)
            if torch.equal(tokens[:, 0], network.forward_head(tokens)):
                return "class token"
        output = network(images)
    else:
        output = network(pixel_values=images)
        if not isinstance(output, torch.Tensor):
            if output.get("pooler_output") is not None:
                return "model's own"
            output = output["last_hidden_state"]
    if output.ndim == 2:
        return "model's own"
    has_class_token = any("cls_token" in name for name, _ in network.named_parameters())
    return "class token" if output.ndim == 3 and has_class_token else "mean"
