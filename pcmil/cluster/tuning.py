"""Run a sweep's trials on Ray Tune. Trials save themselves, so Tune's own state is never needed."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from ray import tune

from pcmil.cluster.session import nodes, worker_device
from pcmil.errors import reason_for
from pcmil.workflows.experiment import Experiment
from pcmil.workflows.run_folder import Trial
from pcmil.workflows.trial import Banks, run_trial

RETRIES_AFTER_A_LOST_WORKER = 2


def run_trials(
    experiment: Experiment,
    banks: Banks,
    trials: Sequence[Trial],
    gpus_per_trial: float,
    on_end: Callable[[Trial, str], None],
) -> None:
    """`on_end` gets each trial on the driver, with the reason if it failed."""
    by_id = {trial.id: trial for trial in trials}

    class Listener(tune.Callback):
        def __reduce__(self) -> tuple[type, tuple[()]]:
            """Tune pickles its callbacks for a restore that we never ask for."""
            return tune.Callback, ()

        def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
            on_end(by_id[trial.config["trial"]], trial.last_result["failure"])

        def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
            on_end(
                by_id[trial.config["trial"]], "Its worker kept dying, perhaps for lack of memory."
            )

    # One thread a trial: parallel trials beat parallel arithmetic, and sums keep one order.
    gpus = gpus_per_trial if any(node.gpus for node in nodes()) else 0
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    tune.Tuner(
        tune.with_resources(
            tune.with_parameters(_train, experiment=experiment, banks=banks, trials=by_id),
            {"cpu": 1, "gpu": gpus},
        ),
        param_space={"trial": tune.grid_search(list(by_id))},
        tune_config=tune.TuneConfig(
            reuse_actors=True, trial_dirname_creator=lambda trial: trial.trial_id
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=str(experiment.folder.scratch),
            verbose=0,
            callbacks=[Listener()],
            failure_config=tune.FailureConfig(max_failures=RETRIES_AFTER_A_LOST_WORKER),
        ),
    ).fit()


def _train(
    config: dict[str, str], experiment: Experiment, banks: Banks, trials: dict[str, Trial]
) -> dict[str, Any]:
    trial = trials[config["trial"]]
    try:
        for _ in run_trial(experiment, banks, trial, worker_device(threads=1)):
            pass
    except Exception as error:  # it would fail in the same way again, so it is not retried
        return {"failure": reason_for(error)}
    return {"failure": ""}
