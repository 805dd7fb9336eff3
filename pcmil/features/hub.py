"""Files of the Hugging Face hub. Its cache comes first, so that no network is waited for."""

import os
from collections.abc import Sequence
from pathlib import Path
from textwrap import shorten
from types import ModuleType

from pcmil.errors import EncoderError
from pcmil.features.encoders import ENCODERS


def hub_file(repository: str, names: Sequence[str], revision: str | None = None) -> Path | None:
    """The first of `names` that the repository holds, if it holds any."""
    hub = _client()
    try:
        cached = [hub.try_to_load_from_cache(repository, n, revision=revision) for n in names]
        if found := [path for path in cached if isinstance(path, str)]:
            return Path(found[0])
        for name in names:
            try:
                return Path(hub.hf_hub_download(repository, name, revision=revision))
            except hub.errors.RemoteEntryNotFoundError:
                continue
    except Exception as error:  # the hub's and its HTTP client's errors share no base
        raise EncoderError(_how_to_get(repository, names[0], error)) from error
    return None


def fetch_code(repository: str, revision: str) -> None:
    """Put the repository's Python files beside its other cached files. None is run."""
    try:
        _client().snapshot_download(repository, revision=revision, allow_patterns="*.py")
    except Exception as error:
        raise EncoderError(_how_to_get(repository, "its .py files", error)) from error


def _client() -> ModuleType:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub.errors

    return huggingface_hub


def _how_to_get(repository: str, what: str, error: Exception) -> str:
    page = f"https://huggingface.co/{repository}"
    reason = shorten((str(error).strip() or type(error).__name__).splitlines()[0], 200)
    gating = [each.gated for each in ENCODERS.values() if each.repository == repository]
    ask = f"request access at {page}, then run `hf auth login` or set HF_TOKEN."
    if any(gating):
        remedies = [f"It is gated: {ask}"]
    else:
        spelling = "" if gating else f" Names are case sensitive. If it is gated, {ask}"
        remedies = [f"Check that this machine can reach {page}.{spelling}"]
    remedies.append(f"Or fetch {what} elsewhere and pass --weights PATH.")
    if any(gating):
        remedies.append(
            "Or use an open encoder, such as --encoder phikon-v2, or --encoder resnet18 on a CPU. "
            "`pcmil encoders` lists them."
        )
    return "\n  - ".join([f"{repository} could not be downloaded ({reason}).", *remedies])
