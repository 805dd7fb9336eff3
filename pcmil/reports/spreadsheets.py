"""CSV files in which text stays text when a spreadsheet opens them."""

import re
from pathlib import Path

import pandas as pd

from pcmil.storage import write_bytes

_READ_AS_A_FORMULA = re.compile(r"[=+\-@\t\r']")


def write_csv(path: Path, table: pd.DataFrame) -> None:
    write_bytes(path, as_csv(table))


def as_csv(table: pd.DataFrame) -> bytes:
    """Text that could start a formula gets a leading apostrophe, which `unquoted` removes."""
    quoted = table.map(_quoted).rename(columns=_quoted)
    return quoted.to_csv(index=False, lineterminator="\n").encode()


def unquoted(cell: str) -> str:
    return cell.removeprefix("'")


def _quoted(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _READ_AS_A_FORMULA.match(cell) else cell
