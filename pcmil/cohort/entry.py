"""One slide of a cohort, and how its cells are read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pcmil.cohort.tables import word
from pcmil.errors import CohortError
from pcmil.grid import Runs
from pcmil.storage import file_name

SPLITS = ("train", "val", "test")
MAX_ID_BYTES = 200
POSSIBLE_MPP = (0.05, 8.5)

SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}
_BLANKS = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}
_PATIENT_IN_BARCODE = re.compile(r"(?i)TCGA-\w\w-\w{4}(?=-)|GTEX-\w+(?=-)|patient_\d+(?=_node_)")


@dataclass(frozen=True)
class AnnotationFile:
    path: Path
    class_name: str | None = None  # for a file that holds one class, whatever its values or names
    rater: str | None = None


@dataclass(frozen=True)
class Slide:
    slide_id: str
    path: Path | None
    label: str | None
    patient_id: str
    split: str | None = None
    dataset: str | None = None
    annotations: tuple[AnnotationFile, ...] = ()
    tissue_mask: Path | None = None
    mpp: float | None = None
    # Annotation class names, as `word` spells them, to a key of a source's `classes`.
    classes: Mapping[str, str] = field(default_factory=dict, hash=False)
    # True where the label is to be read off annotations that mark all of the tumour.
    label_from_annotations: bool = False
    site: str | None = None
    # As the table has them. `follow_up` reads them.
    time: str | None = None
    time_unit: str | None = None  # if the name of its column says
    event: str | None = None
    censored: str | None = None
    zoomed: Runs | None = None  # the only 2 mm regions to embed, for fast prediction

    @property
    def patient(self) -> str:
        """Ignores case: taking one person for two would leak, and the reverse is harmless."""
        return self.patient_id.casefold()


def unless_blank(cell: str) -> str | None:
    return None if cell.casefold() in _BLANKS else cell


def checked_id(cell: str) -> str:
    if not cell:
        raise CohortError("`slide_id` is empty. Fill it in or remove the row.")
    if len(file_name(cell).encode()) > MAX_ID_BYTES:
        raise CohortError(f"`slide_id` is longer than {MAX_ID_BYTES} bytes. Shorten it.")
    return cell


def patient_of(slide_id: str) -> str:
    """TCGA's, GTEx's and CAMELYON17's ids name the patient. Any other slide is its own patient."""
    barcode = _PATIENT_IN_BARCODE.match(slide_id)
    return barcode[0] if barcode else slide_id


def site_of(slide_id: str) -> str | None:
    """A TCGA barcode names the hospital that the tissue came from."""
    barcode = re.match(r"(?i)TCGA-(\w\w)-", slide_id)
    return barcode[1] if barcode else None


def parse_split(cell: str) -> str | None:
    if unless_blank(cell) is None:
        return None
    if word(cell) not in SPLIT_WORDS:
        raise CohortError(f"`split` is {cell[:80]!r}. Write train, val or test.")
    return SPLIT_WORDS[word(cell)]


def parse_mpp(cell: str) -> float | None:
    if unless_blank(cell) is None:
        return None
    try:
        mpp = float(cell.replace(",", "."))
    except ValueError:
        mpp = 0
    if not POSSIBLE_MPP[0] <= mpp <= POSSIBLE_MPP[1]:
        raise CohortError(
            f"`mpp` is {cell[:80]!r}. Give µm per pixel as a bare number: about 0.25 for a 40x "
            "scan and 0.5 for 20x."
        )
    return mpp
