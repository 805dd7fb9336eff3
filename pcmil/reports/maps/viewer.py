"""One slide's page. Its layers are coloured here, and templates/viewer.js only shows them."""

import io
from typing import Any

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from pcmil.reports.maps import scales
from pcmil.reports.maps.backdrop import MAX_PIXELS, TOP_TILES, Backdrop
from pcmil.reports.maps.geometry import Borders, TileRaster, footprints
from pcmil.reports.maps.names import INDEX
from pcmil.reports.maps.slide_map import MapSettings, SlideMap
from pcmil.reports.pages import data_uri, render_page

# Base64 adds a third to these, and a page should stay under 15 MB.
MAX_BACKDROP_BYTES = 5_000_000
MAX_TILE_BYTES = 150_000
MAX_SIDE_PX = 16_000  # browsers draw no longer picture


def render_viewer(slide_map: SlideMap, backdrop: Backdrop, settings: MapSettings) -> bytes:
    layers, raster = {}, None
    if len(slide_map.corners):
        raster = TileRaster.of(slide_map)
        for layer in (*slide_map.contexts, scales.ATTENTION):
            layers[layer] = _png(scales.layer_image(slide_map, raster, layer))
    if backdrop.from_slide:
        picture = _jpeg(backdrop.pixels, 80, MAX_BACKDROP_BYTES)
    else:
        picture = _png(Image.fromarray(backdrop.pixels[..., 0]))
    keys = {"probability": scales.PROBABILITY_SCALE, "attention": scales.ATTENTION_SCALE}
    return render_page(
        "viewer.html",
        styles=["viewer.css"],
        scripts=["camera.js", "viewer.js"],
        slide=slide_map,
        backdrop=backdrop,
        picture=picture,
        raster=raster,
        layers=layers,
        first_layer=settings.context if slide_map.contexts else scales.ATTENTION,
        keys={name: (s, _png(Image.fromarray(s.palette[None]))) for name, s in keys.items()},
        outlines={name: "".join(map(_path, rings)) for name, rings in backdrop.outlines.items()},
        top_tiles=[_top_tile(slide_map, backdrop, tile) for tile in slide_map.top_tiles(TOP_TILES)],
        threshold=settings.threshold,
        data=_data(slide_map, backdrop, settings),
        scales=scales,
        index=INDEX,
    )


def _data(slide_map: SlideMap, backdrop: Backdrop, settings: MapSettings) -> dict[str, Any]:
    boxes = footprints(slide_map)
    return {
        "mpp": slide_map.frame.mpp,
        "focus": backdrop.focus.tolist(),
        "scan": backdrop.box.tolist(),
        "threshold": settings.threshold,
        "tiles": {
            "side": int((boxes[:, 2:] - boxes[:, :2]).max(initial=0)),
            "x": boxes[:, 0].tolist(),
            "y": boxes[:, 1].tolist(),
            "attention": slide_map.relative_attention.round(2).tolist(),
        },
        "contexts": {context: _context(slide_map, context) for context in slide_map.contexts},
    }


def _context(slide_map: SlideMap, context: str) -> dict[str, Any]:
    scores, borders = slide_map.regions[context], Borders.of(slide_map, context)
    names = np.where(scores.called, "cancer", "benign") if scores.names is None else scores.names
    return {
        "title": scales.context_title(context),
        "ofTile": slide_map.region_of_tiles(context).tolist(),
        "probability": scores.probability.tolist(),
        "text": [
            f"{scales.probability_text(probability)} {name}"
            for probability, name in zip(scores.probability, names, strict=True)
        ],
        "lines": np.rint(borders.lines).astype(int).tolist(),
        "low": borders.low.tolist(),
        "high": borders.high.tolist(),
    }


def _top_tile(slide_map: SlideMap, backdrop: Backdrop, tile: int) -> dict[str, Any]:
    pixels = backdrop.tiles.get(tile)
    return {
        "box": np.append(
            slide_map.corners[tile], slide_map.corners[tile] + slide_map.lattice.pitch
        ),
        "attention": slide_map.relative_attention[tile],
        "picture": None if pixels is None else _jpeg(pixels, 88, MAX_TILE_BYTES, keep_size=True),
    }


def _path(ring: np.ndarray) -> str:
    points = np.rint(ring).astype(int)
    steps = " ".join(map(str, np.diff(points, axis=0).ravel().tolist()))
    return f"M{points[0, 0]} {points[0, 1]}l{steps}z"


def _png(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG")
    return data_uri(file.getvalue(), "image/png")


def _jpeg(pixels: np.ndarray, quality: int, most_bytes: int, keep_size: bool = False) -> str:
    """What does not fit loses resolution, or with `keep_size` quality."""
    size = np.array(pixels.shape[1::-1])
    scale = min(1, (MAX_PIXELS / size.prod()) ** 0.5, MAX_SIDE_PX / size.max())
    while True:
        smaller = cv2.resize(
            pixels, np.ceil(size * scale).astype(int).tolist(), interpolation=cv2.INTER_AREA
        )
        content = simplejpeg.encode_jpeg(smaller, quality, colorsubsampling="420")
        if len(content) <= most_bytes or quality < 20:
            return data_uri(content, "image/jpeg")
        if keep_size:
            quality -= 10
        else:
            scale *= 0.95 * (most_bytes / len(content)) ** 0.5
