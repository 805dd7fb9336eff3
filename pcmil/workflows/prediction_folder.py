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
from pcmil.storage import file_name, read_versioned, write_json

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

    def require_ours(self, slides: Iterable[Slide]) -> None:
        """A slide's own image or outlines can have the very names that its maps would."""
        shared = [] if self._records.exists() else [self.path / TABLE, self.path / INDEX]
        foreign, inputs = shared, set()
        for slide in slides:
            inputs |= {path.resolve() for path in (file.path for file in slide.annotations)}
            if not self._record_path(slide.slide_id).exists():
                foreign += self.files(slide.slide_id)
            else:
                foreign += [path for path in self.files(slide.slide_id) if path in inputs]
        for path in (path for path in foreign if path.exists()):
            raise StoreError(f"{path} would be written over. Choose another folder for --out.")
        self._records.mkdir(parents=True, exist_ok=True)

    def finished(self, slide_id: str, made_from: str, maps: bool) -> Row | None:
        with suppress(StoreError, OSError):
            record = read_versioned(self._record_path(slide_id), FORMAT)
            if record["made_from"] == made_from and all(
                path.exists() for path in self.files(slide_id, maps)
            ):
                return record["row"]
        return None

    def begin(self, slide_id: str, model: str, reason: str = "It was interrupted.") -> Row:
        """Until it is finished, a slide has failed, and no earlier result passes for this one."""
        row = {"slide_id": slide_id, "decision": "failed", "failure": reason}
        self.finish(row, model, made_from="")
        for path in self.files(slide_id):
            path.unlink(missing_ok=True)
        return row

    def finish(self, row: Row, model: str, made_from: str) -> None:
        record = {"format": FORMAT, "model": model, "made_from": made_from, "row": row}
        write_json(self._record_path(row["slide_id"]), record)

    def summarise(self, model: str, caption: str, maps: bool) -> int:
        """List every slide that this model has predicted here. Return how many others there are."""
        records = list(self._all_records())
        rows = [record["row"] for record in records if record["model"] == model]
        write_csv(self.path / TABLE, as_table(rows))
        if maps:
            rows.sort(key=lambda row: -row.get("risk", row.get("value", 0)))
            write_index(self.path, map(_index_row, rows), caption)
        else:
            (self.path / INDEX).unlink(missing_ok=True)
        return len(records) - len(rows)

    def _all_records(self) -> Iterator[dict[str, Any]]:
        return (read_versioned(path, FORMAT) for path in sorted(self._records.glob("[!.]*.json")))

    def _record_path(self, slide_id: str) -> Path:
        return self._records / f"{file_name(slide_id)}.json"


def as_table(rows: Iterable[Row]) -> pd.DataFrame:
    table = pd.DataFrame(list(rows))
    last = [name for name in ("tiles", "label", "seen", "failure") if name in table]
    order = dict.fromkeys([*_FIRST_COLUMNS, *table.columns.drop(last), *last])
    types = {"probability": float} | ({"tiles": "Int64"} if "tiles" in table else {})
    return table.reindex(columns=list(order)).astype(types)


def decision_text(row: Row) -> str:
    """For a task without classes, its number."""
    return row.get("decision") or " ".join(
        f"{k} {row[k]:.4g}" for k in ("risk", "value") if k in row
    )


def _index_row(row: Row) -> IndexRow:
    cells = {key: row.get(key) for key in ("probability", "cancer_mm2", "label", "failure")}
    return IndexRow(row["slide_id"], decision=decision_text(row), **cells)
