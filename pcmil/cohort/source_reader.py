"""Turn a source's rows, or its files, into slides."""

import glob
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from pcmil.cohort import entry
from pcmil.cohort.entry import AnnotationFile, Slide, unless_blank
from pcmil.cohort.patient_table import Patients
from pcmil.cohort.patterns import (
    OUTLINE_EXTENSIONS,
    FilePattern,
    Match,
    fill,
    placeholders,
    without_extension,
)
from pcmil.cohort.problems import Problem
from pcmil.cohort.source import Conditions, Field, Source
from pcmil.cohort.split_files import read_split_file
from pcmil.cohort.tables import Table, read_table, word
from pcmil.errors import CohortError, StorageError, listing
from pcmil.storage import joined

Row = dict[str, str]
TIME_UNITS = ("day", "week", "month", "year")

# Overlooking a patient or split column would leak, so their usual other names count.
COLUMN_NAMES: dict[Field, tuple[str, ...]] = {
    "slide_id": ("slide_id", "slideid", "slide", "slide_name", "image_id"),
    "path": ("path", "slide_path", "file_path", "filepath", "wsi", "filename", "file"),
    "label": ("label",),
    "split": ("split", "set", "partition"),
    "patient_id": (
        *(
            f"{who}{what}"
            for who in ("patient", "pat", "subject", "participant", "donor", "case")
            for what in ("_id", "id", "", "_number", "_no", "_nr", "_code", "_submitter_id")
        ),
        *("mrn", "pid"),
    ),
    "dataset": ("dataset",),
    "annotations": ("annotations", "annotation"),
    "tissue_mask": ("tissue_mask",),
    "mpp": ("mpp",),
    "site": ("site", "centre", "center", "hospital"),
    "time": ("time", "survival_time", "survival_days", "survival_months"),
    "event": ("event",),
    "censored": ("censored", "censorship"),
}


def read_source(source: Source, root: Path, problems: list[Problem]) -> list[Slide]:
    """A row that cannot be read goes to `problems`. What spoils the whole source is raised."""
    reader = _SourceReader(source, root)
    slides = []
    for place, row in reader.rows():
        try:
            slides.append(reader.slide(row))
        except CohortError as error:
            problems.append(Problem(row["slide_id"] or None, f"{place}: {error}"))
    problems += reader.omissions(slides)
    return slides


def _inverted(groups: dict[Any, list[str]]) -> dict[str, str]:
    return {word(name): group for group, names in groups.items() for name in names}


@cache
def _only_stars(value: str) -> str:
    return "*".join(map(glob.escape, value.casefold().split("*")))


def _meets(row: Row, conditions: Conditions) -> bool:
    return all(
        any(fnmatchcase(row[word(column)].casefold(), _only_stars(value)) for value in values)
        for column, values in conditions.items()
    )


def _images(matches: list[Match]) -> list[Match]:
    return [match for match in matches if not match[0].name.lower().endswith(OUTLINE_EXTENSIONS)]


class _SourceReader:
    def __init__(self, source: Source, root: Path) -> None:
        self._source, self._root = source, root
        self._labels, self._classes = _inverted(source.labels), _inverted(source.classes)
        self._splits = read_split_file(joined(root, source.splits)) if source.splits else None
        self._table = self._read_table() if source.table else self._list_slides()
        self._patients = source.patients and Patients(source.patients, root, COLUMN_NAMES)
        self._columns = self._map_columns()
        known = {"slide_id", *self._table.columns} - {"class", "rater"}
        patterns = {"annotations": source.annotations, "tissue_masks": source.tissue_masks}
        patterns["slides"] = source.table and source.slides
        self._patterns = {key: FilePattern(root, p, known) for key, p in patterns.items() if p}
        self._left_out = self._without_patient = 0

    def rows(self) -> Iterator[tuple[str, Row]]:
        for number, row in self._table.rows:
            if self._patients:
                named = {**row, "slide_id": self.cell(row, "slide_id")}
                row = self._patients.cells_of(self._patient_id(named)) | row
            if not _meets(row, self._source.where):
                continue
            row = {**row, "slide_id": self.cell(row, "slide_id")}
            forms = (row, {**row, "slide_id": without_extension(row["slide_id"])})
            if any(_meets(form, unwanted) for unwanted in self._source.exclude for form in forms):
                continue
            if self._splits is not None and without_extension(row["slide_id"]) not in self._splits:
                self._left_out += 1
                continue
            yield f"{self._table.path.name}, row {number}" if number else row["path"], row

    def cell(self, row: Row, field: Field) -> str:
        if field in self._source.values:
            return fill(self._source.values[field], row)
        return row[self._columns[field]] if field in self._columns else ""

    def slide(self, row: Row) -> Slide:
        slide_id = entry.checked_id(row["slide_id"])
        cells = {**row, "slide_id": without_extension(slide_id)}
        self._without_patient += "patient_id" in self._columns and not self._named_patient(row)
        split = self._splits[cells["slide_id"]] if self._splits else self.cell(cells, "split")
        return Slide(
            slide_id=slide_id,
            path=self._slide_path(cells),
            label=self._label(self.cell(cells, "label")),
            patient_id=self._patient_id(row),
            split=entry.parse_split(split),
            dataset=self.cell(cells, "dataset") or None,
            annotations=self._annotations(cells),
            tissue_mask=self._tissue_mask(cells),
            mpp=entry.parse_mpp(self.cell(cells, "mpp")),
            classes=self._classes,
            label_from_annotations=self._source.label_from_annotations,
            site=unless_blank(self.cell(cells, "site")) or entry.site_of(slide_id),
            time=unless_blank(self.cell(cells, "time")),
            time_unit=next((u for u in TIME_UNITS if u in self._columns.get("time", "")), None),
            event=unless_blank(self.cell(cells, "event")),
            censored=unless_blank(self.cell(cells, "censored")),
        )

    def omissions(self, slides: list[Slide]) -> Iterator[Problem]:
        source, name = self._source, self._source.table or self._source.slides
        if not slides:
            yield Problem(None, f"{name} gives no slides. Check its rows, and any `where`.")
        for key, found in (
            ("annotations", any(slide.annotations for slide in slides)),
            ("tissue_masks", any(slide.tissue_mask for slide in slides)),
        ):
            if slides and getattr(source, key) and not found:
                message = f"`{key}: {getattr(source, key)}` fits no file under {self._root}."
                yield Problem(None, f"{message} Correct it or remove it.", needs_files=True)
        if self._left_out:
            message = f"{self._left_out:,} slides of {name} are not in {source.splits}"
            yield Problem(None, f"{message}, and are left out.", "warning")
        datasets = {word(slide.dataset or "") for slide in slides}
        if slides and datasets <= entry.SPLIT_WORDS.keys() and not any(s.split for s in slides):
            message = f"The `dataset` column of {name} holds {listing(sorted(datasets))}."
            yield Problem(None, f"{message} Call it `split`; `dataset` is for the source or lab.")
        if self._patients and (absent := self._patients.absent):
            message = f"{self._patients.path.name} has no row for {listing(absent)}"
            yield Problem(None, f"{message}, so their cells from it are empty.", "warning")
        if self._without_patient:
            message = f"{self._without_patient:,} rows of {name} have no patient id"
            yield Problem(None, f"{message}, so each is taken as another patient.", "warning")

    def _patient_id(self, row: Row) -> str:
        return self._named_patient(row) or entry.patient_of(row["slide_id"])

    def _named_patient(self, row: Row) -> str | None:
        cells = {**row, "slide_id": without_extension(row["slide_id"])}
        return unless_blank(self.cell(cells, "patient_id"))

    def _read_table(self) -> Table:
        source = self._source
        key = source.columns.get("slide_id")
        keys = [key] if key else placeholders(source.values.get("slide_id", ""))
        path = joined(self._root, str(source.table))
        return read_table(path, keys or COLUMN_NAMES["slide_id"], source.sheet, source.header)

    def _list_slides(self) -> Table:
        pattern = str(self._source.slides)
        rows = [
            (0, {"slide_id": without_extension(path.name), **parts, "path": str(path)})
            for path, parts in _images(FilePattern(self._root, pattern).find({}))
        ]
        columns = list(dict.fromkeys(["slide_id", "path", *placeholders(pattern)]))
        return Table(joined(self._root, pattern), columns, rows)

    def _map_columns(self) -> dict[Field, str]:
        source = self._source
        present = self._table.columns + (self._patients.columns if self._patients else [])
        columns = {field: word(column) for field, column in source.columns.items()}
        for field, names in COLUMN_NAMES.items():
            found = [name for name in names if name in present and name not in columns.values()]
            if found and field not in columns:
                columns[field] = found[0]
        patterns = [*source.values.values(), source.slides or "", source.tissue_masks or ""]
        needed = {name for pattern in patterns for name in placeholders(pattern)}
        needed |= set(placeholders(source.annotations or "")) - {"class", "rater"}
        needed |= {word(column) for conditions in source.exclude for column in conditions}
        needed = needed - {"slide_id"} | {*columns.values(), *map(word, source.where)}
        for name in sorted(needed):
            if present.count(name) != 1:
                raise CohortError(
                    f"{self._table.path} needs one `{name}` column, and has {present.count(name)}. "
                    f"Its columns are {listing(filter(None, present), 30)}."
                )
        return columns

    def _label(self, cell: str) -> str | None:
        if word(cell) in self._labels:
            return self._labels[word(cell)]
        if self._labels and unless_blank(cell):
            raise CohortError(
                f"the label {cell[:80]!r} is not under `labels`. Add it there, or leave such "
                "slides out with `exclude`."
            )
        return unless_blank(cell)

    def _named_file(self, cells: Row, field: Field) -> Path | None:
        cell = unless_blank(self.cell(cells, field))
        folder = self._table.path.parent if self._source.table else self._root
        try:
            return joined(folder, cell.replace("\\", "/")) if cell else None
        except StorageError as error:
            raise CohortError(f"`{field}`: {error}") from None

    def _slide_path(self, cells: Row) -> Path | None:
        files = self._patterns.get("slides")
        if not files:
            return self._named_file(cells, "path")
        # A slide that is not there keeps the path at which it was expected, for the message.
        found = files.only_one(_images(files.find(cells)))
        return found or joined(self._root, fill(files.pattern, cells))

    def _annotations(self, cells: Row) -> tuple[AnnotationFile, ...]:
        files = self._patterns.get("annotations")
        if not files:
            path = self._named_file(cells, "annotations")
            return (AnnotationFile(path),) if path else ()
        matches = files.find(cells)
        found = [AnnotationFile(p, parts.get("class"), parts.get("rater")) for p, parts in matches]
        if len({(file.class_name, file.rater) for file in found}) < len(found):
            files.only_one(matches)
        return tuple(found)

    def _tissue_mask(self, cells: Row) -> Path | None:
        files = self._patterns.get("tissue_masks")
        return (
            files.only_one(files.find(cells)) if files else self._named_file(cells, "tissue_mask")
        )
