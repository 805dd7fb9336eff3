"""The stores that a plan's trials train on, with those of a distillation derived as needed."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from pcmil.cluster.extract_job import update_store
from pcmil.cluster.session import local_device
from pcmil.cohort.cohort import Cohort
from pcmil.cohort.entry import Slide
from pcmil.errors import SettingsError, StoreError
from pcmil.features.store import Store
from pcmil.reports.console import say
from pcmil.workflows.deriving import Catalogue, Source, fill
from pcmil.workflows.distillation_folder import DistillationFolder
from pcmil.workflows.quick_checks import require_files
from pcmil.workflows.sweep_file import Plan


def plain_stores(plan: Plan, default: Store) -> dict[str | None, Store]:
    """Those that are not derived from a distillation's folder."""
    stores = {}
    for settings in {each.settings.store_key: each.settings for each in plan.trials}.values():
        store = Store(settings.features or default)
        if DistillationFolder(store.path).exists:
            continue
        if settings.inputs or settings.tissue != "all":
            raise SettingsError(
                f"`inputs` and `tissue` are for the folder that `pcmil distill` writes, and "
                f"{store.path} is none. Run that first, and give its OUT as the store."
            )
        if store.path != default.path and not store.exists:
            raise StoreError(f"`features` names {store.path}, which is no store. Extract it first.")
        stores[settings.store_key] = store
    return stores


def stores_for(
    plan: Plan,
    cohort: Cohort,
    default: Store,
    session: ExitStack,
    trust_remote_code: bool = False,
    narrow: bool = True,
) -> tuple[Cohort, dict[str | None, Store]]:
    """If `narrow`, the cohort is cut down to the datasets that a distillation left out."""
    plain, slides, derived = plain_stores(plan, default), list(cohort.slides), {}
    by_key = {each.settings.store_key: each.settings for each in plan.trials}
    catalogues: dict[str | None, Catalogue] = {}
    for key, settings in by_key.items():
        if key in plain:
            continue
        if settings.features not in catalogues:
            folder = DistillationFolder(settings.features or default.path)
            record = folder.record()
            catalogues[settings.features] = Catalogue(folder, record, trust_remote_code)
            if narrow:
                slides = record.downstream(slides, settings.is_cross_validated)
        wanted = settings.inputs or "x", settings.tissue, settings.seed
        derived[key] = catalogues[settings.features].derived(*wanted)
    if len(slides) < len(cohort):
        say(f"Using the {len(slides):,} slides of the datasets that distillation left out.")
    sources = {s.store.path: s for each in derived.values() for s in each.sources.values()}
    for source in sources.values():
        update_source(source, slides, session, trust_remote_code)
    fill(list(derived.values()), slides, local_device)
    stores = plain | {key: each.store for key, each in derived.items()}
    return replace(cohort, slides=tuple(slides)), {key: Store(stores[key]) for key in by_key}


def update_source(
    source: Source, slides: Sequence[Slide], session: ExitStack, trust_remote_code: bool
) -> None:
    made_by = source.store, source.recipe, source.weights
    update_store(slides, *made_by, session, require_files, trust_remote_code)
