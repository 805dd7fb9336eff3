"""FEATHER: gated ABMIL pretrained on slides, for three encoders (Shao et al., 2025)."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch

from pcmil.errors import EncoderError, listing
from pcmil.mil.backbones.abmil import ABMIL, ATTENTION
from pcmil.mil.backbones.base import HIDDEN, Backbone
from pcmil.storage import kept

FILES = ("model.safetensors", "pytorch_model.bin")
WIDTHS = {"uni_v2": 1536, "uni": 1024, "conch_v15": 768}  # by FEATHER's name for the encoder
# What stores call those encoders, in lower case and without punctuation.
SPELLINGS = {
    **dict.fromkeys(["uni2h", "uni2", "univ2"], "uni_v2"),
    **dict.fromkeys(["uni", "univ1"], "uni"),
    **dict.fromkeys(["conchv15", "conch15"], "conch_v15"),
}
LAYERS = {
    "patch_embed.0": "embed",
    "global_attn.attention_a.0": "content",
    "global_attn.attention_b.0": "gate",
    "global_attn.attention_c": "score",
}


def find_feather(encoder: str, width: int, given: Path | None) -> Path:
    """A weights file that fits the store's features. `given` is a file, or a folder with one."""
    path = _from_hub(_repository(encoder, width)) if given is None else _file_at(given)
    _read(path, width)
    return path


def start_from_feather(backbone: Backbone, path: Path) -> None:
    """Load all but the head. The weights expect features as the encoder gave them, unscaled."""
    if not (isinstance(backbone, ABMIL) and backbone.gated):
        raise EncoderError(
            f"FEATHER's weights are for gated ABMIL, not {type(backbone).__name__}. "
            "Use backbone=abmil-feather."
        )
    backbone.load_state_dict(backbone.state_dict() | _read(path, backbone.embed.in_features))


def _repository(encoder: str, width: int) -> str:
    name = SPELLINGS.get(re.sub(r"[^a-z0-9]", "", encoder.lower()))
    remedy = "Use backbone=abmil, or set backbone_weights to a file made for these features."
    if name is None:
        raise EncoderError(
            f"FEATHER has weights for UNI2-h, UNI and CONCH v1.5, not for {encoder}. {remedy}"
        )
    if width != WIDTHS[name]:
        raise EncoderError(
            f"FEATHER for {encoder} takes features of width {WIDTHS[name]}, not {width}. {remedy}"
        )
    return f"MahmoodLab/abmil.base.{name}.pc108-24k"


def _file_at(given: Path) -> Path:
    for path in (given, *(given / name for name in FILES)):
        if path.is_file():
            return kept([path])
    raise EncoderError(
        f"There are no weights at {given}. Set backbone_weights to FEATHER's {' or '.join(FILES)}."
    )


def _from_hub(repository: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    # The cache comes first, so that a machine with no network does not wait for one.
    for name in FILES:
        if isinstance(cached := try_to_load_from_cache(repository, name), str):
            return Path(cached)
    try:
        try:
            return Path(hf_hub_download(repository, FILES[0]))
        except RemoteEntryNotFoundError:
            return Path(hf_hub_download(repository, FILES[1]))
    except Exception as error:  # the hub's and its HTTP client's errors share no base
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:160]
        raise EncoderError(
            f"FEATHER's weights could not be downloaded ({reason}). They are gated: request "
            f"access at https://huggingface.co/{repository} and run `hf auth login`, or set "
            "backbone_weights to a copy."
        ) from error


def _read(path: Path, width: int) -> dict[str, torch.Tensor]:
    """The eight tensors, under ABMIL's names."""
    found = _tensors_in(path)
    shapes = [(HIDDEN, width), (ATTENTION, HIDDEN), (ATTENTION, HIDDEN), (1, ATTENTION)]
    wanted = {
        f"{theirs}.{part}": (f"{ours}.{part}", size)
        for (theirs, ours), shape in zip(LAYERS.items(), shapes, strict=True)
        for part, size in (("weight", shape), ("bias", shape[:1]))
    }
    # More layers would mean a deeper network, of which these eight are only a part.
    extra = [key for key in found if key not in wanted and not key.startswith("classifier.")]
    remedy = f"Set backbone_weights to FEATHER's file for features of width {width}."
    if missing := [key for key in wanted if key not in found]:
        raise EncoderError(f"{path} lacks {listing(missing, 2)}. {remedy}")
    if extra:
        raise EncoderError(f"{path} has more than FEATHER's layers: {listing(extra, 2)}. {remedy}")
    for key, (_, size) in wanted.items():
        if (shape := tuple(found[key].shape)) != size:
            raise EncoderError(f"{key} in {path} has shape {shape}, not {size}. {remedy}")
        if not found[key].isfinite().all():
            raise EncoderError(f"{key} in {path} is not finite. Download the file again.")
    return {ours: found[key] for key, (ours, _) in wanted.items()}


def _tensors_in(path: Path) -> dict[str, torch.Tensor]:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"  # a file in the hub's cache has no suffix
        if is_safetensors:
            state = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # each format, and each kind of damage, has its own
        raise EncoderError(
            f"{path} cannot be read as plain tensors ({type(error).__name__}). "
            f"Download FEATHER's {FILES[0]} again."
        ) from error
    items = state.items() if isinstance(state, Mapping) else ()
    return {str(k).removeprefix("model."): v for k, v in items if isinstance(v, torch.Tensor)}
