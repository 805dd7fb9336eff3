"""Lay out panels of one slide at one scale, with a heading, keys and a scale bar."""

import bisect
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.patheffects import withStroke
from PIL import Image

from pcmil.reports.maps.backdrop import Backdrop
from pcmil.reports.maps.lettering import lettered
from pcmil.reports.maps.scales import CLASS_COLOURS, CLASS_DASHES, CLASS_TITLES, Scale
from pcmil.reports.pages import DISCLAIMER

DPI = 150
INK, MUTED, RULE = "#1c2430", "#566070", "#c5ccd6"
OPACITY = 0.7
WIDE = 2.2  # tissue that is this much wider than tall has its panels stacked
# In pixels.
MIN_WIDTH, PANEL, LONG_PANEL, NARROWEST = 1800, 760, 1200, 380
MARGIN, GAP, HEADING, LINE, KEYS = 40, 30, 125, 30, 235


@dataclass(frozen=True)
class Panel:
    title: Sequence[str]  # its lines
    overlay: tuple[Image.Image, np.ndarray] | None = None  # and its box
    borders: np.ndarray | None = None  # (n, 4) lines around confident regions
    outlined: Sequence[str] = ()  # classes
    filled: Sequence[str] = ()
    remark: str = ""  # in place of a map


@dataclass(frozen=True)
class Sheet:
    title: str
    subtitle: str
    backdrop: Backdrop
    mpp: float
    columns: Sequence[Sequence[Panel]]  # which become rows for wide tissue
    scales: Sequence[Scale] = ()
    border_key: str = ""
    notes: Sequence[str] = ()

    def png(self) -> bytes:
        file = io.BytesIO()
        with matplotlib.style.context("default"):  # whatever the user's matplotlibrc says
            canvas = FigureCanvasAgg(self.figure())
            canvas.draw()
        Image.fromarray(np.asarray(canvas.buffer_rgba())[..., :3]).save(
            file, "PNG", compress_level=3, dpi=(DPI, DPI)
        )
        return file.getvalue()

    def figure(self) -> Figure:
        focus = self.backdrop.focus
        size = focus[2:] - focus[:2]
        stacked = size[0] > WIDE * size[1]
        rows = self.columns if stacked else list(zip(*self.columns, strict=True))
        across = len(rows[0])
        fair_width = (MIN_WIDTH - 2 * MARGIN + GAP) // across - GAP
        widest = max(LONG_PANEL if stacked else PANEL, fair_width)
        zoom = min(widest / size[0], (LONG_PANEL if across > 1 else PANEL) / size[1])
        # Glass is added around thin tissue, to leave room for the titles and the scale bar.
        width = round(max(size[0] * zoom, min(fair_width, PANEL), NARROWEST))
        height = round(max(size[1] * zoom, 2 * LINE))
        half = np.array([width, height]) / zoom / 2
        view = np.tile((focus[:2] + focus[2:]) / 2, 2) + np.concatenate([-half, half])

        titles = [LINE * max(len(panel.title) for panel in row) + 10 for row in rows]
        page_width = max(2 * MARGIN + across * (width + GAP) - GAP, MIN_WIDTH)
        page_height = HEADING + sum(titles) + len(rows) * (height + GAP) + KEYS
        page = _Page(page_width, page_height)
        page.write(MARGIN, 55, self.title, size=16)
        page.write(MARGIN, 95, self.subtitle, size=11, color=MUTED)
        tissue, y = _resampled(self.backdrop, view, (width, height)), HEADING
        for row, title_height in zip(rows, titles, strict=True):
            y += title_height
            for column, panel in enumerate(row):
                x = MARGIN + column * (width + GAP)
                for up, line in enumerate(reversed(panel.title)):
                    page.write(x, y - 12 - up * LINE, line, width, size=11)
                self._draw(page.axes(x, y, width, height), panel, tissue, view)
            y += height + GAP
        _scale_bar(page, y, zoom / self.mpp, width)
        self._keys(page, y + 85)
        return page.figure

    def _draw(self, axes: Axes, panel: Panel, tissue: np.ndarray, view: np.ndarray) -> None:
        if panel.overlay or panel.filled:  # so that the stain's colours are not read as scores
            tissue = np.dstack([cv2.cvtColor(tissue, cv2.COLOR_RGB2GRAY)] * 3)
        axes.imshow(tissue, extent=_extent(view), aspect="auto", interpolation="nearest")
        if panel.overlay:
            image, box = panel.overlay
            options: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest"}
            axes.imshow(image.convert("RGBA"), extent=_extent(box), alpha=OPACITY, **options)
        for name, rings in reversed(list(self.backdrop.outlines.items())):
            if name in panel.filled:
                path = Path.make_compound_path(*(Path(ring, closed=True) for ring in rings))
                axes.add_artist(PathPatch(path, color=CLASS_COLOURS[name], alpha=0.45, lw=0))
            if name in panel.outlined:
                axes.add_collection(LineCollection(rings, **_class_style(name)))
        if panel.borders is not None:
            lines = list(panel.borders.reshape(-1, 2, 2))
            for colour, thickness in (("white", 3.2), ("black", 1.6)):
                axes.add_collection(
                    LineCollection(lines, color=colour, lw=thickness, capstyle="projecting")
                )
        axes.text(0.5, 0.5, panel.remark, transform=axes.transAxes, ha="center", va="center")
        axes.set(xlim=view[[0, 2]], ylim=view[[3, 1]], xticks=[], yticks=[])

    def _keys(self, page: "_Page", y: int) -> None:
        x = MARGIN
        for scale in self.scales:
            page.write(x, y - 10, scale.title, size=9.5)
            bar = page.axes(x, y, 470, 20)
            bar.imshow(scale.palette[None], extent=(0, 1, 0, 1), aspect="auto")
            bar.set_xticks(np.linspace(0, 1, len(scale.ticks)), list(scale.ticks), size=9)
            bar.set_yticks([])
            x += 540
        border = Line2D([], [], color="black", lw=1.6, label=self.border_key)
        lines = [border] if self.border_key else []
        lines += [
            Line2D([], [], label=f"{CLASS_TITLES[name]} outline", **_class_style(name))
            for name in self.backdrop.outlines
        ]
        if lines:
            corner = (x / page.width, 1 - (y - 42) / page.height)
            page.figure.legend(
                handles=lines, loc="upper left", bbox_to_anchor=corner, frameon=False, fontsize=9.5
            )
        notes = " ".join([*self.notes, DISCLAIMER])
        page.write(MARGIN, page.height - 25, notes, size=8.5, color=MUTED)


class _Page:
    """A figure that is measured in pixels from its top left."""

    def __init__(self, width: int, height: int) -> None:
        self.width, self.height = width, height
        self.figure = Figure(((width + 0.01) / DPI, (height + 0.01) / DPI), DPI, facecolor="white")
        FigureCanvasAgg(self.figure)

    def axes(self, x: float, y: float, width: float, height: float) -> Axes:
        bottom = 1 - (y + height) / self.height
        axes = self.figure.add_axes(
            (x / self.width, bottom, width / self.width, height / self.height)
        )
        axes.spines[:].set_color(RULE)
        return axes

    def write(self, x: float, y: float, text: str, room: float = 0, **style: Any) -> None:
        """One line, as it is. If there is no room for it all, its start and end are kept."""
        text, families = lettered(text)
        style.setdefault("color", INK)
        style.update(family=families, parse_math=False)
        label = self.figure.text(x / self.width, 1 - y / self.height, text, **style)
        room = room or self.width - x - MARGIN

        def width_keeping(count: int) -> float:
            label.set_text(f"{text[: count - count // 4]}…{text[len(text) - count // 4 :]}")
            return label.get_window_extent().width

        if label.get_window_extent().width > room:
            width_keeping(bisect.bisect(range(1, len(text)), room, key=width_keeping))


def _scale_bar(page: _Page, y: int, px_per_um: float, room: int) -> None:
    longest = min(room / 3, 300) / px_per_um
    unit = 10 ** math.floor(math.log10(longest))
    length = unit * max(step for step in (1, 2, 5) if unit * step <= longest)
    bar = page.axes(MARGIN, y - 8, length * px_per_um, 8)
    bar.set(facecolor=INK, xticks=[], yticks=[], label="scale bar")
    bar.spines[:].set_visible(False)
    text = f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"
    page.write(MARGIN + length * px_per_um + 12, y + 3, text, size=10)


def _resampled(backdrop: Backdrop, view: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The backdrop as a panel shows it. Matplotlib would take seconds over a large one."""
    wanted = size[0] / (view[2] - view[0])
    span, pixels = backdrop.box[2:] - backdrop.box[:2], backdrop.pixels
    if span[0] * wanted < pixels.shape[1]:
        smaller = np.ceil(span * wanted).astype(int).tolist()
        pixels = cv2.resize(pixels, smaller, interpolation=cv2.INTER_AREA)
    stretch = span * wanted / pixels.shape[1::-1]
    shift = (backdrop.box[:2] - view[:2]) * wanted + (stretch - 1) / 2  # of pixels' centres
    method = cv2.INTER_LINEAR if backdrop.from_slide else cv2.INTER_NEAREST
    matrix = np.column_stack([np.diag(stretch), shift])
    return cv2.warpAffine(pixels, matrix, size, flags=method, borderValue=(255, 255, 255))


def _extent(box: np.ndarray) -> tuple[float, float, float, float]:
    return box[0], box[2], box[3], box[1]


def _class_style(name: str) -> dict[str, Any]:
    return {
        "color": CLASS_COLOURS[name],
        "linewidth": 1.1,
        "linestyle": (0, CLASS_DASHES[name]) if CLASS_DASHES[name] else "solid",
        "path_effects": [withStroke(linewidth=2.1, foreground=INK)],
    }
