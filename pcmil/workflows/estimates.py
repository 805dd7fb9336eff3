"""A row's scores and its differences from its baseline, with the noise of patients and of seeds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np

from pcmil.evaluation.bootstrap import Bootstrap, Draws
from pcmil.evaluation.intervals import Interval, difference, interval, seeds_agree
from pcmil.evaluation.selection import scorable
from pcmil.mil.predictions import Predictions
from pcmil.workflows.bag_counts import CANCERS_FOR_S98
from pcmil.workflows.results import Results
from pcmil.workflows.rows import AT_HALF, RECALIBRATED, Row
from pcmil.workflows.run_folder import Trial

Key = tuple[str, str]  # context, metric


@dataclass(frozen=True)
class Estimate:
    interval: Interval  # of the mean over seeds, for other patients
    by_seed: tuple[float, ...]
    is_fragile: bool  # the interval is known to be too narrow
    is_beyond_noise: bool = False  # of a difference on test

    @property
    def seed_sd(self) -> float:
        return float(np.std(self.by_seed, ddof=1)) if len(self.by_seed) > 1 else math.nan


class _Statistic(NamedTuple):
    draws: Draws
    by_seed: dict[int, float]
    cancers: float  # patients, in a typical fold


class Estimates:
    """On test, or on validation where there is no test split. Each row is drawn when first used."""

    def __init__(self, results: Results) -> None:
        self._results, self._bootstrap, task = results, Bootstrap(), results.task
        self._drawn: dict[tuple[tuple[Trial, ...], str | None], dict[Key, _Statistic]] = {}
        has_test = any(each["mean"]["bags"] for each in results.scores(results.tested, "test"))
        self.split = "test" if has_test else "val"
        scores, objective = results.scores(results.winners, self.split), results.objective
        scored = [*task.contexts, *(["patient"] if results.by_patient is not None else [])]
        defined = {c for run in scores for c in scorable([run], scored, objective.metric)}
        self._scored = [c for c in scored if any(run[c]["bags"] for run in scores)]
        # What the winner was chosen on, as far as this split can score it.
        judged = [context for context in objective.contexts if context in defined]
        self.judged = judged or [task.contexts[0]]
        is_all = 1 < len(self.judged) == len(task.contexts)
        self.headline = "mean" if is_all else "+".join(self.judged)
        self._means = {self.headline: self.judged} if len(self.judged) > 1 else {}
        if len(task.contexts) > 1 and set(task.contexts) <= set(self._scored):
            self._means = {"mean": list(task.contexts)} | self._means
        columns = [c for c in self._scored if c in task.contexts] + list(self._means)
        self.columns = columns + [c for c in self._scored if c not in columns and c in defined]

    def predictions(self, trial: Trial) -> Predictions:
        return self._results.predictions(trial).where("split", self.split)

    def score(self, row: Row, key: Key, dataset: str | None = None) -> Estimate:
        own, metric = self._statistic(row, key, dataset), key[1]
        by_seed = tuple(own.by_seed.values())
        return Estimate(interval(own.draws, metric), by_seed, _is_fragile(own, metric))

    def gain(self, row: Row, key: Key, dataset: str | None = None) -> Estimate:
        """The row less its baseline. Seeds are paired where both have them."""
        assert row.baseline
        own, other = (self._statistic(each, key, dataset) for each in (row, row.baseline))
        by_seed = tuple(v - other.by_seed.get(s, other.draws.value) for s, v in own.by_seed.items())
        apart, is_fragile = difference(own.draws, other.draws, key[1]), _is_fragile(own, key[1])
        is_real = apart.excludes_zero and seeds_agree(by_seed) and not is_fragile
        return Estimate(apart, by_seed, is_fragile, is_real and self.split == "test")

    def _statistic(self, row: Row, key: Key, dataset: str | None) -> _Statistic:
        if (row.trials, dataset) not in self._drawn:
            self._drawn[row.trials, dataset] = self._draw(row, dataset)
        context, metric = key
        metric = RECALIBRATED if row.is_recalibrated and metric == AT_HALF else metric
        return self._drawn[row.trials, dataset][context, metric]

    def _draw(self, row: Row, dataset: str | None) -> dict[Key, _Statistic]:
        folds = defaultdict(list)
        for fold in row.folds:
            seeds = [self._draw_trial(trial, dataset) for trial in row.in_fold(fold).trials]
            for key in seeds[0]:
                by_seed = {s: v for each in seeds for s, v in each[key].by_seed.items()}
                draws = Draws.across_seeds([each[key].draws for each in seeds])
                folds[key].append(_Statistic(draws, by_seed, seeds[0][key].cancers))
        drawn = {key: _across_folds(parts) for key, parts in folds.items()}
        for name, contexts in self._means.items():
            for metric in {metric for _, metric in folds}:
                drawn[name, metric] = _mean([drawn[context, metric] for context in contexts])
        return drawn

    def _draw_trial(self, trial: Trial, dataset: str | None) -> dict[Key, _Statistic]:
        predictions, drawn = self.predictions(trial), {}
        if dataset is not None:
            predictions = predictions.where("dataset", dataset)
        for context in self._scored:
            outcomes = predictions.outcomes(context)
            labels, score = outcomes.labels, partial(predictions.sampled, context, outcomes)
            strata = predictions.task.strata(labels) if len(labels) else labels
            cancers = len(set(outcomes.patients[labels == 1]))
            for metric, draws in self._bootstrap.draw(score, outcomes.patients, strata).items():
                by_seed = {trial.settings.seed: draws.value}
                drawn[context, metric] = _Statistic(draws, by_seed, cancers)
        return drawn


def _across_folds(parts: Sequence[_Statistic]) -> _Statistic:
    """A fold that cannot be scored, such as a site with one class, is left out."""
    parts = [part for part in parts if not math.isnan(part.draws.value)] or parts
    draws = Draws.across_folds([part.draws for part in parts])
    return _Statistic(draws, _seed_means(parts), fmean(part.cancers for part in parts))


def _mean(parts: Sequence[_Statistic]) -> _Statistic:
    draws = Draws.across_contexts([part.draws for part in parts])
    return _Statistic(draws, _seed_means(parts), min(part.cancers for part in parts))


def _seed_means(parts: Sequence[_Statistic]) -> dict[int, float]:
    seeds = dict.fromkeys(seed for part in parts for seed in part.by_seed)
    return {s: fmean(part.by_seed[s] for part in parts if s in part.by_seed) for s in seeds}


def _is_fragile(statistic: _Statistic, metric: str) -> bool:
    return metric == "specificity_at_98" and statistic.cancers < CANCERS_FOR_S98
