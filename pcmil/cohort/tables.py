"""Read CSV, TSV, Excel and Parquet tables as text, however they were saved."""

import csv
import io
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import python_calamine

from pcmil.errors import CohortError, listing
from pcmil.storage import readable

MAX_BYTES = 256 << 20
MAX_ROWS = 2_000_000
MAX_TITLE_ROWS = 50
SEPARATORS = ",;\t|"

_PARSER_ERRORS = (
    *(csv.Error, pa.ArrowException, python_calamine.CalamineError),
    *(zipfile.BadZipFile, NotImplementedError, OSError),
)

Cells = Iterator[list[str]]


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]  # as `word` spells them
    rows: list[tuple[int, dict[str, str]]]  # each with its row number in the file


def word(text: str) -> str:
    """One spelling for `Slide ID`, `slide-id` and `SLIDE_ID `."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", text).strip().casefold())


def read_table(
    path: Path, key_columns: Sequence[str], sheet: str | None = None, header: Sequence[str] = ()
) -> Table:
    """The header is the first row that names one of `key_columns`, unless `header` supplies it."""
    if not path.is_file():
        raise CohortError(f"The table {path} does not exist. Check its path.")
    _require_size(path, path.stat().st_size)
    try:
        if path.suffix.lower() == ".parquet":
            readings = {"": lambda: _parquet_cells(path)}
        elif path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
            readings = _sheets(path, sheet)
        else:
            readings = _delimited(path)
        return _tabulate(path, *_choose(path, readings, key_columns, header))
    except UnicodeDecodeError as error:
        raise CohortError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as 'CSV UTF-8' or as .xlsx."
        ) from None
    except _PARSER_ERRORS as error:
        raise CohortError(f"{path} cannot be read as a table ({error}). Save it again.") from None


def _require_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise CohortError(f"{path} holds over {MAX_BYTES >> 20} MB. Keep only the columns needed.")


def _delimited(path: Path) -> dict[str, Callable[[], Cells]]:
    text = path.read_bytes().decode("utf-8-sig")

    def reading(separator: str) -> Callable[[], Cells]:
        return lambda: csv.reader(
            io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True
        )

    return {separator: reading(separator) for separator in SEPARATORS}


def _sheets(path: Path, only: str | None) -> dict[str, Callable[[], Cells]]:
    if zipfile.is_zipfile(readable(path)):
        with zipfile.ZipFile(readable(path)) as archive:
            _require_size(path, sum(member.file_size for member in archive.infolist()))
    book = python_calamine.CalamineWorkbook.from_object(readable(path))
    names = [name for name in book.sheet_names if only is None or word(name) == word(only)]
    if not names:
        raise CohortError(f"{path} has no sheet {only!r}. It has {listing(book.sheet_names)}.")

    def reading(name: str) -> Callable[[], Cells]:
        sheet = book.get_sheet_by_name(name, load_merged_cells=path.suffix.lower() != ".ods")
        last_row, last_column = sheet.end or (0, 0)
        _require_size(path, 8 * last_row * last_column)
        rows = sheet.to_python(skip_empty_area=False)
        # A patient's cell that is merged down several rows holds for each of them.
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
            for row in rows[top + 1 : bottom + 1] if left <= last_column else ():
                row[left] = rows[top][left]
        return lambda: ([_text(cell) for cell in row] for row in rows)

    return {f"sheet {name}": reading(name) for name in names}


def _parquet_cells(path: Path) -> Cells:
    with pq.ParquetFile(readable(path)) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        _require_size(path, sum(group.total_byte_size for group in groups))
        yield file.schema_arrow.names
        for batch in file.iter_batches(4096):
            columns = (map(_text, column.to_pylist()) for column in batch.columns)
            yield from map(list, zip(*columns, strict=True))


def _text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None else str(cell)


def _choose(
    path: Path,
    readings: dict[str, Callable[[], Cells]],
    key_columns: Sequence[str],
    header: Sequence[str],
) -> tuple[list[str], Iterable[tuple[int, list[str]]]]:
    """Take the separator or sheet that gives the widest header. Return it and the rows below."""
    keys = [word(column) for column in key_columns]

    def header_row(top: list[list[str]]) -> int | None:
        if header:
            return next((i for i, row in enumerate(top) if len(row) >= len(header)), None)
        named = [i for key in keys for i, row in enumerate(top) if key in map(word, row)]
        # A title of one cell may happen to be a column's name.
        return next((i for i in named if sum(map(bool, top[i])) > 1), named[0] if named else None)

    found = {}
    for name, reading in readings.items():
        top = _first_rows(reading())
        if (above := header_row(top)) is not None:
            found[name] = (sum(map(bool, top[above])), above, top[above])
    if not found:
        first = next(filter(any, _first_rows(next(iter(readings.values()))())), ["nothing"])
        raise CohortError(
            f"{path} has no `{key_columns[0]}` column: it starts with {listing(first)}. Add a "
            "header that names it, or describe the table in a cohort YAML (`columns`, `header`)."
        )
    sheets = [name for name in found if name.startswith("sheet ")]
    if len(sheets) > 1:
        raise CohortError(
            f"{path} has a table in each of {listing(sheets)}. Name one with `sheet` in a cohort "
            "YAML, or save it alone."
        )
    name = max(found, key=lambda name: found[name][0])
    _, above, names = found[name]
    rows = enumerate(readings[name](), start=1)
    return (list(header), rows) if header else (names, islice(rows, above + 1, None))


def _first_rows(cells: Cells) -> list[list[str]]:
    rows = []
    try:
        for row in islice(cells, MAX_TITLE_ROWS):
            rows.append(row)
    except csv.Error:
        pass  # expected with a wrong separator; with the right one it recurs when rows are read
    return rows


def _tabulate(path: Path, names: list[str], cells: Iterable[tuple[int, list[str]]]) -> Table:
    columns = [word(name) for name in names]
    rows = []
    for number, row in cells:
        row = [cell.strip() for cell in row]
        if number > MAX_ROWS:
            raise CohortError(f"{path} has over {MAX_ROWS:,} rows. Split it.")
        if not any(row) or (word(row[0]) == columns[0] and list(map(word, row)) == columns):
            continue
        if any(row[len(columns) :]):
            raise CohortError(
                f"{path}, row {number} has {len(row)} cells under {len(columns)} column names. "
                "Put quotes around any cell that holds the separator."
            )
        row += [""] * (len(columns) - len(row))
        rows.append((number, dict(zip(columns, row, strict=False))))
    return Table(path, columns, rows)
