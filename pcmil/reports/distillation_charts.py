"""The figures about distillation, as SVG."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection

from pcmil.grid import ZOOM
from pcmil.reports.charts import BLUE, GREY, ORANGE, figure_of

MAPS_A_ROW, MOST_TILES_DRAWN = 4, 200
_PANELS = {
    "magnitude": "Mean |coefficient|",
    "energy": "Share of energy",
    "varying_energy": "Share of varying energy",
    "varying_energy_permuted": "The same, permuted",
}
_MARKERS = "os^Dv<>PX*"


def energy_chart(energy: pd.DataFrame) -> bytes:
    """A row of panels for each of its `channels`, whose modes come row by row."""
    panels = [(n, own, key) for n, own in energy.groupby("channels", sort=False) for key in _PANELS]
    with figure_of(len(_PANELS), 5.2, right=0.98, rows=2) as (svg, _, squares):
        for axes, (channels, own, key) in zip(squares, panels, strict=True):
            values = own[key].to_numpy().reshape(ZOOM, ZOOM)
            shown = np.log10(values + 1e-12) if key in ("magnitude", "energy") else values
            is_shared = key.startswith("varying")  # so that the two can be compared
            limits = {"vmin": 0, "vmax": own["varying_energy"].max()} if is_shared else {}
            brightness = np.array(axes.pcolormesh(shown, cmap="viridis", **limits).norm(shown))
            for (down, across), value in np.ndenumerate(values):
                colour = "black" if brightness[down, across] > 0.6 else "white"
                text = "" if math.isnan(value) else f"{value:.2g}"
                axes.text(across + 0.5, down + 0.5, text, c=colour, ha="center", size=7)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_ticks(np.arange(ZOOM) + 0.5, list(map(str, range(ZOOM))))
            axes.set(title=_PANELS[key], ylim=(ZOOM, 0))
            axes.set_ylabel(f"{channels} channels".capitalize() if key == "magnitude" else "")
    return svg.getvalue()


def feature_maps(examples: Mapping[str, Mapping[str, np.ndarray]]) -> bytes:
    """By student: the `native`, `teacher` and `predicted` vectors of one slide, on shared axes."""
    first = next(iter(examples.values()))
    step = math.ceil(len(first["native"]) / MOST_TILES_DRAWN)
    sets = [first["native"], first["teacher"], *(each["predicted"] for each in examples.values())]
    joined = np.concatenate([each[::step] for each in sets])
    left, sizes, _ = np.linalg.svd(joined - joined.mean(axis=0), full_matrices=False)
    native, teacher, *predicted = np.split((left * sizes)[:, :2], len(sets))
    rows = math.ceil(len(examples) / MAPS_A_ROW)
    with figure_of(MAPS_A_ROW, 2.7 * rows, right=0.88, rows=rows) as (svg, figure, squares):
        for axes, (name, each), own in zip(squares, examples.items(), predicted, strict=False):
            lines = list(np.stack([own, teacher], axis=1))
            axes.add_collection(LineCollection(lines, colors=GREY, linewidths=0.3))
            for points, colour, marker, label in (
                (native, GREY, "s", "Native 5x"),
                (teacher, BLUE, "o", "20x mean"),
                (own, ORANGE, "^", "Predicted"),
            ):
                axes.plot(*points.T, marker, color=colour, markersize=3, label=label)
            error = np.square(each["predicted"] - each["teacher"]).mean()
            axes.set(title=name, xlabel=f"MSE {error:#.4g}", xticks=[], yticks=[])
        for axes in squares[len(examples) :]:
            axes.set_axis_off()
        figure.legend(*squares[0].get_legend_handles_labels(), loc="center right")
    return svg.getvalue()


def score_against_error(trials: pd.DataFrame, baseline: float | None, title: str) -> bytes:
    """A row a trial: its `inputs`, their `mse` and its `score`."""
    with figure_of(1, 3.8, right=0.7) as (svg, _, (axes,)):
        for index, (inputs, own) in enumerate(trials.groupby("inputs", sort=False)):
            style = f"C{index % len(_MARKERS)}{_MARKERS[index % len(_MARKERS)]}"
            axes.plot(own["mse"], own["score"], style, markersize=4, alpha=0.5)
            axes.plot(own["mse"].mean(), own["score"].mean(), style, markersize=9, label=inputs)
        if baseline is not None:
            axes.axhline(baseline, color=GREY, linestyle="--", label="Baseline")
        axes.set(xlabel="MSE of the predicted 20x mean", ylabel=title)
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return svg.getvalue()
