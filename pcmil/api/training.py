"""From features to a model and its results."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from pcmil.cluster.extract_job import update_store
from pcmil.cluster.session import require_gpu_share
from pcmil.cluster.visibility import require_shared
from pcmil.cohort.cohort import Cohort
from pcmil.cohort.entry import Slide
from pcmil.cohort.problems import refuse_errors
from pcmil.errors import SettingsError
from pcmil.features.store import Store
from pcmil.storage import PathLike, listings
from pcmil.workflows.quick_checks import missing_files, training_problems
from pcmil.workflows.recipes import ExtractOptions, unchanged_recipe

if TYPE_CHECKING:
    import pandas as pd

    from pcmil.mil.model import Model


def train(
    cohort: Cohort | PathLike, store: Store | PathLike, out: PathLike | None = None, **settings: Any
) -> "Model":
    """Train one model in this process. With `out`, also write a run folder and log to MLflow."""
    from pcmil.cluster.sweep_stores import stores_for
    from pcmil.cluster.train_job import complete_run, in_this_process
    from pcmil.mil.model import Model
    from pcmil.workflows.run_folder import RunFolder
    from pcmil.workflows.sweep_file import plan_sweep

    plan = plan_sweep(None, settings)
    if len(plan.trials) > 1:
        raise SettingsError("`train` takes one value of each setting. For several, use `sweep`.")
    cohort, store = Cohort.read(cohort), Store(store)
    with ExitStack() as stack:
        folder = RunFolder(out or stack.enter_context(tempfile.TemporaryDirectory()))
        folder.require_ours()
        cohort, stores = stores_for(plan, cohort, store, stack)
        complete_run(plan, cohort, stores, folder, in_this_process, track=bool(out))
        return Model.load(folder.best)


def sweep(
    sweep: PathLike,
    cohort: Cohort | PathLike,
    store: Store | PathLike,
    out: PathLike,
    *,
    gpus_per_trial: float = 1,
    trust_remote_code: bool = False,
    **settings: Any,
) -> "pd.DataFrame":
    """Extract what the store lacks, run the sweep's unfinished trials, and return results.csv.

    `settings` are training settings, which replace the sweep's own, and `extract`'s options.
    """
    from pcmil.cluster.sweep_stores import plain_stores, stores_for
    from pcmil.cluster.train_job import complete_run, on_ray_tune
    from pcmil.workflows.run_folder import RunFolder
    from pcmil.workflows.sweep_file import find_sweep, plan_sweep

    given = {key: settings.pop(key, None) for key in ExtractOptions.model_fields}
    plan = plan_sweep(find_sweep(sweep), settings)
    require_gpu_share(gpus_per_trial)
    cohort, store, folder = Cohort.read(cohort), Store(store), RunFolder(out)
    folder.require_ours()
    options, plain = ExtractOptions.parse(given, "sweep"), plain_stores(plan, store)
    if options != ExtractOptions() and all(each.path != store.path for each in plain.values()):
        raise SettingsError(f"The extraction options are for {store.path}, which no trial uses.")

    @listings()
    def foresee(to_embed: Sequence[Slide]) -> None:
        refuse_errors(
            [*missing_files(to_embed), *training_problems(cohort.slides, plan.trials[0].settings)]
        )
        require_shared(session, written=[folder.path])

    with ExitStack() as session:
        for each in plain.values():
            own = options if each.path == store.path else ExtractOptions()
            recipe, path = unchanged_recipe(own, each, trust_remote_code)
            update_store(cohort.slides, each, recipe, path, session, foresee, trust_remote_code)
        compared, stores = stores_for(plan, cohort, store, session, trust_remote_code)
        runner = on_ray_tune(session, gpus_per_trial)
        return complete_run(plan, compared, stores, folder, runner).table


def report(out: PathLike, split: str = "test") -> str:
    """Bring a run folder's report.html up to date, and return its tables of `split` as text."""
    from pcmil.workflows import summary
    from pcmil.workflows.distillation_folder import DistillationFolder
    from pcmil.workflows.report import refresh_report
    from pcmil.workflows.results import Results
    from pcmil.workflows.run_folder import RunFolder

    if split not in ("val", "test"):
        raise SettingsError(f"`split` is {split!r}. Give val or test.")
    if (distilled := DistillationFolder(out)).exists:
        from pcmil.workflows.distillation_report import summary_of

        return summary_of(distilled)
    results = Results(RunFolder(out))
    return summary.text(results, refresh_report(results), split)
