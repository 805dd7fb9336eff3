"""The report's figures, as SVG. They hold none of the user's text, which goes in their captions."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pcmil.evaluation.curves import Curve

# From Okabe and Ito's colour-blind-safe set. Markers or dashes repeat what they say, for print.
BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#8a929c"
MODELS = (("Winner", BLUE, "-", "o"), ("Baseline", ORANGE, "--", "s"))
MOST_LABELS = 16
_STYLE = {
    "svg.hashsalt": "pcmil",  # or its ids would be random
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titley": 1.0,
    "legend.frameon": False,
}


def roc_chart(panels: Mapping[str, Sequence[Sequence[Curve]]]) -> bytes:
    """By context, then model: a curve for each seed and fold."""
    names = "1 - specificity", "Sensitivity"
    with _squares(list(panels), len(next(iter(panels.values()))), *names) as (svg, squares):
        for axes, models in zip(squares, panels.values(), strict=True):
            axes.axhline(0.98, color=GREY, linewidth=0.6)
            for curves, (_, colour, dashes, _) in zip(models, MODELS, strict=False):
                for curve in curves:
                    axes.plot(*curve, dashes, color=colour, linewidth=1.2, alpha=0.8)
    return svg.getvalue()


def reliability_chart(panels: Mapping[str, Sequence[np.ndarray]]) -> bytes:
    """By context, then model: what `curves.reliability` gives."""
    names = "Stated probability", "Share true"
    with _squares(list(panels), len(next(iter(panels.values()))), *names) as (svg, squares):
        for axes, models in zip(squares, panels.values(), strict=True):
            for (x, y, share), (_, colour, dashes, marker) in zip(models, MODELS, strict=False):
                axes.plot(x, y, dashes, color=colour, linewidth=0.8)
                axes.scatter(x, y, 6 + 120 * share, colour, marker=marker, clip_on=False)
    return svg.getvalue()


def landscape_chart(panels: Mapping[str, pd.DataFrame], title: str) -> bytes:
    """By split, a row a mix: `alpha`, `score`, `pruned` and `won`."""
    scores = pd.concat(panels.values())["score"]
    with figure_of(len(panels), 3.8, right=0.97) as (svg, figure, row):
        for axes, (split, mixes) in zip(row, panels.items(), strict=True):
            shares = np.array([alpha.split("/") for alpha in mixes["alpha"]], float)[:, 1:]
            x = shares.sum(axis=1)
            y = shares @ [0, 1, 2] / np.maximum(x, 1e-9)
            for is_pruned, marker, size in ((True, "X", 70), (False, "o", 170)):
                own = (mixes["pruned"] == is_pruned).to_numpy()
                dots = axes.scatter(
                    x[own], y[own], size, mixes["score"][own], marker=marker, edgecolors=GREY,
                    cmap="viridis", vmin=scores.min(), vmax=scores.max(),
                )  # fmt: skip
            won = mixes["won"].to_numpy()
            axes.scatter(x[won], y[won], 380, "none", edgecolors="black")
            is_labelled = won | (len(mixes) <= MOST_LABELS) & ~mixes["pruned"].to_numpy()
            for index in np.flatnonzero(is_labelled):
                text, at = mixes["alpha"].iloc[index], (x[index], y[index])
                axes.annotate(text, at, (0, -18), textcoords="offset points", ha="center", size=7)
            axes.set_yticks([0, 1, 2], ["4 mm", "2 mm", "1 mm"])
            axes.set(title=split, xlabel="Slides supervised by region, %")
            axes.set_ylim(-0.25, max(y.max(), 1) + 0.2)
            axes.margins(x=0.12)
        row[0].set_ylabel("Mean size of their regions")
        figure.colorbar(dots, ax=list(row), label=title, fraction=0.04, pad=0.03)
    return svg.getvalue()


def search_chart(trials: pd.DataFrame, cost: str, cost_title: str, title: str) -> bytes:
    """A row a trial: its `cost`, `score`, `pruned`, and whether it `leads` all that cost less."""
    with figure_of(1, 3.2) as (svg, _, (axes,)):
        leaders = trials[trials["leads"]]
        x, y = [*leaders[cost], trials[cost].max()], [*leaders["score"], leaders["score"].iloc[-1]]
        axes.step(x, y, where="post", color=GREY, label="Best so far")
        for is_pruned, style, colour, label in (
            (False, "o", BLUE, "Trained to the end"),
            (True, "x", ORANGE, "Pruned"),
        ):
            own = trials[trials["pruned"] == is_pruned]
            axes.plot(own[cost], own["score"], style, color=colour, label=label)
        axes.set(xlabel=cost_title, ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0)
    return svg.getvalue()


@contextmanager
def figure_of(
    panels: int, height: float, right: float = 0.8, rows: int = 1
) -> Iterator[tuple[io.BytesIO, Figure, Sequence[Axes]]]:
    """The file is filled on leaving. Margins are fixed, since fitting them draws it all twice."""
    svg = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(10, height))
        margins = {"left": 0.07, "right": right, "bottom": 0.5 / height, "top": 1 - 0.3 / height}
        grid = figure.subplots(rows, panels, squeeze=False, gridspec_kw=margins | {"hspace": 0.3})
        yield svg, figure, list(grid.flat)
        blank = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(svg, format="svg", metadata=blank)


@contextmanager
def _squares(
    titles: Sequence[str], models: int, across: str, up: str
) -> Iterator[tuple[io.BytesIO, Sequence[Axes]]]:
    with figure_of(len(titles), 2.6, right=0.07 + 0.205 * len(titles)) as (svg, figure, row):
        for axes, title in zip(row, titles, strict=True):
            axes.plot([0, 1], [0, 1], ":", color=GREY, linewidth=0.8)
            axes.set(title=title, xlabel=across, xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_ticks([0, 0.5, 1], ["0", "0.5", "1"])
        row[0].set_ylabel(up)
        keys = [row[0].plot([], d, color=c, label=n)[0] for n, c, d, _ in MODELS[:models]]
        if models > 1:
            figure.legend(
                handles=keys, loc="center left", bbox_to_anchor=(0.07 + 0.205 * len(row), 0.5)
            )
        yield svg, row
