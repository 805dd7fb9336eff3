"""How many slides to annotate, and which next."""

import numpy as np
import pandas as pd

from pcmil.evaluation.metrics import METRICS
from pcmil.evaluation.objective import pareto_front
from pcmil.reports.spreadsheets import write_csv
from pcmil.workflows.experiment import Experiment, Stores
from pcmil.workflows.results import Results
from pcmil.workflows.run_folder import CURVE_FILE, NEXT_FILE

CONTEXT = "2mm"
SURE = 0.8  # of the likeliest class


def advise(results: Results, experiment: Experiment, stores: Stores) -> None:
    if len(results.task.contexts) == 1:
        return
    write_csv(results.folder.path / CURVE_FILE, annotation_curve(results))
    # It costs a pass over the slides, and is removed whenever the plan changes.
    if results.is_whole and not (results.folder.path / NEXT_FILE).exists():
        write_csv(results.folder.path / NEXT_FILE, _by_uncertainty(results, experiment, stores))


def annotation_curve(results: Results) -> pd.DataFrame:
    """Each trial of the search, by the number of training slides whose regions it learnt from."""
    trials = [trial for trial in results.records if trial.stage == "search"]
    records, objective = [results.records[trial] for trial in trials], results.objective
    runs = [[scores] for scores in results.scores(trials, "val")]
    front = pareto_front(
        [(0, objective.score(run)) for run in runs], [r.annotated for r in records]
    )
    sign = 1 if METRICS[objective.metric].higher_is_better else -1
    rows = [
        {
            "annotated_slides": record.annotated,
            "alpha": trial.settings.alpha,
            "metric": objective.metric,
            "validation": sign * objective.score(run),
            "best_for_its_cost": index in front,
            "pruned": record.pruned,
            "trial": trial.id,
        }
        for index, (trial, record, run) in enumerate(zip(trials, records, runs, strict=True))
    ]
    return pd.DataFrame(rows).sort_values("annotated_slides", kind="stable")


def _by_uncertainty(results: Results, experiment: Experiment, stores: Stores) -> pd.DataFrame:
    """Training slides without annotations, by the mean entropy of their regions, highest first."""
    from scipy.special import entr

    from pcmil.mil.model import Model

    model, rows = Model.load(results.folder.best), []
    for each in experiment.split(model.settings, "train"):
        if not each.slide.annotations:
            shard = stores[model.settings.store_key].read(each.slide.slide_id)
            regions = model.regions(shard, [CONTEXT])[CONTEXT]
            chances = model.calibration_of(CONTEXT).chances(regions.logits)
            entropy = entr(chances).sum(axis=1) / np.log(chances.shape[1])
            unsure = int((chances.max(axis=1) < SURE).sum())
            # By tissue, so that a sliver at the edge counts for little.
            uncertainty = np.average(entropy, weights=regions.tiles)
            rows.append((each.slide.slide_id, each.slide.label, uncertainty, len(chances), unsure))
    table = pd.DataFrame(rows, columns=["slide_id", "label", "uncertainty", "regions", "unsure"])
    return table.sort_values("uncertainty", ascending=False, kind="stable")
