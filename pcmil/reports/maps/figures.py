"""The PNGs: one slide's maps, and several models against outlines as in the paper's Figure 2."""

from collections.abc import Sequence

from pcmil.cohort.annotations.classes import CLASSES
from pcmil.reports.maps.backdrop import Backdrop
from pcmil.reports.maps.geometry import Borders, TileRaster
from pcmil.reports.maps.scales import (
    ATTENTION,
    ATTENTION_CAVEAT,
    ATTENTION_SCALE,
    PROBABILITY_SCALE,
    context_title,
    findings,
    layer_image,
)
from pcmil.reports.maps.sheet import Panel, Sheet
from pcmil.reports.maps.slide_map import MapSettings, SlideMap

TUMOUR = CLASSES[:1]  # the other outlines would hide a map


def slide_sheet(slide_map: SlideMap, backdrop: Backdrop, settings: MapSettings) -> Sheet:
    panels = [_tissue(backdrop, CLASSES, "" if len(slide_map.corners) else "No tissue was found")]
    if slide_map.contexts:
        panels.append(_regions(slide_map, settings, [f"{context_title(settings.context)} regions"]))
    if len(slide_map.corners):
        panels.append(_attention(slide_map, ["Attention"]))
    facts = {**findings(slide_map), "Model": slide_map.model}
    subtitle = "   ·   ".join(f"{name}: {value}" for name, value in facts.items())
    return _sheet([slide_map], subtitle, backdrop, [[panel] for panel in panels], settings)


def comparison_sheet(
    models: Sequence[tuple[SlideMap, float | None]], backdrop: Backdrop, settings: MapSettings
) -> Sheet:
    """A column for the outlines and one for each model, with regions above and attention below."""
    columns = [[Panel(["Outlines"], outlined=CLASSES, filled=CLASSES), _tissue(backdrop, ())]]
    for slide_map, agreement in models:
        figure = "Agreement n/a" if agreement is None else f"Agreement {agreement:.1%}"
        above = Panel([slide_map.model, figure], remark="No regions were scored")
        below = Panel(["Attention"], remark="No tissue was found")
        columns.append(
            [
                _regions(slide_map, settings, above.title) if slide_map.contexts else above,
                _attention(slide_map, below.title) if len(slide_map.corners) else below,
            ]
        )
    subtitle = f"Each model's {context_title(settings.context)} regions against the outlines"
    return _sheet([slide_map for slide_map, _ in models], subtitle, backdrop, columns, settings)


def _sheet(
    maps: Sequence[SlideMap],
    subtitle: str,
    backdrop: Backdrop,
    columns: Sequence[Sequence[Panel]],
    settings: MapSettings,
) -> Sheet:
    has_regions = any(slide_map.contexts for slide_map in maps)
    has_tiles = any(len(slide_map.corners) for slide_map in maps)
    return Sheet(
        maps[0].slide_id,
        subtitle,
        backdrop,
        maps[0].frame.mpp,
        columns,
        scales=[PROBABILITY_SCALE] * has_regions + [ATTENTION_SCALE] * has_tiles,
        border_key=f"Regions with probability ≥ {settings.threshold:g}" if has_regions else "",
        notes=[ATTENTION_CAVEAT] * has_tiles,
    )


def _tissue(backdrop: Backdrop, outlined: Sequence[str], remark: str = "") -> Panel:
    title = "Tissue" if backdrop.from_slide else "Tiles (no slide image)"
    return Panel([title], outlined=outlined, remark=remark)


def _regions(slide_map: SlideMap, settings: MapSettings, title: Sequence[str]) -> Panel:
    raster = TileRaster.of(slide_map)
    borders = Borders.of(slide_map, settings.context).around(settings.threshold)
    overlay = layer_image(slide_map, raster, settings.context), raster.box
    return Panel(title, overlay, borders, TUMOUR)


def _attention(slide_map: SlideMap, title: Sequence[str]) -> Panel:
    raster = TileRaster.of(slide_map)
    return Panel(title, (layer_image(slide_map, raster, ATTENTION), raster.box), outlined=TUMOUR)
