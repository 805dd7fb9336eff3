"""Networks that a repository defines in Python of its own. Only this file imports such code."""

from pathlib import Path

from torch import nn

from pcmil.errors import EncoderError
from pcmil.features.encoder import Encoder
from pcmil.features.hub import fetch_code
from pcmil.features.weights import local_folder
from pcmil.storage import sha256_of


def require_trust(encoder: Encoder, trust_remote_code: bool) -> None:
    # Only True will do: the text "false" is truthy too.
    if encoder.needs_remote_code and trust_remote_code is not True:
        raise EncoderError(
            f"{encoder} is built by Python code that comes with it, which could do anything that "
            "you can. Read that code, then pass --trust-remote-code (trust_remote_code=True)."
        )


def code_sha256(encoder: Encoder, folder: Path) -> str:
    """Of the modules that the configuration names, and of their neighbours that they import."""
    from transformers.dynamic_module_utils import get_relative_import_files

    references = _references(encoder).values()
    if elsewhere := [reference for reference in references if "--" in reference]:
        raise EncoderError(
            f"{encoder} takes its code from another repository ({elsewhere[0]}), where it could "
            "change unseen. Copy that code beside the weights, and name it in config.json."
        )
    modules = {folder / f"{reference.partition('.')[0]}.py" for reference in references}
    if not all(map(Path.exists, modules)) and _is_in_the_hubs_cache(encoder, folder):
        fetch_code(encoder.repository, revision=folder.name)
    try:
        imported = {Path(path) for module in modules for path in get_relative_import_files(module)}
        return sha256_of(sorted(modules | imported))
    except FileNotFoundError as error:
        raise EncoderError(
            f"{encoder} needs {error.filename}. Put the repository's .py files beside its weights."
        ) from error


def build_from_code(encoder: Encoder, folder: Path, trust_remote_code: bool) -> nn.Module:
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    require_trust(encoder, trust_remote_code)
    if code_sha256(encoder, folder) != encoder.code_sha256:
        raise EncoderError(
            f"The code in {folder} is not the code that the features were made with. Restore it, "
            "or give `pcmil extract` --encoder and --weights to embed every slide again."
        )
    classes = {
        role: get_class_from_dynamic_module(reference, folder)
        for role, reference in _references(encoder).items()
    }
    config_class = classes.get("AutoConfig") or transformers.CONFIG_MAPPING[encoder.architecture]
    return classes["AutoModel"](config_class(**encoder.arguments))


def _references(encoder: Encoder) -> dict[str, str]:
    classes = encoder.arguments["auto_map"]
    return {role: classes[role] for role in ("AutoConfig", "AutoModel") if role in classes}


def _is_in_the_hubs_cache(encoder: Encoder, folder: Path) -> bool:
    return folder.parent.name == "snapshots" and not local_folder(encoder.repository)
