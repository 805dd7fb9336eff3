"""Predict slides: embed those that have no features, then score and draw those that are stale."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import pandas as pd

from pcmil.cluster.gathering import Embedding, gather_features, gather_for_zooming
from pcmil.cluster.session import local_device, ray_session
from pcmil.cluster.visibility import files_of, require_shared
from pcmil.errors import IncompleteError, counted, listing, reason_for
from pcmil.mil.model_files import RECORD_FILE
from pcmil.reports.console import complain, progress, say, warn
from pcmil.reports.maps.slide_map import MapSettings
from pcmil.storage import exclusive, fingerprint
from pcmil.workflows.model_choice import Chosen
from pcmil.workflows.prediction import Predictor, Request
from pcmil.workflows.prediction_folder import PredictionFolder, Row, as_table, failed_row
from pcmil.workflows.prediction_inputs import Inputs
from pcmil.workflows.scouting import Scout

# Slides that have their features. Up to this many take less time than starting Ray does.
SLIDES_WITHOUT_RAY = 24


def predict_slides(
    chosen: Chosen,
    inputs: Inputs,
    folder: PredictionFolder,
    embedding: Embedding,
    maps: MapSettings | None,
    scout: Scout | None = None,
) -> pd.DataFrame:
    mark, caption = chosen.fingerprint, chosen.caption
    if scout:
        mark, caption = fingerprint(mark, scout.fingerprint), f"{caption}, where 5x is in doubt"
    predictor = Predictor(folder, mark, caption, maps, scout)
    with exclusive(folder.path), ExitStack() as session:
        folder.require_ours(inputs.slides, bool(maps))
        requests, failures = (
            gather_for_zooming(chosen, scout, inputs, embedding, session)
            if scout
            else gather_features(chosen, inputs, embedding, session)
        )
        if contexts := chosen.uncalibrated:
            warn(
                f"Validation lacked a class at {listing(contexts)}, so there nothing is calibrated."
            )
        rows = {r.slide.slide_id: row for r in requests if (row := predictor.finished(r))}
        todo = [request for request in requests if request.slide.slide_id not in rows]
        say(f"{counted(len(todo), 'slide')} to predict with {caption}; {len(rows):,} up to date.")
        with progress("Predicting", len(todo), "slides") as advance:
            for slide_id, row, failure in _predict(predictor, chosen, todo, session):
                if failure:
                    failures[slide_id] = failure
                    complain(f"{slide_id} failed: {failure}")
                rows[slide_id] = row
                advance(1)
        for slide in (slide for slide in inputs.slides if slide.slide_id in failures):
            folder.fail(slide, predictor.model, failures[slide.slide_id])
            rows[slide.slide_id] = failed_row(slide.slide_id, failures[slide.slide_id])
        if others := folder.summarise(predictor.model, caption, bool(maps)):
            warn(f"{folder.path} keeps {others:,} slides of other models, which are not listed.")
    table = as_table(rows[slide.slide_id] for slide in inputs.slides)
    if failures:
        error = IncompleteError.of_slides(failures, len(inputs.slides))
        error.table = table
        raise error
    return table


def _predict(
    predictor: Predictor, chosen: Chosen, requests: Sequence[Request], session: ExitStack
) -> Iterator[tuple[str, Row, str]]:
    if len(requests) > SLIDES_WITHOUT_RAY:
        shards = [each.store.shard_path(each.slide.slide_id) for each in requests]
        drawn = files_of([each.slide for each in requests]) if predictor.maps else []
        records = [folder / RECORD_FILE for folder in chosen.folders]
        for files in (records, shards, drawn):
            require_shared(session, [predictor.folder.path], files, for_gpus=False)
        session.enter_context(ray_session())
        from pcmil.cluster.prediction import predict_on_ray

        yield from predict_on_ray(predictor, chosen.folders, requests)
    elif requests:
        models = predictor.load(chosen.folders, local_device())
        for request in requests:
            try:
                yield request.slide.slide_id, predictor.run(request, models), ""
            except Exception as error:  # whatever it was, the other slides are still wanted
                yield request.slide.slide_id, {}, reason_for(error)
