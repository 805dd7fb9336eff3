"""From 20x features to 5x ones that know more, and to a faster prediction."""

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pcmil.cohort.cohort import Cohort
from pcmil.errors import SettingsError
from pcmil.features.store import Store
from pcmil.storage import PathLike, location
from pcmil.workflows.deriving import Source, coarse_source
from pcmil.workflows.distillation_folder import DistillationFolder
from pcmil.workflows.recipes import ExtractOptions, unchanged_recipe

if TYPE_CHECKING:
    import pandas as pd

# Regional supervision, where there are outlines, since a scout is only ever asked about regions.
SCOUT_MIXES = ("slide-only", "balanced", "20/0/40/40")


def distill(
    cohort: Cohort | PathLike,
    store: Store | PathLike,
    out: PathLike,
    *,
    coarse: Store | PathLike | None = None,
    encoder: str | None = None,
    weights: PathLike | None = None,
    input_px: int | None = None,
    gpus_per_trial: float = 1,
    trust_remote_code: bool = False,
    **settings: Any,
) -> "pd.DataFrame":
    """Embed at 20x and 5x, train the students that `out` lacks, and return reconstruction.csv.

    `out` then serves `sweep` and `train` as a store, of whichever `inputs` they ask for.
    """
    from pcmil.cluster.distill_job import complete_distillation
    from pcmil.cluster.session import require_gpu_share
    from pcmil.workflows.distillation_plan import settings_of
    from pcmil.workflows.distillation_tables import reconstruction

    folder, store = DistillationFolder(out), Store(store)
    chosen = settings_of(settings, folder)
    require_gpu_share(gpus_per_trial)
    given = {"encoder": encoder, "weights": weights, "input_px": input_px}
    options = ExtractOptions.parse(given, "distill")
    teacher = Source(store, *unchanged_recipe(options, store, trust_remote_code))
    coarse = coarse or (folder.exists and folder.record().coarse) or folder.embedded("5x")
    native = coarse_source(teacher.recipe, teacher.weights, Store(coarse))
    if len({folder.path, store.path, native.store.path}) < 3:
        raise SettingsError("The 20x store, the 5x store and OUT must be three folders.")
    slides = Cohort.read(cohort).slides
    complete_distillation(
        slides, teacher, native, folder, chosen, gpus_per_trial, trust_remote_code
    )
    return reconstruction(folder)


def scout(
    model: PathLike,
    cohort: Cohort | PathLike,
    store: Store | PathLike,
    coarse: Store | PathLike,
    *,
    sensitivity: float = 0.98,
    trust_remote_code: bool = False,
    **settings: Any,
) -> "pd.DataFrame":
    """Prepare a run folder's or a folder's model for `predict(..., fast=True)`.

    `coarse` is a 5x store, which is filled as needed, or a distillation's folder. `settings` are
    the 5x model's. Return, for each validation slide, both decisions and the tiles zoomed.
    """
    from pcmil.cluster.session import local_device
    from pcmil.cluster.sweep_stores import plain_stores, stores_for, update_source
    from pcmil.cluster.train_job import complete_run, in_this_process
    from pcmil.mil.bags import require_shards
    from pcmil.mil.regions import RegionRule
    from pcmil.workflows import scouting
    from pcmil.workflows.model_choice import Chosen
    from pcmil.workflows.run_folder import RunFolder
    from pcmil.workflows.sweep_file import plan_sweep

    if not 0.5 <= sensitivity < 1:
        raise SettingsError(f"`sensitivity` is {sensitivity}. Give a share from 0.5 to 0.999.")
    if fixed := settings.keys() & {"task", "folds", "hold_out", "features"}:
        raise SettingsError(f"A scout has its model's task and splits. Leave out {min(fixed)}.")
    chosen, cohort, store = Chosen.of([location(model)]), Cohort.read(cohort), Store(store)
    scouting.require_scoutable(chosen)
    chosen.require_recipe(store.recipe, store.path)
    infos = require_shards(cohort.slides, store)
    slides = scouting.in_the_models_splits(chosen, cohort.slides, infos)
    own = {key: chosen.records[0]["settings"][key] for key in RegionRule.model_fields}
    own |= {"alpha": list(SCOUT_MIXES)} if any(slide.annotations for slide in slides) else {}
    plan, folder = plan_sweep(None, own | settings), RunFolder(location(model) / scouting.FOLDER)
    folder.require_ours()
    cohort, coarse = replace(cohort, slides=tuple(slides)), Store(coarse)
    with ExitStack() as session:
        for each in plain_stores(plan, coarse).values():
            native = coarse_source(chosen.recipe, store.weights_path, each)
            update_source(native, slides, session, trust_remote_code)
        _, stores = stores_for(plan, cohort, coarse, session, trust_remote_code, narrow=False)
    scouting.require_coarse(list(stores.values()), chosen)
    results = complete_run(plan, cohort, stores, folder, in_this_process)
    both = stores[results.winner.settings.store_key], store
    return scouting.fit_scout(chosen, results, both, sensitivity, local_device())
