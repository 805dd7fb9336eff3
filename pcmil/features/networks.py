"""Build an encoder's network: normalised images in, one vector each out."""

import pickle
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from pcmil.errors import EncoderError, listing
from pcmil.features.encoders import Encoder, encoder_named

_UNUSED_PARTS = ("fc.", "head.", "classifier.", "mask_token")


def build_network(encoder: Encoder) -> nn.Module:
    """The architecture, with random weights."""
    if encoder.library == "transformers":
        import transformers

        config = transformers.AutoConfig.for_model(encoder.architecture, **encoder.arguments)
        return transformers.AutoModel.from_config(config)
    import timm

    arguments = dict(encoder.arguments)
    if "mlp_layer" in arguments:
        arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
    return timm.create_model(encoder.architecture, num_classes=0, **arguments)


def load_network(name: str, weights: Path) -> nn.Module:
    """The file must fit exactly: a layer left random, or left out, gives plausible rubbish."""
    encoder, state = encoder_named(name), _read_tensors(weights)
    with torch.device("meta"):
        network = build_network(encoder)
    try:
        if encoder.library == "transformers":
            network, missing, extra = _load_transformers(network, state)
        else:
            missing, extra = network.load_state_dict(state, strict=False, assign=True)
        wrong = [*missing, *(key for key in extra if not key.startswith(_UNUSED_PARTS))]
    except RuntimeError as error:
        wrong = [str(error).splitlines()[-1].strip()]
    if wrong:
        raise EncoderError(
            f"{weights} does not hold the weights of {name}: they differ in {listing(wrong, 3)}. "
            "Check --encoder and --weights."
        )
    return network.float().eval().requires_grad_(False)


def pooled(encoder: Encoder, network: nn.Module, images: torch.Tensor) -> torch.Tensor:
    if encoder.library == "transformers":
        return network(pixel_values=images).last_hidden_state[:, 0]
    return network(images)


def _load_transformers(
    empty: nn.Module, state: dict[str, torch.Tensor]
) -> tuple[nn.Module, list[str], list[str]]:
    """Through `from_pretrained`, which knows what each release has renamed."""
    import transformers

    transformers.logging.disable_progress_bar()
    model_class: type[transformers.PreTrainedModel] = type(empty)
    network, outcome = model_class.from_pretrained(
        None, config=empty.config, state_dict=state, output_loading_info=True
    )
    return network, sorted(outcome["missing_keys"]), sorted(outcome["unexpected_keys"])


def _read_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
        return dict(state.get("state_dict", state))
    except (
        safetensors.SafetensorError,
        pickle.UnpicklingError,
        AttributeError,
        EOFError,
        LookupError,
        RuntimeError,
    ) as error:
        raise EncoderError(
            f"{path} is not a file of tensors ({type(error).__name__}). Download it again."
        ) from error
