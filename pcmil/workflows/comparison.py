"""Models side by side against exhaustive outlines, as in the paper's Figure 2."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pcmil.cohort.entry import AnnotationFile, Slide
from pcmil.cohort.patterns import FilePattern
from pcmil.errors import CohortError, StoreError, listing
from pcmil.evaluation.binary import decision_metrics
from pcmil.mil.bags import make_bags, tiles_of
from pcmil.mil.regions import Bags, RegionRule
from pcmil.mil.tasks.binary import Binary
from pcmil.reports.console import progress, warn
from pcmil.reports.maps.names import map_name
from pcmil.reports.maps.slide_map import MapSettings, RegionScores
from pcmil.reports.spreadsheets import write_csv
from pcmil.storage import fingerprint, read_versioned, stamp, write_json
from pcmil.workflows.model_choice import Chosen
from pcmil.workflows.prediction import Request, backdrop_of, slide_map
from pcmil.workflows.results import Results
from pcmil.workflows.run_folder import RunFolder

if TYPE_CHECKING:
    from pcmil.mil.ensemble import SlidePrediction

FORMAT = 1
RECORD_FILE = "comparison.json"
TABLES = ("agreement.csv", "agreement_by_slide.csv")
_COLUMNS = ["context", "cancer", "at_half", "called"]


def slide_only_and_winner(folder: Path, ensemble: bool) -> list[Chosen]:
    """What a run folder compares, when it is given alone. Each is the best on validation."""
    results = Results(RunFolder(folder))
    sides = [[g for g in results.groups if g[0].settings.is_slide_only is s] for s in (True, False)]
    if not all(sides):
        raise StoreError(
            f"{folder} lacks either a slide-only or a regional model. Name the models to compare."
        )
    groups = [max(side, key=results.rank) for side in sides]
    if not ensemble:  # of one fold, so that both learnt from the same patients
        fold = results.winner.settings.fold
        groups = [[trial for trial in g if trial.settings.fold == fold] for g in groups]
    trials = [g if ensemble else [max(g, key=lambda trial: results.rank([trial]))] for g in groups]
    return [Chosen.of([results.folder.trials / trial.id for trial in each]) for each in trials]


def with_outlines(slides: Sequence[Slide], folder: Path | None) -> list[Slide]:
    """Those that have a file of their name in `folder`, or else their own annotations."""
    if folder:
        files = FilePattern(folder, "**/{slide_id}.*", ["slide_id"])
        paths = [files.only_one(files.find({"slide_id": slide.slide_id})) for slide in slides]
        slides = [
            replace(slide, annotations=(AnnotationFile(path),) if path else ())
            for slide, path in zip(slides, paths, strict=True)
        ]
    if not (outlined := [slide for slide in slides if slide.annotations]):
        raise CohortError(
            "None of these slides has outlines. Give --outlines a folder of files named after them."
        )
    if bare := [slide.slide_id for slide in slides if not slide.annotations]:
        warn(f"Left out, since they have no outlines: {listing(bare)}. Outline benign slides too.")
    return outlined


def require_ours(out: Path, slides: Sequence[Slide]) -> None:
    earlier = set(_earlier(out)[0])
    for path in _files(out, [slide.slide_id for slide in slides]):
        if path not in earlier and path.exists():
            raise StoreError(f"{path} would be written over. Choose another folder for --out.")


def compare_models(
    models: Sequence[Chosen],
    requests: Sequence[Request],
    out: Path,
    maps: MapSettings,
    device: Callable[[], str],
) -> pd.DataFrame:
    """Bring a picture of each slide and the two tables up to date, and return agreement.csv."""
    slide_ids = [request.slide.slide_id for request in requests]
    made_from = fingerprint(
        [each.fingerprint for each in models],
        maps.model_dump(),
        [(each.info.model_dump(), repr(each.slide), each.drawn_from()) for each in requests],
    )

    def state() -> str:
        return fingerprint(made_from, stamp([p for p in _files(out, slide_ids) if p.exists()]))

    earlier_files, earlier_state = _earlier(out)
    if earlier_state != state():
        for path in earlier_files:
            path.unlink(missing_ok=True)  # or it would pass for this comparison's
        record = {"format": FORMAT, "slides": slide_ids}
        write_json(out / RECORD_FILE, record)
        _write_files(models, requests, out, maps, device())
        write_json(out / RECORD_FILE, record | {"state": state()})
    return pd.read_csv(BytesIO((out / TABLES[0]).read_bytes()))


def _write_files(
    models: Sequence[Chosen], requests: Sequence[Request], out: Path, maps: MapSettings, device: str
) -> None:
    from pcmil.mil.ensemble import Ensemble
    from pcmil.reports.maps.files import write_comparison

    ensembles = [Ensemble(each.folders, device) for each in models]
    names = [f"{number}: {each.caption}" for number, each in enumerate(models, start=1)]
    rule, rows = ensembles[0].models[0].settings, []
    with progress("Comparing", len(requests), "slides") as advance:
        for request in requests:
            shard = request.store.read(request.slide.slide_id)
            truth, drawn = _truth(request, shard.corners, rule), []
            for name, ensemble in zip(names, ensembles, strict=True):
                scored = slide_map(shard, prediction := ensemble.predict(shard), name)
                own = pd.DataFrame(_calls(truth, scored.regions, prediction), columns=_COLUMNS)
                rows.append(own.assign(model=name, slide_id=request.slide.slide_id))
                shown = own[own["context"] == maps.context]
                drawn.append(
                    (scored, _agreement(shown)["calibrated_agreement"] if len(shown) else None)
                )
            path = out / map_name(request.slide.slide_id, ".png")
            write_comparison(path, drawn, backdrop_of(request.slide, drawn[0][0]), maps)
            advance(1)
    calls = pd.concat(rows)
    if calls.empty:
        raise CohortError("The outlines label no region. Check that they cover the tissue.")
    by_slide, pooled = (
        calls.groupby(keys, sort=False).apply(_agreement).astype({"regions": int}).reset_index()
        for keys in (["slide_id", "context", "model"], ["context", "model"])
    )
    pooled = pooled.sort_values("context", ascending=False, kind="stable", ignore_index=True)
    for name, table in zip(TABLES, (pooled, by_slide), strict=True):
        write_csv(out / name, table)


def _earlier(out: Path) -> tuple[list[Path], str | None]:
    """The files of the comparison that is there, and its state if it finished."""
    if not (out / RECORD_FILE).exists():
        return [], None
    record = read_versioned(out / RECORD_FILE, FORMAT)
    return _files(out, record["slides"]), record.get("state")


def _files(out: Path, slide_ids: Sequence[str]) -> list[Path]:
    return [out / name for name in (*TABLES, *(map_name(each, ".png") for each in slide_ids))]


def _truth(request: Request, corners: np.ndarray, rule: RegionRule) -> dict[str, Bags]:
    try:
        tiles = tiles_of(request.slide, request.info, corners, Binary())
    except CohortError as error:
        raise CohortError(f"{request.slide.slide_id}: {error}") from None
    return make_bags(tiles, rule, Binary()).bags


def _calls(
    truth: Mapping[str, Bags], regions: Mapping[str, RegionScores], prediction: "SlidePrediction"
) -> Iterator[tuple[str, bool, bool, bool]]:
    for context, scores in regions.items():
        logits = prediction.regions[context].values.get("logit")
        at_half = scores.probability >= 0.5 if logits is None else logits >= 0  # as in the paper
        for label, row in zip(
            truth[context].labels, scores.find(truth[context].regions), strict=True
        ):
            yield context, label == 1, at_half[row], scores.called[row]


def _agreement(calls: pd.DataFrame) -> pd.Series:
    cancer, at_half, called = (calls[name].to_numpy(bool) for name in _COLUMNS[1:])
    rates = decision_metrics(cancer, at_half, np.ones((1, len(calls))))
    return pd.Series(
        {
            "regions": len(calls),
            "agreement": (cancer == at_half).mean(),
            "sensitivity": rates["sensitivity"][0],
            "specificity": rates["specificity"][0],
            "calibrated_agreement": (cancer == called).mean(),
        }
    )
