"""From a cohort to its features."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pcmil.cluster.extract_job import update_store
from pcmil.cohort.cohort import Cohort
from pcmil.errors import MOST_SHOWN
from pcmil.features.encoders import ENCODERS
from pcmil.features.store import Store
from pcmil.reports.console import warn
from pcmil.storage import PathLike, local_path
from pcmil.workflows.quick_checks import training_problems
from pcmil.workflows.recipes import ExtractOptions, resolve_recipe

if TYPE_CHECKING:
    import pandas as pd

    from pcmil.workflows.check import Findings


def check(cohort: Cohort | PathLike, slides: bool = True, **settings: Any) -> "Findings":
    """Every problem of a cohort, in one pass. Print the result, or read its `problems`.

    `settings` are training settings, such as `task`, where the defaults are not what you will use.
    """
    from pcmil.mil.settings import TrainSettings
    from pcmil.workflows.check import check_cohort

    return check_cohort(cohort, slides, TrainSettings.parse(settings, "check"))


def encoders() -> "pd.DataFrame":
    """The encoders that have names, one a row. `extract` also takes timm:NAME and hf:OWNER/NAME."""
    import pandas as pd

    columns = ("width", "million_parameters", "pooling", "gated", "licence", "repository")
    return pd.DataFrame(
        {"name": name} | {key: getattr(encoder, key) for key in columns}
        for name, encoder in ENCODERS.items()
    )


def extract(
    cohort: Cohort | PathLike,
    store: Store | PathLike,
    encoder: str | None = None,
    *,
    weights: PathLike | None = None,
    mpp: float | None = None,
    input_px: int | None = None,
    min_tissue: float | None = None,
    trust_remote_code: bool = False,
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

    recipe, path = resolve_recipe(options, store, trust_remote_code)
    with ExitStack() as session:
        update_store(cohort.slides, store, recipe, path, session, foresee, trust_remote_code)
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

    store = Store(store)
    if store.seen:
        warn("These files will not say which slides they were distilled from. Never test on those.")
    return export_store(store, local_path(folder))
