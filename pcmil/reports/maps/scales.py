"""Colours and wording that the figures and pages share. No scale adapts to a slide."""

from collections.abc import Mapping
from dataclasses import dataclass

import matplotlib
import numpy as np
from PIL import Image

from pcmil.reports.maps.geometry import TileRaster
from pcmil.reports.maps.slide_map import SlideMap

LEVELS = 255  # which leaves one value of a byte for glass
ATTENTION = "attention"
CLASS_TITLES = {"tumor": "Tumour", "normal": "Normal", "stroma": "Stroma"}
CLASS_COLOURS = {"tumor": "#ffe600", "normal": "#56d4ff", "stroma": "#ffffff"}
CLASS_DASHES = {"tumor": (), "normal": (4, 2), "stroma": (1, 2)}


@dataclass(frozen=True)
class Scale:
    title: str
    colormap: str  # ColorBrewer's, and safe for colour-blind readers
    ticks: Mapping[str, float]  # evenly spaced, from one end to the other
    logarithmic: bool = False
    start: float = 0  # how far into the colour map it begins; its middle stays where it is

    @property
    def palette(self) -> np.ndarray:
        places = np.interp(np.linspace(0, 2, LEVELS), (0, 1, 2), (self.start, 0.5, 1))
        return matplotlib.colormaps[self.colormap](places, bytes=True)[:, :3]

    def levels(self, values: np.ndarray) -> np.ndarray:
        low, *_, high = self.ticks.values()
        values = values.clip(low, high)
        if self.logarithmic:
            values, low, high = np.log(values), np.log(low), np.log(high)
        return np.rint((values - low) / (high - low) * (LEVELS - 1)).astype(np.uint8)


PROBABILITY_SCALE = Scale(
    "Probability of cancer",
    "RdYlBu_r",
    {"0": 0, "0.25": 0.25, "0.5": 0.5, "0.75": 0.75, "1": 1},
    start=0.2,  # dark blue would look like dense nuclei, and benign tissue should look quiet
)
ATTENTION_SCALE = Scale(
    "Attention, relative to the slide's average tile",
    "Greens",
    {"≤ ¼": 0.25, "1": 1, "4": 4, "≥ 16": 16},
    logarithmic=True,
)
ATTENTION_CAVEAT = "Attention shows where the model looked. It is not a probability of cancer."


def layer_image(slide_map: SlideMap, raster: TileRaster, layer: str) -> Image.Image:
    """A context's probabilities, or attention, over the tiles. Glass is transparent."""
    if layer == ATTENTION:
        scale, values = ATTENTION_SCALE, slide_map.relative_attention
    else:
        scale = PROBABILITY_SCALE
        values = slide_map.regions[layer].probability[slide_map.region_of_tiles(layer)]
    image = Image.fromarray(raster.painted(scale.levels(values), LEVELS))
    image.putpalette(scale.palette.tobytes() + b"\xff\xff\xff")
    image.info["transparency"] = LEVELS
    return image


def context_title(context: str) -> str:
    return context.replace("mm", " mm")


def probability_text(probability: float) -> str:
    """Never 0 or 1, since a model is never certain."""
    text = f"{probability:.3f}"
    return {"0.000": "< 0.001", "1.000": "> 0.999"}.get(text, text)


def findings(slide_map: SlideMap) -> dict[str, str]:
    found = {"Prediction": slide_map.decision}
    if slide_map.probability is not None:
        found["Probability"] = probability_text(slide_map.probability)
    if slide_map.cancer_mm2 is not None:
        found["Predicted cancer area"] = f"{slide_map.cancer_mm2:,.2f} mm²"
    return found
