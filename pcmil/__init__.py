"""From whole-slide images to a cancer model. The names below load on first use."""

from importlib import import_module
from typing import Any

_HOMES = {
    "Backbone": "pcmil.mil.backbones.base",
    "Cohort": "pcmil.cohort.cohort",
    "Model": "pcmil.mil.model",
    "PcmilError": "pcmil.errors",
    "Store": "pcmil.features.store",
    "check": "pcmil.api.features",
    "distill": "pcmil.api.distillation",
    "scout": "pcmil.api.distillation",
    "encoders": "pcmil.api.features",
    "export_features": "pcmil.api.features",
    "extract": "pcmil.api.features",
    "import_features": "pcmil.api.features",
    "compare": "pcmil.api.prediction",
    "predict": "pcmil.api.prediction",
    "register": "pcmil.api.prediction",
    "report": "pcmil.api.training",
    "sweep": "pcmil.api.training",
    "train": "pcmil.api.training",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pcmil' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
