"""Run a sweep's trials on Ray Tune. Trials save themselves, so Tune's own state is never needed."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from ray import tune

from pcmil.cluster.capacity import nodes, require
from pcmil.cluster.node_banks import NodeBanks
from pcmil.cluster.parcels import Parcel
from pcmil.cluster.session import KEPT_DYING, RETRIES_AFTER_A_LOST_WORKER, worker_device
from pcmil.cluster.visibility import on_cluster
from pcmil.errors import DiskFullError, reason_for
from pcmil.storage import owned_folder
from pcmil.workflows.experiment import Experiment
from pcmil.workflows.job import Job
from pcmil.workflows.run_folder import Trial
from pcmil.workflows.trial import run_trial

WAITING = {"local": 4, "cluster": 200}


def run_trials(
    experiment: Experiment,
    banks: NodeBanks,
    jobs: Iterator[Job],
    at_once: int | None,
    gpus_per_trial: float,
    on_end: Callable[[Trial, str], None],
) -> None:
    """`on_end` gets each trial on the driver, with the reason if it failed.

    With `at_once`, a job is drawn only when it can start, since it depends on those that ended.
    """
    # One thread a trial: parallel trials beat parallel arithmetic, and sums keep one order.
    gpus = gpus_per_trial if any(node.gpus for node in nodes()) else 0
    require("A trial", cpus=1, gpus=gpus)
    slots = sum(min(node.cpus, int(node.gpus / gpus)) if gpus else node.cpus for node in nodes())
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    # Trials that wait are ready for a freed actor, or for a node that nobody foresaw.
    most = (
        min(at_once, slots) if at_once else slots + WAITING["cluster" if on_cluster() else "local"]
    )
    with owned_folder() as unread:
        tune.Tuner(
            tune.with_resources(
                tune.with_parameters(_train, experiment=experiment, banks=banks),
                {"cpu": 1, "gpu": gpus},
            ),
            tune_config=tune.TuneConfig(
                search_alg=_Jobs(experiment, jobs, on_end),
                num_samples=-1,
                max_concurrent_trials=max(most, 1),
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="tune",
                storage_path=str(unread),
                verbose=0,
                stop=_OnAFullDisk(),
            ),
        ).fit()


class _OnAFullDisk(tune.Stopper):
    _is_full = False

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        is_full = DiskFullError.is_told_by(result.get("failure", ""))
        self._is_full |= is_full
        return is_full

    def stop_all(self) -> bool:
        return self._is_full


class _Jobs(tune.search.Searcher):
    """It hands a lost job out again. Tune would not, if the worker was lost while it started."""

    def __init__(
        self, experiment: Experiment, jobs: Iterator[Job], on_end: Callable[[Trial, str], None]
    ) -> None:
        super().__init__()
        self._jobs, self._on_end = jobs, on_end
        self._experiment, self._parcel_of = experiment, cache(Parcel.of)
        self._running: dict[str, tuple[Job, int]] = {}  # with how often each was lost
        self._lost: list[tuple[Job, int]] = []

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        job, losses = self._lost.pop() if self._lost else (next(self._jobs, None), 0)
        if job is None:
            return None if self._running else self.FINISHED
        self._running[trial_id] = job, losses
        weights = self._experiment.pretrained(job.trial.settings)
        return {"job": job, "weights": weights and self._parcel_of(weights)}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        job, losses = self._running.pop(trial_id)
        if error and losses < RETRIES_AFTER_A_LOST_WORKER:
            self._lost.append((job, losses + 1))
        else:
            self._on_end(job.trial, KEPT_DYING if error else result["failure"])

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Tune pickles and saves its searcher, for a restore that we never ask for."""
        return tune.search.Searcher, ()

    def save(self, checkpoint_path: str) -> None:
        raise NotImplementedError


def _train(config: dict[str, Any], experiment: Experiment, banks: NodeBanks) -> dict[str, Any]:
    try:
        job = replace(config["job"], pretrained=config["weights"] and config["weights"].unpack())
        for _ in run_trial(experiment, banks.open(experiment), job, worker_device(threads=1)):
            pass
    except Exception as error:  # it would fail in the same way again, so it is not retried
        return {"failure": reason_for(error)}
    return {"failure": ""}
