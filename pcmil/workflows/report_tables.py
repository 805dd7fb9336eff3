"""What the report's tables hold."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from pcmil.evaluation.metrics import METRICS
from pcmil.mil.tasks.binary import Binary
from pcmil.reports.exports import Cell, Line, Table
from pcmil.reports.tables import MISSING, SPLIT_NAMES, shown, signed, titled
from pcmil.workflows.bag_counts import CANCERS_FOR_S98
from pcmil.workflows.estimates import Estimate, Estimates
from pcmil.workflows.results import Results
from pcmil.workflows.rows import AT_HALF, RECALIBRATED, Row, Rows

SHADES = 7  # in report.css, of each of its scales
AT_THRESHOLDS = (RECALIBRATED, "specificity_at_val_98", "sensitivity_at_val_98")
_LIMITS = "In brackets, the 95% interval over patients."
_MARKS = {
    "SD": "SD is over seeds.",
    "*": "* Beyond noise across both patients and seeds, not corrected for multiplicity.",
    "†": "† No resample changed it or a score behind it, so the interval rests on the number of "
    "patients.",
    "‡": f"‡ Under {CANCERS_FOR_S98} cancer patients: the score flatters; its interval may miss.",
}
_Scored = tuple[Sequence[str], Row, Sequence[Estimate]]  # a line's labels, row and cells


class ReportTables:
    def __init__(self, results: Results, rows: Rows, estimates: Estimates) -> None:
        self._results, self._rows, self._estimates = results, rows, estimates
        self._task, self._columns = results.task, estimates.columns
        self._on = f"on {SPLIT_NAMES[estimates.split]}"

    def compared(self, metric: str) -> Iterator[Table]:
        """Every row's scores, then their differences."""
        rows, estimates, keys = self._rows_for(metric), self._estimates, self._keys(metric)
        scores = [([row.label], row, [estimates.score(row, key) for key in keys]) for row in rows]
        lines = self._shaded(scores, metric, is_difference=False) + [
            Line([label], [Cell(why)] * len(keys)) for label, why in self._rows.absent.items()
        ]
        yield self._table(metric, titled(metric, f" {self._on}"), ["Setting"], lines)
        gains = [
            ([row.label, row.baseline.label], row, [estimates.gain(row, key) for key in keys])
            for row in rows
            if row.baseline
        ]
        if gains:
            title = titled(metric, f" {self._on}: paired differences", "points")
            lines = self._shaded(gains, metric, is_difference=True)
            yield self._table(f"{metric}_difference", title, ["Setting", "Minus"], lines)

    def by_dataset(self) -> Iterator[Table]:
        stored = [self._results.records[t].scores_by_dataset for t in self._rows.winner.trials]
        names = sorted({name for each in stored for name in each[self._estimates.split]})
        if len(names) > 1:
            yield self._apart("dataset", [(name, self._rows.winner, name) for name in names])

    def by_fold(self) -> Iterator[Table]:
        winner, held_out = self._rows.winner, self._results.run.held_out
        if len(winner.folds) > 1 and winner.settings.hold_out != "dataset":
            names = {f: ", ".join(held_out[f or 0]) if held_out else str(f) for f in winner.folds}
            yield self._apart("fold", [(n, winner.in_fold(f), None) for f, n in names.items()])

    def calibration(self) -> Iterator[Table]:
        if not self._task.calibrated:
            return
        fitted = [
            "temperature",
            *(["offset", "threshold", "threshold_98"] * isinstance(self._task, Binary)),
        ]
        metrics, lines = ["ece", "calibrated_ece", "brier", "calibrated_brier"], []
        for row in self._rows.pair:
            fits = [self._results.predictions(trial).calibration or {} for trial in row.trials]
            for context in (c for c in self._task.contexts if c in self._columns):
                own = [each[context] for each in fits if context in each]
                cells = [_range([getattr(fit, name) for fit in own]) for name in fitted]
                cells += [_cell(self._estimates.score(row, (context, m)), m) for m in metrics]
                lines.append(Line([row.label, context], cells))
        names = ["Temperature", "Offset", "Threshold", "98% threshold"][: len(fitted)]
        header = ["Setting", "Context", *names, *(METRICS[metric].title for metric in metrics)]
        note = (
            "What was fitted on validation is the mean of the trials, with its range; offsets and "
            "thresholds are logits. For the scores, brackets hold the 95% interval over patients. "
            "ECE is biased upwards on few bags, and so is its interval."
        )
        yield Table("calibration", f"Calibration {self._on}", header, lines, _noted(note, lines))

    def bags(self) -> Iterator[Table]:
        results, task, winner = self._results, self._task, self._rows.winner
        by_fold = {trial.settings.fold: trial for trial in winner.trials}
        predictions, lines = [results.predictions(trial) for trial in by_fold.values()], []
        for split, context in product(SPLIT_NAMES, task.contexts):
            outcomes = [each.where("split", split).outcomes(context) for each in predictions]
            labels, _, patients = map(np.concatenate, zip(*outcomes, strict=True))
            counts = [len(set(patients)), *(tally := task.tally(labels)).values()]
            lines.append(Line([SPLIT_NAMES[split], context], [Cell(f"{n:,}") for n in counts]))
        note = "Bags are summed over folds." if len(by_fold) > 1 else ""
        yield Table("bags", "Bags scored", ["Split", "Context", "Patients", *tally], lines, note)
        contexts, lines = list(results.records[results.winner].mix), []
        for row in self._rows.trained:
            mixes = [results.records[trial].mix for trial in row.trials]
            means = [[fmean(m[c][n] for m in mixes) for n in ("bags", "slides")] for c in contexts]
            lines.append(Line([row.label], [Cell(f"{b:,.0f}", f"{s:,.0f}") for b, s in means]))
        note = "In brackets, the slides that gave them. Means over seeds and folds."
        yield Table("training_bags", "Bags trained on", ["Setting", *contexts], lines, note)

    def long(self) -> dict[str, pd.DataFrame]:
        """intervals.csv and differences.csv."""
        scores, gains = [], []
        for metric in self._task.metrics + self._task.calibrated:
            for row, key in product(self._rows_for(metric), self._keys(metric)):
                about = self._about(row) | {"context": key[0], "metric": metric}
                scores.append(about | _numbers(self._estimates.score(row, key)))
                if row.baseline:
                    gain = self._estimates.gain(row, key)
                    judged = {"baseline": row.baseline.label, "beyond_noise": gain.is_beyond_noise}
                    gains.append(about | _numbers(gain) | judged)
        tables = {"intervals": scores, "differences": gains}
        return {name: pd.DataFrame(rows) for name, rows in tables.items() if rows}

    def _apart(self, what: str, parts: Sequence[tuple[str, Row, str | None]]) -> Table:
        """The winner and its baseline on parts of the split."""
        # Where a part has one class, these two are all that can be scored.
        metrics = [self._results.objective.metric]
        metrics += [m for m in ("sensitivity", "specificity") if m in self._task.metrics]
        lines, estimates = [], self._estimates
        for (name, winner, dataset), metric in product(parts, dict.fromkeys(metrics)):
            keys, baseline = self._keys(metric), winner.baseline
            found = {
                winner.label: [_cell(estimates.score(winner, k, dataset), metric) for k in keys]
            }
            if baseline:
                scores = [estimates.score(baseline, key, dataset) for key in keys]
                gains = [estimates.gain(winner, key, dataset) for key in keys]
                found[baseline.label] = [_cell(each, metric) for each in scores]
                found["difference"] = [_cell(each, metric, is_difference=True) for each in gains]
            lines += [
                Line([name, titled(metric), label], cells)
                for label, cells in found.items()
                if any(cell.value != MISSING for cell in cells)
            ]
        title, labels = f"By {what}, {self._on}", [what.capitalize(), "Metric", "Setting"]
        return self._table(f"by_{what}", title, labels, lines)

    def _shaded(self, scored: Sequence[_Scored], metric: str, is_difference: bool) -> list[Line]:
        sign = 1 if METRICS[metric].higher_is_better else -1
        values = [sign * each.interval.value for *_, own in scored for each in own]
        values = [value for value in values if math.isfinite(value)] or [0]
        # A tenth at least, so that a trifle does not fill the scale.
        span = max(0.1, max(map(abs, values)) if is_difference else max(values) - min(values))

        def cell(estimate: Estimate) -> Cell:
            value = sign * estimate.interval.value
            if not math.isfinite(value):
                return Cell(MISSING)
            depth = abs(value) / span if is_difference else 1 - (max(values) - value) / span
            scale = "worse" if is_difference and value < 0 else "better"
            return _cell(estimate, metric, is_difference, f"{scale}{round(depth * (SHADES - 1))}")

        return [
            Line(
                labels,
                list(map(cell, own)),
                row == self._rows.winner and len(self._rows.trained) > 1,
            )
            for labels, row, own in scored
        ]

    def _table(self, name: str, title: str, labels: list[str], lines: list[Line]) -> Table:
        return Table(name, title, [*labels, *self._columns], lines, _noted(_LIMITS, lines))

    def _rows_for(self, metric: str) -> list[Row]:
        return [row for row in self._rows.shown if metric == AT_HALF or not row.is_recalibrated]

    def _keys(self, metric: str) -> list[tuple[str, str]]:
        return [(context, metric) for context in self._columns]

    def _about(self, row: Row) -> dict[str, Any]:
        keys = dict.fromkeys(["alpha", "backbone", *self._results.run.varied])
        is_one = len({trial.settings.without_repeats for trial in row.trials}) == 1
        settings = {
            key: self._rows.setting(row.settings, key) if is_one else None
            for key in keys
            if key not in ("seed", "fold")
        }
        won = row == self._rows.winner
        return {"setting": row.label, **settings, "winner": won, "split": self._estimates.split}


def _cell(estimate: Estimate, metric: str, is_difference: bool = False, shade: str = "") -> Cell:
    value, low, high, is_flat = estimate.interval
    if math.isnan(value):
        return Cell(MISSING)
    spell, is_flat = signed if is_difference else shown, is_flat and not math.isnan(low)
    marks = "*" * estimate.is_beyond_noise + "†" * is_flat + "‡" * estimate.is_fragile
    limits = "no interval" if math.isnan(low) else f"{spell(low, metric)} to {spell(high, metric)}"
    seeds = "" if math.isnan(estimate.seed_sd) else f"SD {shown(estimate.seed_sd, metric)}"
    return Cell(spell(value, metric) + marks, limits, seeds, shade)


def _range(values: Sequence[float]) -> Cell:
    if not values:
        return Cell(MISSING)
    ends = f"{min(values):.2f} to {max(values):.2f}" if len(values) > 1 else ""
    return Cell(f"{fmean(values):.2f}", ends)


def _noted(note: str, lines: Sequence[Line]) -> str:
    cells = " ".join(str(cell) for line in lines for cell in line.cells)
    return " ".join([note, *(meaning for mark, meaning in _MARKS.items() if mark in cells)])


def _numbers(estimate: Estimate) -> dict[str, Any]:
    value, low, high, is_flat = estimate.interval
    numbers = {"value": value, "low": low, "high": high, "seed_sd": estimate.seed_sd}
    # Rounded, since the last bits of a sum vary with the number of threads.
    return {name: round(float(number), 6) + 0.0 for name, number in numbers.items()} | {
        "seeds": len(estimate.by_seed),
        "flat": is_flat,
        "few_cancers": estimate.is_fragile,
    }
