"""The public functions. Each imports what it needs, since torch and Ray take seconds to load."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pcmil.cluster.extract_job import update_store
from pcmil.cohort.cohort import Cohort
from pcmil.cohort.entry import Slide
from pcmil.cohort.problems import refuse_errors
from pcmil.errors import MOST_SHOWN, SettingsError, StoreError
from pcmil.features.recipe import Recipe
from pcmil.features.store import Store
from pcmil.reports.console import warn
from pcmil.storage import PathLike, local_path
from pcmil.workflows.quick_checks import missing_files, training_problems
from pcmil.workflows.recipes import ExtractOptions, resolve_recipe

if TYPE_CHECKING:
    import pandas as pd

    from pcmil.mil.model import Model
    from pcmil.workflows.check import Findings
    from pcmil.workflows.sweep_file import Plan


def check(cohort: Cohort | PathLike, slides: bool = True, **settings: Any) -> "Findings":
    """Every problem of a cohort, in one pass. Print the result, or read its `problems`.

    `settings` are training settings, such as `task`, where the defaults are not what you will use.
    """
    from pcmil.mil.settings import TrainSettings
    from pcmil.workflows.check import check_cohort

    return check_cohort(cohort, slides, TrainSettings.parse(settings, "check"))


def extract(
    cohort: Cohort | PathLike,
    store: Store | PathLike,
    encoder: str | None = None,
    *,
    weights: PathLike | None = None,
    mpp: float | None = None,
    input_px: int | None = None,
    min_tissue: float | None = None,
) -> Store:
    """Embed each slide whose shard is missing or stale.

    Options that are left out come from the store, or else from the defaults (`uni2-h`, 0.5 µm/px).
    If any slide fails, the rest finish and then IncompleteError is raised.
    """
    cohort, store = Cohort.read(cohort), Store(store)
    given = {"weights": weights, "mpp": mpp, "input_px": input_px, "min_tissue": min_tissue}
    options = ExtractOptions.parse({"encoder": encoder, **given}, "extract")

    def foresee(_: object) -> None:
        """Features need no labels or outlines, so these can be mended while the slides embed."""
        is_labelled = any(slide.label or slide.annotations for slide in cohort)
        problems = [*cohort.warnings, *(training_problems(cohort.slides) if is_labelled else ())]
        for problem in problems[:MOST_SHOWN]:
            warn(str(problem))

    with ExitStack() as session:
        update_store(cohort.slides, store, *resolve_recipe(options, store), session, foresee)
    return store


def import_features(
    cohort: Cohort | PathLike,
    source: PathLike,
    store: Store | PathLike,
    *,
    encoder: str | None = None,
    units: str | float | None = None,
    tile_px: int | None = None,
    tile_um: float | None = None,
) -> Store:
    """Make a store from other tools' .h5 files. The options say what the files do not."""
    from pcmil.features.foreign import ImportOptions
    from pcmil.workflows.importing import import_slides

    given = {"encoder": encoder, "units": units, "tile_px": tile_px, "tile_um": tile_um}
    options, store = ImportOptions.parse(given, "import"), Store(store)
    import_slides(Cohort.read(cohort).slides, local_path(source), store, options)
    return store


def export_features(store: Store | PathLike, folder: PathLike) -> Path:
    """Write a store in TRIDENT's layout, and return the folder that holds the features."""
    from pcmil.features.export import export_store

    return export_store(Store(store), local_path(folder))


def train(
    cohort: Cohort | PathLike, store: Store | PathLike, out: PathLike | None = None, **settings: Any
) -> "Model":
    """Train one model in this process. With `out`, also write a run folder and log to MLflow."""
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
        stores = _stores(plan, store)
        complete_run(plan, cohort, stores, folder, in_this_process, track=bool(out))
        return Model.load(folder.best)


def sweep(
    sweep: PathLike,
    cohort: Cohort | PathLike,
    store: Store | PathLike,
    out: PathLike,
    *,
    gpus_per_trial: float = 1,
    **settings: Any,
) -> "pd.DataFrame":
    """Extract what the store lacks, run the sweep's unfinished trials, and return results.csv.

    `settings` are training settings, which replace the sweep's own, and `extract`'s options.
    """
    from pcmil.cluster.train_job import complete_run, on_ray_tune
    from pcmil.workflows.run_folder import RunFolder
    from pcmil.workflows.sweep_file import find_sweep, plan_sweep

    given = {key: settings.pop(key, None) for key in ExtractOptions.model_fields}
    plan = plan_sweep(find_sweep(sweep), settings)
    if not 0.01 <= gpus_per_trial <= 1:
        raise SettingsError(f"`gpus_per_trial` is {gpus_per_trial}. Give a share from 0.01 to 1.")
    cohort, store, folder = Cohort.read(cohort), Store(store), RunFolder(out)
    folder.require_ours()
    options, stores = ExtractOptions.parse(given, "sweep"), _stores(plan, store)
    if options != ExtractOptions() and all(each.path != store.path for each in stores.values()):
        raise SettingsError(f"The extraction options are for {store.path}, which no trial uses.")

    def foresee(to_embed: Sequence[Slide]) -> None:
        refuse_errors(
            [*missing_files(to_embed), *training_problems(cohort.slides, plan.trials[0].settings)]
        )

    with ExitStack() as session:
        for each in stores.values():
            own = options if each.path == store.path else ExtractOptions()
            update_store(cohort.slides, each, *_unchanged_recipe(own, each), session, foresee)
        runner = on_ray_tune(session, gpus_per_trial)
        return complete_run(plan, cohort, stores, folder, runner).table


def report(out: PathLike, split: str = "test") -> str:
    """Bring a run folder's report.html up to date, and return its tables of `split` as text."""
    from pcmil.workflows import summary
    from pcmil.workflows.report import refresh_report
    from pcmil.workflows.results import Results
    from pcmil.workflows.run_folder import RunFolder

    if split not in ("val", "test"):
        raise SettingsError(f"`split` is {split!r}. Give val or test.")
    results = Results(RunFolder(out))
    return summary.text(results, refresh_report(results), split)


def _stores(plan: "Plan", default: Store) -> dict[str | None, Store]:
    stores = {name: Store(name or default) for name in (t.settings.features for t in plan.trials)}
    for name, store in stores.items():
        if name and store.path != default.path and not store.exists:
            raise StoreError(f"`features` names {store.path}, which is no store. Extract it first.")
    return stores


def _unchanged_recipe(options: ExtractOptions, store: Store) -> tuple[Recipe, Path | None]:
    recipe, weights = resolve_recipe(options, store)
    if store.slide_ids and store.recipe != recipe:
        raise StoreError(
            f"{store.path} was made differently ({store.recipe.differences(recipe)}). Leave those "
            "options out to use it as it is, or name another store."
        )
    return recipe, weights
