"""From the names that annotators use to the paper's three classes."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from pcmil.cohort.tables import word
from pcmil.errors import CohortError, listing

CLASSES = ("tumor", "normal", "stroma")  # in the order in which they win an overlap

_USUAL_NAMES = {
    "tumor": (
        *("tumor", "tumour", "cancer", "carcinoma", "adenocarcinoma", "malignant"),
        *("invasive_carcinoma", "metastasis", "metastases"),
        *(f"{prefix}{grade}" for prefix in ("g", "gleason", "gleason_") for grade in (3, 4, 5)),
    ),
    "normal": ("normal", "benign"),
    "stroma": ("stroma",),
    "cutout": ("exclusion", "exclude", "cutout", "cut_out"),
}
_ROLE_OF = {name: role for role, names in _USUAL_NAMES.items() for name in names}


def role_of(name: str, mapping: Mapping[str, str], implied: str | None = None) -> str | None:
    """A class, `cutout` or `ignore`. The cohort's mapping wins over the format and over habit."""
    return mapping.get(word(name)) or implied or _ROLE_OF.get(word(name))


def unknown_classes(path: Path, names: Iterable[str]) -> CohortError:
    quoted = [json.dumps(name[:80], ensure_ascii=False) for name in sorted(set(names))]
    return CohortError(
        f"{path} has classes that pcmil does not know: {listing(quoted, 20)}. In a cohort YAML, "
        "sort them into `classes: {tumor: [...], normal: [...], stroma: [...], ignore: [...]}`."
    )
