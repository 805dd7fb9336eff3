"""Optuna's samplers. A study is built afresh for each proposal, so none is ever stored."""

from collections.abc import Iterator, Sequence
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState, create_trial

from pcmil.workflows.search import Observation
from pcmil.workflows.search_space import Point, Space

RANDOM_TRIALS_FIRST = 4
# A model keeps returning to the best trials, and in a small space those have all been run.
TRIES_BEFORE_RANDOM = 10


def propose(name: str, space: Space, seen: Sequence[Observation], seed: int) -> Iterator[Point]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    axes: dict[str, Any] = {key: FloatDistribution(0, 1) for key in space.numbers}
    axes |= {key: CategoricalDistribution(range(len(v))) for key, v in space.choices.items()}
    if name == "tpe" and (counts := [len(each.values) for each in seen if each.values]):
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=RANDOM_TRIALS_FIRST, multivariate=True, constant_liar=True, seed=seed
        )
        study = optuna.create_study(directions=["maximize"] * counts[0], sampler=sampler)
        for each in seen:
            state = TrialState.COMPLETE if each.values else TrialState.RUNNING
            study.add_trial(
                create_trial(params=each.point, distributions=axes, values=each.values, state=state)
            )
        for _ in range(TRIES_BEFORE_RANDOM):
            yield study.ask(axes).params
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    while True:
        yield study.ask(axes).params
