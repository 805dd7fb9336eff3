"""Find an encoder's weights: in a local file, in the hub's cache, or by downloading them."""

import os
from pathlib import Path

from pcmil.errors import EncoderError
from pcmil.features.encoders import ENCODERS, encoder_named


def find_weights(name: str, given: Path | None = None) -> Path:
    """`given` is a weights file, or a folder that holds the hub's files."""
    encoder = encoder_named(name)
    if given is None:
        return _from_hub(name)
    for path in (given, given / encoder.weights_file, given / "model.safetensors"):
        if path.is_file():
            return path
    raise EncoderError(
        f"There are no weights at {given}. Give --weights the path of {name}'s "
        f"{encoder.weights_file}."
    )


def _from_hub(name: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    encoder = encoder_named(name)
    # The cache comes first, so that a machine with no network does not wait for one.
    cached = try_to_load_from_cache(encoder.repository, encoder.weights_file)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(hf_hub_download(encoder.repository, encoder.weights_file))
    except Exception as error:  # the hub's and its HTTP client's errors share no base
        raise EncoderError(_how_to_get(name, error)) from error


def _how_to_get(name: str, error: Exception) -> str:
    encoder, page = ENCODERS[name], f"https://huggingface.co/{ENCODERS[name].repository}"
    reason = (str(error).strip() or type(error).__name__).splitlines()[0][:160]
    others = " or ".join(
        f"--encoder {other}" for other in ENCODERS if other != name and not ENCODERS[other].gated
    )
    access = (
        f"They are gated: request access at {page}, then run `hf auth login` or set HF_TOKEN."
        if encoder.gated
        else f"Check that this machine can reach {page}."
    )
    return (
        f"The weights of {name} could not be downloaded ({reason}).\n"
        f"  - {access}\n"
        f"  - Or fetch {encoder.weights_file} elsewhere and pass --weights PATH.\n"
        f"  - Or use an open encoder: {others}."
    )
