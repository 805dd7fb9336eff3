"""CLAM's split files, in both of their layouts."""

import re
from pathlib import Path

from pcmil.cohort.entry import SPLITS
from pcmil.cohort.patterns import without_extension
from pcmil.cohort.tables import read_table
from pcmil.errors import CohortError

_TRUTH = {"true": True, "false": False}


def read_split_file(path: Path) -> dict[str, str]:
    """Each slide's split, by its id without an extension.

    Either the train, val and test columns list ids, or they hold True and False beside an id.
    """
    table = read_table(path, SPLITS)
    names = [split for split in SPLITS if split in table.columns]
    flags = all(row[split].casefold() in _TRUTH for _, row in table.rows for split in names)
    padded = {s: all(re.fullmatch(r"(\d+\.0)?", row[s]) for _, row in table.rows) for s in names}
    splits: dict[str, str] = {}
    for number, row in table.rows:
        for split in names:
            flagged = flags and _TRUTH[row[split].casefold()]
            slide_id = row[table.columns[0]] if flagged else "" if flags else row[split]
            # pandas pads the shorter columns with NaN, which turns the id 20 into 20.0.
            if not flags and padded[split]:
                slide_id = slide_id.removesuffix(".0")
            if slide_id and splits.setdefault(without_extension(slide_id), split) != split:
                raise CohortError(f"{path}, row {number} puts {slide_id} in a second split.")
    return splits
