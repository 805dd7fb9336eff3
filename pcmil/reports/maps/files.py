"""Write a slide's maps."""

from collections.abc import Sequence
from pathlib import Path

from pcmil.reports.maps.backdrop import Backdrop
from pcmil.reports.maps.figures import comparison_sheet, slide_sheet
from pcmil.reports.maps.geojson import render_geojson
from pcmil.reports.maps.names import map_name
from pcmil.reports.maps.slide_map import MapSettings, SlideMap
from pcmil.reports.maps.viewer import render_viewer
from pcmil.storage import write_bytes

DEFAULTS = MapSettings()


def write_maps(
    folder: Path, slide_map: SlideMap, backdrop: Backdrop, settings: MapSettings = DEFAULTS
) -> list[Path]:
    """The PNG, the GeoJSON and the page. If one cannot be drawn, none is replaced."""
    contents = {
        ".png": slide_sheet(slide_map, backdrop, settings).png(),
        ".geojson": render_geojson(slide_map, settings.context),
        ".html": render_viewer(slide_map, backdrop, settings),
    }
    paths = [folder / map_name(slide_map.slide_id, suffix) for suffix in contents]
    for path, content in zip(paths, contents.values(), strict=True):
        write_bytes(path, content)
    return paths


def write_comparison(
    path: Path,
    models: Sequence[tuple[SlideMap, float | None]],
    backdrop: Backdrop,
    settings: MapSettings = DEFAULTS,
) -> None:
    """Each model's map of one slide, with its agreement as a fraction, beside the outlines."""
    write_bytes(path, comparison_sheet(models, backdrop, settings).png())
