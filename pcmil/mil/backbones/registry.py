"""The backbones by name, ours and other packages'. Listing them does not import torch."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pcmil.mil.backbones.base import Backbone

GROUP = "pcmil.backbones"
BUILT_IN = {"abmil": "pcmil.mil.backbones.abmil:ABMIL"}


@cache
def backbones() -> dict[str, EntryPoint]:
    added = {point.name.lower(): point for point in entry_points(group=GROUP)}
    return {name: EntryPoint(name, value, GROUP) for name, value in BUILT_IN.items()} | added


def backbone_name(value: object) -> str:
    """The one spelling of a backbone's name. A settings validator, so it raises ValueError."""
    name = str(value).strip().lower()
    if name not in backbones():
        raise ValueError(f"choose from {', '.join(backbones())}")
    return name


def backbone_class(name: str) -> type["Backbone"]:
    return backbones()[name].load()
