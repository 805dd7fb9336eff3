"""From the names that annotators use to the paper's three classes."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from pcmil.cohort.tables import word
from pcmil.errors import CohortError, listing

CLASSES = ("tumor", "normal", "stroma")  # in the order in which they win an overlap
PATTERNS = {"gleason5": 5, "gleason4": 4, "gleason3": 3}  # kinds of tumour, in the same order

_USUAL_NAMES = {
    "tumor": (
        *("tumor", "tumour", "cancer", "carcinoma", "adenocarcinoma", "malignant"),
        *("invasive_carcinoma", "metastasis", "metastases"),
    ),
    "normal": ("normal", "benign"),
    "stroma": ("stroma",),
    "cutout": ("exclusion", "exclude", "cutout", "cut_out"),
}
_ROLE_OF = {name: role for role, names in _USUAL_NAMES.items() for name in names}
_PATTERN_OF = {
    f"{prefix}{gap}{number}": pattern
    for pattern, number in PATTERNS.items()
    for prefix in ("g", "gp", "gleason", "pattern", "gleason_pattern")
    for gap in ("", "_")
}


def role_of(name: str, mapping: Mapping[str, str], implied: str | None = None) -> str | None:
    """A class, a pattern, `cutout` or `ignore`. The cohort's mapping wins over format and habit."""
    key = word(name)
    role = mapping.get(key) or implied or _ROLE_OF.get(key)
    return _PATTERN_OF.get(key, role) if role in (None, "tumor") else role


def unknown_classes(path: Path, names: Iterable[str]) -> CohortError:
    quoted = [json.dumps(name[:80], ensure_ascii=False) for name in sorted(set(names))]
    return CohortError(
        f"{path} has classes that pcmil does not know: {listing(quoted, 20)}. In a cohort YAML, "
        "sort them into `classes: {tumor: [...], normal: [...], stroma: [...], ignore: [...]}`."
    )
