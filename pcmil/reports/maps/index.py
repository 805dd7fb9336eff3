"""The page that lists a folder's slides, the most suspicious first."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pcmil.reports.maps.names import INDEX, map_link
from pcmil.reports.maps.scales import probability_text
from pcmil.reports.pages import render_page
from pcmil.storage import write_bytes


@dataclass(frozen=True)
class IndexRow:
    slide_id: str
    probability: float | None = None
    decision: str = ""
    cancer_mm2: float | None = None
    label: str | None = None
    failure: str | None = None  # why the slide has no maps


def write_index(folder: Path, rows: Iterable[IndexRow], model: str = "") -> Path:
    """Slides with no probability follow the rest in the order given, and failures come last."""
    ordered = sorted(
        rows, key=lambda row: (bool(row.failure), row.probability is None, -(row.probability or 0))
    )
    page = render_page(
        "index.html",
        styles=["index.css"],
        scripts=["index.js"],
        rows=ordered,
        model=model,
        failed=sum(bool(row.failure) for row in ordered),
        has={
            column: any(getattr(row, column) is not None for row in ordered)
            for column in ("probability", "cancer_mm2", "label")
        },
        link=map_link,
        probability_text=probability_text,
    )
    write_bytes(folder / INDEX, page)
    return folder / INDEX
