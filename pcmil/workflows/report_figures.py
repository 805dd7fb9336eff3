"""What the report's figures show."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pcmil.evaluation.calibration import Calibration, claims
from pcmil.evaluation.curves import reliability, roc
from pcmil.evaluation.metrics import METRICS
from pcmil.evaluation.objective import pareto_front
from pcmil.evaluation.selection import mean_score
from pcmil.mil.predictions import Predictions
from pcmil.mil.tasks.binary import Binary
from pcmil.reports import charts, distillation_charts
from pcmil.reports.pages import data_uri
from pcmil.reports.tables import SPLIT_NAMES, titled
from pcmil.workflows.estimates import Estimates
from pcmil.workflows.results import Results
from pcmil.workflows.rows import Rows
from pcmil.workflows.run_folder import Trial


class Picture(NamedTuple):
    name: str
    caption: str
    source: str


def pictures(results: Results, rows: Rows, estimates: Estimates) -> dict[str, Picture]:
    drawn = [*_landscape(results, rows, estimates), *_curves(results, rows, estimates)]
    drawn += [*_search(results), *_reconstruction(results, rows, estimates)]
    return {n: Picture(n, caption, data_uri(svg, "image/svg+xml")) for n, caption, svg in drawn}


def _landscape(
    results: Results, rows: Rows, estimates: Estimates
) -> Iterator[tuple[str, str, bytes]]:
    best = results.winner.settings.without_repeats
    groups: Sequence[Sequence[Trial]]
    if results.run.search:
        groups, splits = [[trial] for trial in _searched(results)], ["val"]
        caption = "Each trial of the search, on validation. Crosses were pruned."
    else:
        mix = {"alpha": best.alpha}
        groups = [r.trials for r in rows.trained if r.settings.model_copy(update=mix) == best]
        splits = list(dict.fromkeys(["val", estimates.split]))
        caption = "The settings that differ from the winner in α alone."
    if len({group[0].settings.alpha for group in groups}) < 2:
        return
    panels = {
        SPLIT_NAMES[split].capitalize(): pd.DataFrame(
            {
                "alpha": group[0].settings.alpha,
                "score": _score(results, group, split),
                "pruned": results.records[group[0]].pruned,
                "won": group[0].settings.without_repeats == best,
            }
            for group in groups
        )
        for split in splits
    }
    panels = {name: mixes for name, mixes in panels.items() if np.isfinite(mixes["score"]).all()}
    if panels:
        svg = charts.landscape_chart(panels, titled(results.objective.metric))
        yield "landscape", f"The α landscape. {caption} The ring is the best on validation.", svg


def _search(results: Results) -> Iterator[tuple[str, str, bytes]]:
    if not (searched := _searched(results)):
        return
    records, objective = [results.records[trial] for trial in searched], results.objective
    trials = pd.DataFrame(
        {
            "epochs": np.cumsum([len(record.epochs) for record in records]),
            "annotated": [record.annotated for record in records],
            "score": [_score(results, [trial], "val") for trial in searched],
            "pruned": [record.pruned for record in records],
        }
    )
    standings = [(0, objective.score([run])) for run in results.scores(searched, "val")]
    costs = {"epochs": "Epochs spent", "annotated": "Annotated training slides"}
    for cost, title in costs.items():
        if cost == "epochs" or trials[cost].nunique() > 1:
            leads = trials.index.isin(pareto_front(standings, trials[cost].tolist()))
            ordered = trials.assign(leads=leads).sort_values(cost, kind="stable")
            svg = charts.search_chart(ordered, cost, title, titled(objective.metric))
            yield cost, f"Each trial's validation score against {title.lower()}.", svg


def _reconstruction(
    results: Results, rows: Rows, estimates: Estimates
) -> Iterator[tuple[str, str, bytes]]:
    """Of the rows that differ from the reference in their features alone."""
    errors, usual = results.run.mse, rows.reference.settings
    own = {"inputs": usual.inputs, "features": usual.features}
    trials = pd.DataFrame(
        {
            "inputs": trial.settings.inputs or "derived features",
            "mse": errors[key],
            "score": _score(results, [trial], estimates.split),
        }
        for row in rows.trained
        for trial in row.trials
        if (key := trial.settings.store_key or "") in errors
        and row.settings.model_copy(update=own) == usual
    )
    if len(trials) > 1 and np.isfinite(trials["score"]).all():
        baseline = _score(results, rows.reference.trials, estimates.split)
        title = titled(results.objective.metric, f" on {SPLIT_NAMES[estimates.split]}")
        caption = (
            "Task score against reconstruction error. Small marks are seeds, and large ones their "
            f"means. The baseline is {rows.reference.label}."
        )
        yield (
            "reconstruction",
            caption,
            distillation_charts.score_against_error(trials, baseline, title),
        )


def _curves(results: Results, rows: Rows, estimates: Estimates) -> Iterator[tuple[str, str, bytes]]:
    if not results.task.classes:
        return
    models = [list(map(estimates.predictions, row.trials)) for row in rows.pair]
    contexts = [context for context in results.task.contexts if context in estimates.columns]
    roles = zip(("Winner", "Baseline"), rows.pair, strict=False)
    who = " ".join(f"{role}: {row.label}." for role, row in roles) if len(models) > 1 else ""
    on = f"on {SPLIT_NAMES[estimates.split]}"
    if isinstance(results.task, Binary):
        curves = {c: [list(_rocs(model, c)) for model in models] for c in contexts}
        if curves := {context: each for context, each in curves.items() if all(each)}:
            caption = f"ROC curves {on}, one for each trial. The level line is 98% sensitivity."
            yield "roc", f"{caption} {who}", charts.roc_chart(curves)
    for name, title in (("raw", "As trained"), ("calibrated", "Calibrated on validation")):
        bins = {c: [_bins(model, c, name == "calibrated") for model in models] for c in contexts}
        caption = f"{title}: reliability {on}, trials pooled. Larger marks hold more bags. {who}"
        yield name, caption, charts.reliability_chart(bins)


def _rocs(trials: Sequence[Predictions], context: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for labels, logits, _ in (each.outcomes(context) for each in trials):
        if len(set(labels)) > 1:
            yield roc(labels == 1, logits[:, 0])


def _bins(trials: Sequence[Predictions], context: str, is_calibrated: bool) -> np.ndarray:
    made = []
    for each in trials:
        fitted = (each.calibration or {}).get(context) if is_calibrated else None
        made.append(claims(*each.outcomes(context)[:2], fitted or Calibration()))
    return reliability(*map(np.concatenate, zip(*made, strict=True)))


def _searched(results: Results) -> list[Trial]:
    return [trial for trial in results.records if trial.stage == "search"]


def _score(results: Results, trials: Sequence[Trial], split: str) -> float:
    """The objective, in the units that the tables use."""
    objective = results.objective
    metric = METRICS[objective.metric]
    score = mean_score(results.scores(trials, split), objective.contexts, objective.metric)
    return score * (1 if metric.higher_is_better else -1) * (100 if metric.is_share else 1)
