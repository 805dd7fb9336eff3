"""The folder of an encoder that `distill` has adapted. docs/formats.md describes it."""

from pathlib import Path
from typing import Any

from pcmil.errors import EncoderError
from pcmil.features.encoder import Encoder
from pcmil.storage import location, read_versioned, write_bytes, write_json

FORMAT = 1
RECORD_FILE, WEIGHTS_FILE = "encoder.json", "model.safetensors"
ADAPTED, ADAPTED_HEAD = "adapted:", "adapted-head:"
READOUT = "pcmil_readout"  # the head's name among the weights


def save_adapted(
    folder: Path, encoder: Encoder, mpp: float, weights: bytes, seen: list[str]
) -> None:
    """`seen` marks the patients and files that it learnt from."""
    write_bytes(folder / WEIGHTS_FILE, weights)
    definition = encoder.model_dump(include=set(Encoder.model_fields))
    definition |= {"repository": "", "weights_file": WEIGHTS_FILE}
    record = {"format": FORMAT, "definition": definition, "mpp": mpp, "seen": seen}
    write_json(folder / RECORD_FILE, record)


def is_adapted(name: str) -> bool:
    return name.startswith((ADAPTED, ADAPTED_HEAD))


def folder_of(name: str) -> Path:
    return location(name.partition(":")[2])


def read_adapted(name: str) -> dict[str, Any]:
    """Its record, with the `definition` that `name` asks for."""
    folder = folder_of(name)
    if not (folder / RECORD_FILE).is_file():
        raise EncoderError(
            f"{folder} holds no adapted encoder. Give a folder that `pcmil distill "
            "students=encoder` named."
        )
    record = read_versioned(folder / RECORD_FILE, FORMAT)
    own = {"repository": str(folder), "has_readout": name.startswith(ADAPTED_HEAD)}
    definition = Encoder.parse(record["definition"] | own, str(folder / RECORD_FILE))
    return record | {"definition": definition}
