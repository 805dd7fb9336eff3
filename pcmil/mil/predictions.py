"""A model's logits for labelled bags, and their scores. Reading them needs no torch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from pcmil.evaluation.calibration import Calibration, calibrate, calibration_metrics
from pcmil.evaluation.metrics import Sampled, Scores, mean_over_contexts
from pcmil.mil.bags import SlideBags
from pcmil.mil.tasks.base import Task

_ABOUT_A_BAG = ["slide_id", "patient", "dataset", "split", "context", "column", "row", "label"]


class Outcomes(NamedTuple):
    """One entry of each for each bag."""

    labels: np.ndarray
    logits: np.ndarray  # (bags, outputs)
    patients: np.ndarray


@dataclass(frozen=True)
class Predictions:
    task: Task
    table: pd.DataFrame  # a row a bag, as in predictions.parquet
    calibration: Mapping[str, Calibration] | None = None  # by context; None during training

    @classmethod
    def of(
        cls, task: Task, slides: Sequence[SlideBags], logits: Sequence[Mapping[str, np.ndarray]]
    ) -> Self:
        rows = [
            (
                slide.slide_id,
                slide.patient,
                slide.dataset,
                slide.split,
                context,
                *at,
                label,
                *values,
            )
            for each, by_context in zip(slides, logits, strict=True)
            for slide in [each.slide]
            for context, bags in each.bags.items()
            for at, label, values in zip(
                bags.regions.tolist(),
                bags.labels.tolist(),
                by_context[context].tolist(),
                strict=True,
            )
        ]
        return cls(task, pd.DataFrame(rows, columns=_ABOUT_A_BAG + _logit_columns(task)))

    def where(self, column: str, value: object) -> Self:
        return replace(self, table=self.table[self.table[column] == value])

    @property
    def metrics(self) -> tuple[str, ...]:
        return self.task.metrics + (() if self.calibration is None else self.task.calibrated)

    @property
    def datasets(self) -> list[str]:
        return sorted(self.table["dataset"].dropna().unique())

    def outcomes(self, context: str) -> Outcomes:
        """The context `patient` joins each patient's slides."""
        rows = self.where("context", "slide" if context == "patient" else context).table
        labels, patients = rows["label"].to_numpy(float), rows["patient"].to_numpy(object)
        outcomes = Outcomes(labels, rows[_logit_columns(self.task)].to_numpy(float), patients)
        return self._by_patient(outcomes) if context == "patient" else outcomes

    def scores(self, patients: bool = True) -> dict[str, Scores]:
        """By context, for their `mean`, and by `patient`; each with its number of `bags`."""
        table = {context: self._scores(context) for context in self.task.contexts}
        bags = sum(scores["bags"] for scores in table.values())
        table["mean"] = mean_over_contexts(table, self.metrics) | {"bags": bags}
        if patients and "patient" not in table:
            table["patient"] = self._scores("patient")
        return table

    def sampled(self, context: str, outcomes: Outcomes, weights: np.ndarray) -> Sampled:
        """Each of `metrics` for a context's outcomes, with each row of (samples, bags) weights."""
        values = self.task.sampled(outcomes.labels, outcomes.logits, weights)
        if self.calibration is not None and self.task.calibrated:
            fitted = self.calibration.get(context)
            values |= calibration_metrics(outcomes.labels, outcomes.logits, weights, fitted)
        return {name: values.get(name, np.full(len(weights), np.nan)) for name in self.metrics}

    def fit_calibration(self) -> dict[str, Calibration]:
        """For each context that has two classes. These must be validation's predictions."""
        contexts = (*self.task.contexts, "patient") if self.task.calibrated else ()
        fits = {context: calibrate(*self.outcomes(context)[:2]) for context in contexts}
        return {context: fit for context, fit in fits.items() if fit}

    def _scores(self, context: str) -> Scores:
        outcomes = self.outcomes(context)
        sampled = self.sampled(context, outcomes, np.ones((1, len(outcomes.labels))))
        return {m: float(values[0]) for m, values in sampled.items()} | {
            "bags": len(outcomes.labels)
        }

    def _by_patient(self, slides: Outcomes) -> Outcomes:
        own = defaultdict(list)
        for index, patient in enumerate(slides.patients):
            own[patient].append(index)
        joined = {
            patient: pair
            for patient, rows in own.items()
            if (pair := self.task.patient(slides.labels[rows], slides.logits[rows]))
        }
        return Outcomes(
            np.array([label for label, _ in joined.values()], float),
            np.array([logits for _, logits in joined.values()]).reshape(-1, self.task.outputs),
            np.array(list(joined), object),
        )


def _logit_columns(task: Task) -> list[str]:
    return ["logit"] if task.outputs == 1 else [f"logit_{i}" for i in range(task.outputs)]
