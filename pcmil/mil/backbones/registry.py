"""The backbones by name, ours and other packages'. Listing them does not import torch."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from pcmil.errors import SettingsError

if TYPE_CHECKING:
    from pcmil.mil.backbones.base import Backbone

GROUP = "pcmil.backbones"
FEATHER = "abmil-feather"  # gated ABMIL, which training starts from feather.py's weights
BUILT_IN = {
    "abmil": "pcmil.mil.backbones.abmil:ABMIL",
    "abmil-plain": "pcmil.mil.backbones.abmil:PlainABMIL",
    FEATHER: "pcmil.mil.backbones.abmil:ABMIL",
    "transmil": "pcmil.mil.backbones.transmil:TransMIL",
    "dsmil": "pcmil.mil.backbones.dsmil:DSMIL",
    "wikg": "pcmil.mil.backbones.wikg:WiKG",
    "rrt": "pcmil.mil.backbones.rrt:RRT",
    "rrt-nystrom": "pcmil.mil.backbones.rrt:NystromRRT",
    "transformer": "pcmil.mil.backbones.transformer:Transformer",
    "ilra": "pcmil.mil.backbones.ilra:ILRA",
    "clam": "pcmil.mil.backbones.clam:CLAM",
    "mean": "pcmil.mil.backbones.pooling:MeanPooling",
    "max": "pcmil.mil.backbones.pooling:MaxPooling",
}


@cache
def backbones() -> dict[str, list[EntryPoint]]:
    """Every claim to each name. A clash is refused on use, so that other names still work."""
    claims = {name: [EntryPoint(name, value, GROUP)] for name, value in BUILT_IN.items()}
    for point in entry_points(group=GROUP):
        claims.setdefault(point.name.lower(), []).append(point)
    return claims


def backbone_name(value: object) -> str:
    """The one spelling of a backbone's name. A settings validator, so it raises ValueError."""
    name = str(value).strip().lower()
    if name not in backbones():
        raise ValueError(f"choose from {', '.join(backbones())}")
    return name


def is_only_ours(name: str) -> bool:
    return name in BUILT_IN and len(backbones()[name]) == 1


def backbone_class(name: str) -> type["Backbone"]:
    """Raises SettingsError for a name that is unknown, claimed twice, or of a broken plugin."""
    if name not in backbones():
        raise SettingsError(f"There is no backbone {name}. Choose from {', '.join(backbones())}.")
    point, *rivals = backbones()[name]
    if rivals:
        packages = " and ".join(_package(each) for each in (point, *rivals))
        raise SettingsError(
            f"The backbone name {name} is claimed by {packages}. Rename the entry point of "
            f"{_package(rivals[-1])}, or uninstall it."
        )
    if name in BUILT_IN:
        return point.load()
    from pcmil.mil.backbones.plugins import load_plugin

    return load_plugin(point, f"The backbone {name} ({point.value}, from {_package(point)})")


def _package(point: EntryPoint) -> str:
    return point.dist.name if point.dist else "pcmil"
