"""A report's table, and its copies in CSV, Markdown and LaTeX. Text stays text in each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from pcmil.reports.spreadsheets import as_csv
from pcmil.reports.tables import as_markdown, inert

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # Bare, these would be read as options of the line break before them, or as ligatures.
    **{character: f"{{{character}}}" for character in "[]*`"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "α": r"$\alpha$",
    "≥": r"$\geq$",
    "²": r"$^2$",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
}


@dataclass(frozen=True)
class Cell:
    value: str
    limits: str = ""
    seeds: str = ""
    shade: str = ""  # a class of report.css

    def __str__(self) -> str:
        return " ".join(filter(None, [self.value, self.limits and f"({self.limits})", self.seeds]))


@dataclass(frozen=True)
class Line:
    labels: Sequence[str]
    cells: Sequence[Cell]
    is_winner: bool = False


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    header: Sequence[str]
    lines: Sequence[Line]
    note: str = ""

    @property
    def frame(self) -> pd.DataFrame:
        rows = [[*line.labels, *map(str, line.cells)] for line in self.lines]
        return pd.DataFrame(rows, columns=list(self.header))

    def files(self) -> dict[str, bytes]:
        frame = self.frame
        markdown = as_markdown({self.title: frame}) + (self.note and f"\n{inert(self.note)}\n")
        return {
            f"{self.name}.csv": as_csv(frame),
            f"{self.name}.md": markdown.encode(errors="replace"),
            f"{self.name}.tex": self._latex(frame.to_numpy().tolist()).encode(errors="replace"),
        }

    def _latex(self, rows: Sequence[Sequence[str]]) -> str:
        header, *body = [" & ".join(map(_latex, row)) + r" \\" for row in [self.header, *rows]]
        lines = [
            r"% Needs \usepackage{booktabs,adjustbox}",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_latex(f'{self.title}. {self.note}')}}}",
            r"\begin{adjustbox}{max width=\linewidth}",
            rf"\begin{{tabular}}{{{'l' * len(self.header)}}}",
            *[r"\toprule", header, r"\midrule", *body, r"\bottomrule"],
            *[r"\end{tabular}", r"\end{adjustbox}", r"\end{table}", ""],
        ]
        return "\n".join(lines)


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(c, c) for c in " ".join(text.split()) if c.isprintable())
    return re.sub(r"(?<![^ (])-(?=\d)", "$-$", escaped)
