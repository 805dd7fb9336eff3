"""Build an encoder's network, and pool its output: normalised images in, one vector each out."""

import math
from typing import Any

import torch
from torch import nn

from pcmil.errors import EncoderError
from pcmil.features.adapted import READOUT
from pcmil.features.encoder import GRID, Encoder
from pcmil.grid import ZOOM

# With these, a configuration alone would make a library fetch code or read other files.
_LOADING_SETTINGS = (
    "attn_implementation",
    "auto_map",
    "checkpoint_path",
    "experts_implementation",
    "pretrained",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
    "quantization_config",
    "trust_remote_code",
    "use_kernels",
    "use_pretrained_backbone",
)


def build_network(encoder: Encoder) -> nn.Module:
    """The architecture, with random weights, from the installed library's own code."""
    arguments = architecture_settings(encoder.arguments)
    if encoder.library == "transformers":
        import transformers

        if encoder.architecture not in transformers.CONFIG_MAPPING:
            raise _unknown(encoder)
        config = transformers.AutoConfig.for_model(encoder.architecture, **arguments)
        config = getattr(config, "vision_config", None) or config  # of an image and text pair
        return transformers.AutoModel.from_config(config, trust_remote_code=False)
    import timm

    if ":" in encoder.architecture or not timm.is_model(encoder.architecture):
        raise _unknown(encoder)
    if "mlp_layer" in arguments:
        arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
    return timm.create_model(encoder.architecture, **arguments | {"num_classes": 0})


def architecture_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Without those that are private or that steer loading, at any depth."""
    return {
        key: architecture_settings(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not key.startswith("_") and key not in _LOADING_SETTINGS
    }


def pooled(encoder: Encoder, network: nn.Module, images: torch.Tensor) -> torch.Tensor:
    features = _pooled(encoder, network, _output(encoder, network, images))
    return getattr(network, READOUT)(features) if encoder.has_readout else features


def _pooled(encoder: Encoder, network: nn.Module, output: torch.Tensor) -> torch.Tensor:
    if encoder.pooling == GRID:
        cells = nn.functional.adaptive_avg_pool2d(_as_map(network, output), ZOOM)
        return cells.permute(0, 2, 3, 1).flatten(1)
    if encoder.pooling == "model's own":
        return output.flatten(1)
    if encoder.pooling == "mean":
        return output.mean((2, 3) if output.ndim == 4 else 1)
    if encoder.pooling == "class token":
        return output[:, 0]
    patches = output[:, getattr(network, "num_prefix_tokens", 1) :]  # registers are not patches
    return torch.cat([output[:, 0], patches.mean(1)], dim=1)


def _as_map(network: nn.Module, output: torch.Tensor) -> torch.Tensor:
    """(n, channels, rows, columns), without class tokens and registers."""
    if output.ndim == 4:
        is_channels_last = getattr(network, "output_fmt", "") == "NHWC"
        return output.permute(0, 3, 1, 2) if is_channels_last else output
    side = math.isqrt(output.shape[1] - getattr(network, "num_prefix_tokens", 0))
    return output[:, -side * side :].unflatten(1, (side, side)).permute(0, 3, 1, 2)


def _output(encoder: Encoder, network: Any, images: torch.Tensor) -> torch.Tensor:
    is_pooled = encoder.pooling == "model's own"
    if encoder.library == "transformers":
        output = network(pixel_values=images)
        if isinstance(output, torch.Tensor):  # as some remote code gives
            return output
        return output["pooler_output" if is_pooled else "last_hidden_state"]
    if encoder.arguments.get("features_only"):
        return network(images)[-1]
    return network(images) if is_pooled else network.forward_features(images)


def _unknown(encoder: Encoder) -> EncoderError:
    return EncoderError(
        f"{encoder} is a {encoder.architecture!r}, which the installed {encoder.library} cannot "
        f"build. Upgrade {encoder.library}."
    )
