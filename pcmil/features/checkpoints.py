"""Load weights that fit exactly. A layer left random, or left out, gives plausible rubbish."""

import pickle
import sys
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from pcmil.errors import EncoderError, listing
from pcmil.features.adapted import READOUT
from pcmil.features.encoder import Encoder, NamedEncoder
from pcmil.features.encoders import ENCODERS
from pcmil.features.networks import build_network
from pcmil.features.remote_code import build_from_code
from pcmil.features.weights import parts_of

Tensors = dict[str, torch.Tensor]

# What a file may hold beyond the encoder: classifiers, and the rest of an image and text pair.
_UNUSED_PARTS = (
    *("fc.", "head.", "head_dist.", "classifier.", "cls_classifier.", "distillation_classifier."),
    *("mask_token", "pooler.", "decoder.", "text_", "visual_projection.", "logit_"),
)


def load_network(encoder: Encoder, weights: Path, trust_remote_code: bool = False) -> nn.Module:
    state = {key: value for part in parts_of(weights) for key, value in _read(part).items()}
    head = {key: state.pop(key) for key in list(state) if key.startswith(READOUT)}
    network = _unfilled(encoder, weights.parent, trust_remote_code)
    if encoder.library == "transformers" and not encoder.needs_remote_code:
        network, wrong, extra = _fill_through_transformers(network, state)
    else:
        wrong, extra = _fill(network, _in_timms_present_layout(network, state))
    # A tanh layer that transformers puts on a ViT's class token, and that few files hold.
    if hasattr(getattr(network, "pooler", None), "dense"):
        network.register_module("pooler", None)
        wrong = [key for key in wrong if not key.startswith("pooler.")]
    wrong += [key for key in extra if not key.startswith(_unused(encoder, network))]
    if encoder.has_readout:
        network.register_module(READOUT, nn.Linear(encoder.width, encoder.width))
        wrong += [key for key in _fill(network, head)[0] if key.startswith(READOUT)]
    if wrong:
        raise EncoderError(
            f"{weights} does not hold the weights of {encoder}: they differ in "
            f"{listing(wrong, 3)}. {_remedy(encoder)}"
        )
    return network.float().eval().requires_grad_(False)


def _unfilled(encoder: Encoder, folder: Path, trust_remote_code: bool) -> nn.Module:
    if encoder.needs_remote_code:
        return build_from_code(encoder, folder, trust_remote_code)
    # Random values take seconds to draw, but some timm networks compute tables that no file holds.
    needs_values = encoder.library == "timm" and not isinstance(encoder, NamedEncoder)
    with torch.device("cpu" if needs_values else "meta"):
        return build_network(encoder)


def _fill(network: nn.Module, state: Tensors) -> tuple[list[str], list[str]]:
    """Return the keys that are missing or misshapen, and those left over."""
    own = network.state_dict()
    if misshapen := [key for key in own if key in state and own[key].shape != state[key].shape]:
        return misshapen, []
    missing, extra = network.load_state_dict(state, strict=False, assign=True)
    return missing, extra


def _in_timms_present_layout(network: nn.Module, state: Tensors) -> Tensors:
    """Some files keep an older layout, which the architecture's module knows how to rename."""
    module = type(network).__module__
    convert = getattr(sys.modules.get(module), "checkpoint_filter_fn", None)
    if not (convert and module.startswith("timm.")) or network.state_dict().keys() == state.keys():
        return state
    try:
        converted = convert(dict(state), network)
    except Exception:  # it is no layout of this architecture, which the caller will report
        return state
    # timm would also resample another network's patches and positions until they fit.
    sizes = {tensor.numel() for tensor in state.values()}
    return converted if all(tensor.numel() in sizes for tensor in converted.values()) else state


def _fill_through_transformers(
    empty: Any, state: Tensors
) -> tuple[nn.Module, list[str], list[str]]:
    """`from_pretrained` knows what each release has renamed."""
    from transformers import logging

    logging.disable_progress_bar()
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it would print a table of what we report ourselves
    try:
        network, outcome = type(empty).from_pretrained(
            None,
            config=empty.config,
            state_dict=state,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    finally:
        logging.set_verbosity(verbosity)
    wrong = [*outcome["missing_keys"], *(key for key, *_ in outcome["mismatched_keys"])]
    prefix = f"{network.base_model_prefix}."
    return (
        network,
        sorted(wrong),
        sorted(k.removeprefix(prefix) for k in outcome["unexpected_keys"]),
    )


def _unused(encoder: Encoder, network: nn.Module) -> tuple[str, ...]:
    heads = getattr(network, "pretrained_cfg", {}).get("classifier") or ()
    heads = [f"{head}." for head in ([heads] if isinstance(heads, str) else heads)]
    return (*_UNUSED_PARTS, *heads, *getattr(encoder, "unused_layers", ()))


def _remedy(encoder: Encoder) -> str:
    for name, named in ENCODERS.items():
        if named.repository == encoder.repository and not isinstance(encoder, NamedEncoder):
            return f"Check --weights, or use --encoder {name}."
    return "Check --encoder and --weights."


def _read(path: Path) -> Tensors:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        saved = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        state = dict(saved.get("state_dict", saved.get("model", saved)))
        if not all(isinstance(k, str) and torch.is_tensor(v) for k, v in state.items()):
            raise TypeError("it holds other things too")
        return state
    except (
        safetensors.SafetensorError,
        pickle.UnpicklingError,
        AttributeError,
        EOFError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise EncoderError(
            f"{path} is not a file of tensors alone ({type(error).__name__}), and pcmil loads no "
            "other kind. Download it again, or save the network's state_dict() by itself."
        ) from error
