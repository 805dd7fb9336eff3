"""Run the trials that a run folder lacks, then write and mirror its results."""

import shutil
from collections.abc import Callable, Sequence

from pcmil.cluster.session import ray_session
from pcmil.cluster.tracking import Mirror
from pcmil.cohort.cohort import Cohort
from pcmil.errors import IncompleteError
from pcmil.reports.console import complain, progress, say, warn
from pcmil.storage import exclusive
from pcmil.workflows.bag_counts import count_bags, describe_counts
from pcmil.workflows.experiment import Experiment, Stores, prepare
from pcmil.workflows.results import Results
from pcmil.workflows.run_folder import RunFolder, RunRecord, Trial
from pcmil.workflows.splitting import in_fold
from pcmil.workflows.sweep_file import PlannedTrial
from pcmil.workflows.trial import Banks, build_banks, run_trial

Runner = Callable[[Experiment, Banks, Sequence[Trial], Callable[[Trial], None]], None]


def complete_run(
    planned: Sequence[PlannedTrial],
    cohort: Cohort,
    stores: Stores,
    folder: RunFolder,
    runner: Runner,
    track: bool = True,
) -> Results:
    with exclusive(folder.path):
        experiment = prepare(planned[0].settings, cohort, stores, folder)
        record = experiment.record(planned)
        trials = record.trials
        folder.begin(record, cohort.slides, experiment.folds)
        _announce(experiment, record)
        todo = [trial for trial in trials if not folder.finished(trial)]
        if len(todo) < len(trials):
            say(f"{len(trials) - len(todo)} of {len(trials)} trials are already finished.")
        if others := len({path.name for path in folder.trials.glob("*")} - {t.id for t in trials}):
            warn(f"{folder.trials} keeps {others} other trials, which these results leave out.")
        mirror = Mirror(folder) if track else None
        try:
            shutil.rmtree(folder.scratch, ignore_errors=True)
            for trial in todo:
                shutil.rmtree(folder.trials / trial.id, ignore_errors=True)
            if todo:
                on_end = mirror.log_trial if mirror else lambda _: None
                runner(experiment, build_banks(experiment, stores), todo, on_end)
        finally:
            shutil.rmtree(folder.scratch, ignore_errors=True)
        failed = sum(not folder.finished(trial) for trial in todo)
        if failed < len(trials):
            results = Results(folder)
            results.save()
            if mirror:
                mirror.log_results(results)
    if failed:
        raise IncompleteError(
            f"{failed} of {len(trials)} trials failed, for the reasons above. Any that finished "
            "are saved, and running this again repeats only the others."
        )
    return results


def _announce(experiment: Experiment, record: RunRecord) -> None:
    slides = next(iter(experiment.features.values())).slides
    number, fold = next(iter(experiment.folds.items()))
    if number is not None:
        say(f"Fold {number} of {len(experiment.folds)}:")
    say(describe_counts(count_bags(in_fold(slides, fold), experiment.task)))
    for warning in record.warnings:
        warn(warning)
    for label, reason in record.not_run.items():
        say(f"Not run: {label}. {reason}")


def in_this_process(
    experiment: Experiment,
    banks: Banks,
    trials: Sequence[Trial],
    on_end: Callable[[Trial], None],
) -> None:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    for trial in trials:
        with progress("Training", trial.settings.epochs, "epochs") as advance:
            for _ in run_trial(experiment, banks, trial, device):
                advance(1)
        on_end(trial)


def on_ray_tune(
    experiment: Experiment,
    banks: Banks,
    trials: Sequence[Trial],
    on_end: Callable[[Trial], None],
    gpus_per_trial: float,
) -> None:
    with ray_session(), progress("Training", len(trials), "trials") as advance:
        from pcmil.cluster.tuning import run_trials

        def ended(trial: Trial, failure: str) -> None:
            if failure:
                complain(f"{experiment.folder.record().label(trial)} failed: {failure}")
            on_end(trial)
            advance(1)

        run_trials(experiment, banks, trials, gpus_per_trial, ended)
