"""The folder that `predict` writes. docs/formats.md describes it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from pcmil.cohort.entry import Slide
from pcmil.errors import StoreError
from pcmil.reports.maps.index import IndexRow, write_index
from pcmil.reports.maps.names import INDEX, map_name
from pcmil.reports.spreadsheets import write_csv
from pcmil.storage import file_name, read_versioned, sha256_of, write_json

FORMAT = 1
TABLE = "predictions.csv"
MAP_SUFFIXES = (".png", ".geojson", ".html")
_FIRST_COLUMNS = ["slide_id", "probability", "decision"]

Row = dict[str, Any]


class PredictionFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._records = path, path / "records"

    def files(self, slide_id: str, maps: bool = True) -> list[Path]:
        """The regions, the attention, and then the maps."""
        name = file_name(slide_id)
        tables = [
            self.path / "regions" / f"{name}.csv",
            self.path / "attention" / f"{name}.parquet",
        ]
        return tables + [self.path / map_name(slide_id, s) for s in MAP_SUFFIXES if maps]

    def require_ours(self, slides: Iterable[Slide], maps: bool) -> None:
        """A slide's own image or outlines can have the very names that its maps would."""
        foreign = [] if self._records.exists() else [self.path / TABLE, self.path / INDEX]
        for slide in slides:
            own, inputs = self._record(slide.slide_id).get("files", {}), slide.annotations
            targets = self.files(slide.slide_id, maps)
            foreign += [path for path in targets if path.suffix not in own]
            foreign += [file.path for file in inputs if file.path.resolve() in targets]
        for path in (path for path in foreign if path.exists()):
            raise StoreError(f"{path} would be written over. Choose another folder for --out.")
        self._records.mkdir(parents=True, exist_ok=True)

    def finished(self, slide_id: str, numbers: str, pictures: str | None) -> Row | None:
        """The two are fingerprints of what they are made from. No maps are wanted with None."""
        record = self._record(slide_id)
        is_current = record.get("numbers") == numbers and pictures in (None, record["pictures"])
        is_whole = is_current and all(p.exists() for p in self.files(slide_id, bool(pictures)))
        return record["row"] if is_whole else None

    def begin(self, slide_id: str, model: str, maps: bool) -> None:
        """Remove its earlier files, unless one was edited. Until it is finished, it has failed."""
        own = self._own_files(slide_id)
        for path, sha256 in own.items():
            if sha256 and sha256_of([path]) != sha256:
                raise StoreError(f"{path} was edited, and would be replaced. Move it elsewhere.")
        claimed = {path.suffix: "" for path in [*own, *self.files(slide_id, maps)]}
        self._write(failed_row(slide_id, "It was interrupted."), model, claimed)
        for path in own:
            path.unlink()

    def finish(self, row: Row, model: str, numbers: str, pictures: str | None) -> None:
        files = {p.suffix: sha256_of([p]) for p in self.files(row["slide_id"], bool(pictures))}
        self._write(row, model, files, numbers, pictures)

    def fail(self, slide: Slide, model: str, reason: str) -> None:
        """No earlier result may pass for this one, unless the slide is merely not at hand."""
        record = self._record(slide.slide_id)
        if record.get("numbers") and not (slide.path and slide.path.exists()):
            return
        with suppress(StoreError):
            self.begin(slide.slide_id, model, maps=False)
        self._write(
            failed_row(slide.slide_id, reason), model, self._record(slide.slide_id)["files"]
        )

    def summarise(self, model: str, caption: str, maps: bool) -> int:
        """List every slide that this model has predicted here. Return how many others there are."""
        records = list(self._all_records())
        rows = [record["row"] for record in records if record["model"] == model]
        write_csv(self.path / TABLE, as_table(rows))
        if maps or (self.path / INDEX).exists():
            rows.sort(key=lambda row: -row.get("risk", row.get("value", 0)))
            write_index(self.path, map(_index_row, rows), caption)
        return len(records) - len(rows)

    def _own_files(self, slide_id: str) -> dict[Path, str]:
        """With each one's hash, which is empty if its writing was interrupted."""
        own = self._record(slide_id).get("files", {})
        return {p: own[p.suffix] for p in self.files(slide_id) if p.suffix in own and p.exists()}

    def _record(self, slide_id: str) -> dict[str, Any]:
        path = self._record_path(slide_id)
        return read_versioned(path, FORMAT) if path.exists() else {}

    def _write(
        self, row: Row, model: str, files: Row, numbers: str = "", pictures: str | None = None
    ) -> None:
        record = {"model": model, "numbers": numbers, "pictures": pictures, "files": files}
        write_json(self._record_path(row["slide_id"]), {"format": FORMAT, **record, "row": row})

    def _all_records(self) -> Iterator[dict[str, Any]]:
        return (read_versioned(path, FORMAT) for path in sorted(self._records.glob("[!.]*.json")))

    def _record_path(self, slide_id: str) -> Path:
        return self._records / f"{file_name(slide_id)}.json"


def failed_row(slide_id: str, reason: str) -> Row:
    return {"slide_id": slide_id, "decision": "failed", "failure": reason}


def as_table(rows: Iterable[Row]) -> pd.DataFrame:
    table = pd.DataFrame(list(rows))
    counts = [name for name in ("tiles", "zoomed_tiles", "unreadable_tiles") if name in table]
    last = counts + [name for name in ("label", "seen", "failure") if name in table]
    order = dict.fromkeys([*_FIRST_COLUMNS, *table.columns.drop(last), *last])
    types = {"probability": float} | dict.fromkeys(counts, "Int64")
    return table.reindex(columns=list(order)).astype(types)


def decision_text(row: Row) -> str:
    """For a task without classes, its number."""
    return row.get("decision") or " ".join(
        f"{k} {row[k]:.4g}" for k in ("risk", "value") if k in row
    )


def _index_row(row: Row) -> IndexRow:
    cells = {key: row.get(key) for key in ("probability", "cancer_mm2", "label", "failure")}
    return IndexRow(row["slide_id"], decision=decision_text(row), **cells)
