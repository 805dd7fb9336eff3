"""Put report.html and the exported tables together."""

import re
from collections.abc import Iterator, Sequence

import pandas as pd

from pcmil.evaluation.bootstrap import RESAMPLES
from pcmil.reports.exports import Cell, Line, Table
from pcmil.reports.pages import render_page
from pcmil.reports.spreadsheets import as_csv, unquoted
from pcmil.reports.tables import SPLIT_NAMES
from pcmil.storage import readable
from pcmil.workflows import summary
from pcmil.workflows.estimates import Estimates
from pcmil.workflows.report_figures import pictures
from pcmil.workflows.report_tables import AT_THRESHOLDS, ReportTables
from pcmil.workflows.results import Results
from pcmil.workflows.rows import Rows
from pcmil.workflows.run_folder import EXPORTS, NEXT_FILE, REPORT_FILE

SLIDES_SUGGESTED = 10
_FOLDERS = re.compile(r"(?<![^\s(`'\"=])/(?:[^\s/]+/)+")  # of an absolute path


def report_files(
    results: Results, rows: Rows, estimates: Estimates, verdict: Sequence[str]
) -> dict[str, bytes]:
    """By their paths in the run folder."""
    made, task, run = ReportTables(results, rows, estimates), results.task, results.run
    first, *others = dict.fromkeys([results.objective.metric, *task.headlines])
    tables = {
        "first": list(made.compared(first)),
        "others": [table for metric in others for table in made.compared(metric)],
        "thresholds": [t for m in AT_THRESHOLDS if m in task.calibrated for t in made.compared(m)],
        "calibration": list(made.calibration()),
        "parts": [*made.by_dataset(), *made.by_fold()],
        "next": list(_annotate_next(results)),
        "bags": list(made.bags()),
    }
    unfinished = [rows.label(t) for t in run.trials if t not in results.records]
    warnings = [*run.warnings, *summary.gaps(results)]
    warnings += [
        f"A trial of {label} failed or has not run." for label in dict.fromkeys(unfinished)
    ]
    page = render_page(
        "report.html",
        styles=["report.css"],
        verdict=verdict,
        warnings=[_FOLDERS.sub("", warning) for warning in warnings],
        tables=tables,
        pictures=pictures(results, rows, estimates),
        rows=rows,
        run=run,
        rule=summary.rule(results),
        search=summary.search_note(results),
        split=SPLIT_NAMES[estimates.split],
        resamples=RESAMPLES,
    )
    files = {f"{name}.csv": as_csv(table) for name, table in made.long().items()}
    for table in (table for section in tables.values() for table in section):
        files |= table.files()
    return {f"{EXPORTS}/{name}": content for name, content in files.items()} | {REPORT_FILE: page}


def _annotate_next(results: Results) -> Iterator[Table]:
    path = results.folder.path / NEXT_FILE
    if not path.exists():
        return
    head = pd.read_csv(readable(path), dtype=str, keep_default_na=False, nrows=SLIDES_SUGGESTED)
    head = head.map(unquoted)
    lines = [
        Line(
            [s.slide_id, s.label],
            [*map(Cell, [f"{float(s.uncertainty):.2f}", s.regions, s.unsure])],
        )
        for s in head.itertuples()
    ]
    if lines:
        header = ["Slide", "Label", "Uncertainty", "Regions", "Unsure regions"]
        note = f"Unannotated training slides that the winner is least sure of, from {NEXT_FILE}."
        yield Table("annotate_next", "Slides to annotate next", header, lines, note)
