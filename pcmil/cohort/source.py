"""One source of a cohort: a table as it was downloaded, or a folder of slides."""

from collections import Counter
from typing import Annotated, Literal

from pydantic import BeforeValidator, model_validator

from pcmil.cohort.tables import word
from pcmil.errors import listing
from pcmil.settings import Settings

Field = Literal[
    "slide_id",
    "path",
    "label",
    "split",
    "patient_id",
    "dataset",
    "annotations",
    "tissue_mask",
    "mpp",
    "site",
    "time",
    "event",
    "censored",
]
Role = Literal["tumor", "gleason3", "gleason4", "gleason5", "normal", "stroma", "cutout", "ignore"]
Texts = Annotated[list[str], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]
Conditions = dict[str, Texts]


class PatientTable(Settings):
    """A table with a row a patient, whose columns are added to each of that patient's slides."""

    table: str
    sheet: str | None = None
    key: str | None = None  # the column of patient ids, if it has none of the usual names


class Source(Settings):
    """docs/cohorts.md explains each key."""

    table: str | None = None
    sheet: str | None = None
    patients: PatientTable | None = None
    header: list[str] = []
    where: Conditions = {}
    exclude: Annotated[
        list[Conditions], BeforeValidator(lambda v: v if isinstance(v, list) else [v])
    ] = []
    columns: dict[Field, str] = {}
    values: dict[
        Literal["slide_id", "label", "split", "patient_id", "dataset", "site", "mpp"], str
    ] = {}
    slides: str | None = None
    annotations: str | None = None
    tissue_masks: str | None = None
    splits: str | None = None
    labels: dict[str, Texts] = {}
    label_from_annotations: bool = False
    classes: dict[Role, Texts] = {}

    @model_validator(mode="after")
    def _is_consistent(self) -> "Source":
        if not (self.table or self.slides):
            raise ValueError("a source needs `table`, `slides` or both")
        for key, groups in (("labels", self.labels), ("classes", self.classes)):
            counts = Counter(name for names in groups.values() for name in set(map(word, names)))
            if twice := [name for name, count in counts.items() if count > 1]:
                raise ValueError(f"`{key}` lists {listing(twice)} twice")
        return self
