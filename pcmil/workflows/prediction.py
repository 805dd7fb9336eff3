"""Predict one slide from its features, and write all that is said of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pcmil.cohort.annotations.coverage import is_mask, read_annotations
from pcmil.cohort.annotations.outlines import Outlines
from pcmil.cohort.entry import Slide
from pcmil.features.shard import Shard, ShardInfo
from pcmil.features.store import Store
from pcmil.grid import REGION_UM
from pcmil.reports.maps.slide_map import MapSettings, RegionScores, SlideMap
from pcmil.reports.spreadsheets import write_csv
from pcmil.slides.slide import SlideImage, open_slide, slide_on_disk
from pcmil.storage import fingerprint, stamp, writing
from pcmil.workflows.prediction_folder import PredictionFolder, Row, decision_text
from pcmil.workflows.scouting import Scout

if TYPE_CHECKING:
    from pcmil.mil.cascade import Cascade
    from pcmil.mil.ensemble import Ensemble, SlidePrediction
    from pcmil.reports.maps.backdrop import Backdrop


@dataclass(frozen=True)
class Request:
    slide: Slide
    store: Store
    info: ShardInfo
    seen: str
    zoomed: tuple["Request", ...] = ()  # in fast prediction, one for each look at 20x

    def read(self) -> Shard:
        return self.store.read(self.slide.slide_id)

    def drawn_from(self) -> tuple[str, dict[str, str]]:
        """Changes with the slide's file and its annotations."""
        paths = [self.slide.path, *(file.path for file in self.slide.annotations)]
        return stamp([path for path in paths if path and path.exists()]), dict(self.slide.classes)


@dataclass(frozen=True)
class Predictor:
    folder: PredictionFolder
    model: str  # a fingerprint
    caption: str
    maps: MapSettings | None
    scout: Scout | None = None

    def load(self, folders: Sequence[Path], device: str) -> "Ensemble | Cascade":
        from pcmil.mil.ensemble import Ensemble

        return self.scout.cascade(folders, device) if self.scout else Ensemble(folders, device)

    def made_from(self, request: Request) -> tuple[str, str | None]:
        """Fingerprints for the numbers, and for the maps if any are wanted."""
        slide = request.slide
        infos = [each.info.model_dump() for each in (request, *request.zoomed)]
        numbers = fingerprint(self.model, *infos, slide.label, request.seen)
        if not self.maps:
            return numbers, None
        return numbers, fingerprint(self.maps.model_dump(), *request.drawn_from())

    def finished(self, request: Request) -> Row | None:
        return self.folder.finished(request.slide.slide_id, *self.made_from(request))

    def run(self, request: Request, models: "Ensemble | Cascade") -> Row:
        from pcmil.mil.cascade import Cascade

        slide, made_from = request.slide, self.made_from(request)
        self.folder.begin(slide.slide_id, self.model, bool(self.maps))
        shard = request.read()
        if isinstance(models, Cascade):
            shard, prediction = models.predict(shard, [each.read() for each in request.zoomed])
        else:
            prediction = models.predict(shard)
        regions, attention = self.folder.files(slide.slide_id, maps=False)
        write_csv(regions, _region_table(shard, prediction))
        with writing(attention) as file:
            tiles = pd.DataFrame(shard.corners, columns=["x", "y"])
            tiles.assign(attention=prediction.attention).to_parquet(file, index=False)
        if self.maps:
            from pcmil.reports.maps.files import write_maps

            drawn = slide_map(shard, prediction, self.caption)
            write_maps(self.folder.path, drawn, backdrop_of(slide, drawn), self.maps)
        row = {"slide_id": slide.slide_id, **prediction.values, "tiles": shard.info.tiles}
        more = {"unreadable_tiles": shard.info.unreadable_tiles, "label": slide.label}
        row |= {key: value for key, value in (more | {"seen": request.seen}).items() if value}
        self.folder.finish(row, self.model, *made_from)
        return row


def slide_map(shard: Shard, prediction: "SlidePrediction", caption: str) -> SlideMap:
    values, info = prediction.values, shard.info
    regions = {
        context: RegionScores(
            each.cells,
            each.values["probability"],
            each.values["called"],
            None if "threshold" in each.values else each.values["decision"],
            each.values["zoomed_tiles"] > 0 if "zoomed_tiles" in each.values else None,
        )
        for context, each in prediction.regions.items()
        if "probability" in each.values
    }
    return SlideMap(
        *(info.slide.slide_id, info.slide.frame, info.lattice, shard.corners),
        *(prediction.attention, regions, values.get("probability"), decision_text(values)),
        *(values.get("cancer_mm2"), caption),
    )


def backdrop_of(slide: Slide, drawn: SlideMap) -> "Backdrop":
    """With the slide's pixels and outlines, where it has them. Masks are not drawn."""
    with slide_on_disk(slide.path if slide.path and slide.path.exists() else None) as path:
        return _backdrop(slide, drawn, open_slide(path, drawn.frame.mpp) if path else None)


def _backdrop(slide: Slide, drawn: SlideMap, image: SlideImage | None) -> "Backdrop":
    from pcmil.reports.maps.backdrop import make_backdrop

    if not slide.annotations or is_mask(slide.annotations[0].path):
        return make_backdrop(drawn, image)
    outlines = read_annotations(slide.annotations, slide.classes, drawn.frame)
    return make_backdrop(drawn, image, outlines.areas if isinstance(outlines, Outlines) else ())


def _region_table(shard: Shard, prediction: "SlidePrediction") -> pd.DataFrame:
    tables = [pd.DataFrame(columns=["context", "column", "row", "x", "y", "side", "tiles"])]
    for context, each in prediction.regions.items():
        side = REGION_UM[context] / shard.info.slide.mpp
        (column, row), (x, y) = each.cells.T, np.rint(each.cells.T * side).astype(int)
        place = {"context": context, "column": column, "row": row, "x": x, "y": y}
        values = {name: values for name, values in each.values.items() if name != "called"}
        tables.append(pd.DataFrame(place | {"side": round(side), "tiles": each.tiles} | values))
    return pd.concat(tables[1:] or tables)
