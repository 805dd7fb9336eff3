"""Run the trials that a run folder lacks, then write and mirror its results."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial

from pcmil.cluster.session import local_device, ray_session
from pcmil.cluster.tracking import Mirror
from pcmil.cohort.cohort import Cohort
from pcmil.errors import DiskFullError, IncompleteError
from pcmil.reports.console import complain, progress, say, warn
from pcmil.storage import exclusive, remove_tree
from pcmil.workflows.bag_counts import count_bags, describe_counts
from pcmil.workflows.experiment import Experiment, Stores, prepare
from pcmil.workflows.job import Job
from pcmil.workflows.report import write_report
from pcmil.workflows.results import Results
from pcmil.workflows.run_folder import RunFolder, RunRecord, Trial
from pcmil.workflows.search import Search
from pcmil.workflows.splitting import in_fold
from pcmil.workflows.sweep_file import Plan

OnEnd = Callable[[Trial, str], None]  # with the reason, if it failed
Runner = Callable[[Experiment, Stores, Iterator[Job], int | None, OnEnd], None]

# A search learns only from trials that have ended, so it runs in at least this many waves.
SEARCH_WAVES = 4


def complete_run(
    plan: Plan,
    cohort: Cohort,
    stores: Stores,
    folder: RunFolder,
    runner: Runner,
    track: bool = True,
) -> Results:
    with exclusive(folder.path):
        experiment = prepare(plan.trials[0].settings, cohort, stores, folder)
        run = _Run(experiment, cohort, stores, runner, track)
        try:
            remove_tree(folder.scratch)
            if plan.search:
                _search(run, plan)
            else:
                run.begin(experiment.record(plan.trials))
            run.finish(run.record.compared)
        finally:
            remove_tree(folder.scratch)
        trials = run.record.trials
        folder.forget_interruptions(set(trials) - run.failed)
        if others := len({path.name for path in folder.trials.glob("*")} - {t.id for t in trials}):
            warn(f"{folder.trials} keeps {others} other trials, which these results leave out.")
        if run.failed.issuperset(run.record.compared):
            raise _incomplete(run)
        results = Results(folder)
        results.save()
        if plan.search:
            from pcmil.workflows.advice import advise

            advise(results, experiment, stores)
        if run.mirror:  # a run that is not tracked is not kept, so needs no report
            run.mirror.log_results(results, write_report(results))
    if run.failed:
        raise _incomplete(run)
    return results


def in_this_process(
    experiment: Experiment, stores: Stores, jobs: Iterator[Job], at_once: int | None, on_end: OnEnd
) -> None:
    from pcmil.workflows.trial import build_banks, run_trial

    banks = build_banks(experiment, stores)
    for job in jobs:
        with progress("Training", job.trial.settings.epochs, "epochs") as advance:
            done = 0
            for epoch in run_trial(experiment, banks, job, local_device()):
                advance(epoch.number - done)
                done = epoch.number
        on_end(job.trial, "")


def on_ray_tune(session: ExitStack, gpus_per_trial: float) -> Runner:
    """Ray starts when it is first needed, and stays up until `session` closes."""
    banks = None

    def runner(
        experiment: Experiment, stores: Stores, jobs: Iterator[Job], at_once: int | None, end: OnEnd
    ) -> None:
        nonlocal banks
        if not banks:
            from pcmil.cluster.node_banks import NodeBanks

            banks = NodeBanks(experiment.folder, stores)
            banks.prepare(experiment, session)
        session.enter_context(ray_session())
        from pcmil.cluster.tuning import run_trials

        run_trials(experiment, banks, jobs, at_once, gpus_per_trial, end)

    return runner


class _Run:
    def __init__(
        self, experiment: Experiment, cohort: Cohort, stores: Stores, runner: Runner, track: bool
    ) -> None:
        self.experiment, self._folder = experiment, experiment.folder
        self._cohort, self._stores, self._runner, self._track = cohort, stores, runner, track
        self.mirror: Mirror | None = None
        self.failed: set[Trial] = set()

    def begin(self, record: RunRecord) -> None:
        self.plan(record)
        self._folder.write_splits(self._cohort.slides, self.experiment.folds)
        slides = next(iter(self.experiment.features.values())).slides
        number, fold = next(iter(self.experiment.folds.items()))
        if number is not None:
            say(f"The first of {len(self.experiment.folds)} folds:")
        say(describe_counts(count_bags(in_fold(slides, fold), self.experiment.task)))
        for warning in record.warnings:
            warn(warning)
        for label, reason in record.not_run.items():
            say(f"Not run: {label}. {reason}")
        self.mirror = Mirror(self._folder) if self._track else None

    def plan(self, record: RunRecord) -> None:
        self.record = record
        self._folder.plan(record)

    def finish(self, trials: Sequence[Trial]) -> None:
        todo = [trial for trial in trials if not self._folder.finished(trial)]
        if len(todo) < len(trials):
            say(f"{len(trials) - len(todo)} of {len(trials)} trials are already finished.")
        if todo:
            self.run("Training", len(todo), map(Job, todo))

    def run(
        self,
        title: str,
        count: int,
        jobs: Iterator[Job],
        at_once: int | None = None,
        on_end: Callable[[Trial], None] | None = None,
    ) -> None:
        interrupted = set(self._folder.interrupted.glob("*"))
        disk_full: list[str] = []

        def started(job: Job) -> Job:
            if self._folder.resume_path(job.trial) in interrupted:
                say(f"{self.record.label(job.trial)} was interrupted, and has a saved epoch.")
            remove_tree(self._folder.trials / job.trial.id)
            self.failed.add(job.trial)  # until it is known to have been saved
            return job

        def ended(trial: Trial, failure: str) -> None:
            if self._folder.finished(trial):
                self.failed.discard(trial)
            elif DiskFullError.is_told_by(failure):
                disk_full.append(failure)
            else:
                complain(f"{self.record.label(trial)} failed: {failure}")
            if on_end:
                on_end(trial)
            if log:
                log(self.record, trial)
            advance(1)

        # The progress of a single trial is its epochs.
        with (
            progress(title, 0 if self._runner is in_this_process else count, "trials") as advance,
            self.mirror.in_background() if self.mirror else nullcontext() as log,
        ):
            self._runner(self.experiment, self._stores, map(started, jobs), at_once, ended)
        if disk_full:
            raise DiskFullError(disk_full[0])


def _search(run: _Run, plan: Plan) -> None:
    from pcmil.cluster.proposals import propose

    assert plan.search
    search = Search(plan, run.experiment, partial(propose, plan.search.sampler))
    blank = run.experiment.record([]).model_copy(update={"search": plan.search})

    def record(*finals: Trial) -> RunRecord:
        return blank.model_copy(update={"trials": [*search.trials, *finals]})

    def jobs(job: Job | None) -> Iterator[Job]:
        while job:
            run.plan(record())
            yield job
            job = search.next()

    count, first = search.remaining, search.next()
    run.begin(record() if first else record(*search.finals()))
    if first:
        at_once = max(plan.search.budget // SEARCH_WAVES, 2)
        run.run("Searching", count, jobs(first), at_once, search.ended)
        run.plan(record(*search.finals()))
    if len(search.trials) < plan.search.budget:
        say(f"The search ended after {len(search.trials)} trials: it found no other to try.")


def _incomplete(run: _Run) -> IncompleteError:
    return IncompleteError(
        f"{len(run.failed)} of {len(run.record.trials)} trials failed, for the reasons above. Any "
        "that finished are saved, and running this again repeats only the others."
    )
