"""From a sweep's YAML and the user's overrides to its list of trials."""

import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pcmil.errors import SettingsError, listing
from pcmil.mil.backbones.registry import FEATHER
from pcmil.mil.settings import SharedSettings, TrainSettings
from pcmil.mil.tasks.registry import TASKS
from pcmil.settings import Settings, read_yaml, shipped_files
from pcmil.storage import PathLike, location
from pcmil.workflows.search_settings import SearchSettings
from pcmil.workflows.search_space import searched_values

MAX_TRIALS = 10_000


class SweepFile(Settings):
    base: dict[str, Any] = {}
    grid: dict[str, Any] = {}
    trials: list[dict[str, Any]] = []
    search: dict[str, Any] | None = None


@dataclass(frozen=True)
class PlannedTrial:
    settings: TrainSettings
    name: str | None = None


@dataclass(frozen=True)
class Plan:
    trials: list[PlannedTrial]  # of a search, only the settings that it starts from
    search: SearchSettings | None = None
    searches_alpha: bool = False


def find_sweep(sweep: PathLike) -> Path:
    """The file at that path, or else the shipped sweep of that name."""
    path, shipped = location(sweep), shipped_files("sweeps")
    if path.is_file():
        return path
    if Path(str(sweep)).parent in (Path(), Path("sweeps")) and path.stem in shipped:
        return shipped[path.stem]
    raise SettingsError(f"There is no sweep at {path}. Shipped sweeps: {listing(shipped)}.")


def plan_sweep(path: Path | None, overrides: Mapping[str, Any]) -> Plan:
    """An override replaces the axis or setting of its name, and may itself list several values."""
    where = str(path or "train")
    sweep = SweepFile.parse(read_yaml(path) if path else {}, where)
    if sweep.search is None:
        return Plan(_plan_trials(sweep, overrides, where))
    own = {key: value for key, value in overrides.items() if key in SearchSettings.model_fields}
    overrides = {key: value for key, value in overrides.items() if key not in own}
    search = SearchSettings.parse(sweep.search | own, f"{where}, search")
    free = {key: values for key, values in search.settings.items() if key not in overrides}
    search = search.model_copy(update={"settings": free})
    trials = _plan_trials(sweep, overrides, where)
    base = trials[0].settings
    if len(trials) > 1 or base.is_cross_validated:
        raise SettingsError(
            f"{where}: a search takes one value of each setting, and no folds. List values to try "
            "under `search: settings:`, or cross-validate its winner afterwards."
        )
    if base.store_key != base.model_copy(update={"seed": base.seed + 1}).store_key:
        raise SettingsError(
            f"{where}: a search confirms on fresh seeds, and inputs={base.inputs} differs by seed. "
            "Give one of the stores in the distillation's derived/ folder as STORE, and as COHORT "
            "the slides that it holds."
        )
    if search.metric(base) not in (metrics := TASKS[base.task].metrics):
        raise SettingsError(
            f"{where}: `objective` is {search.objective!r}. Choose from {', '.join(metrics)}, "
            "regional or pareto."
        )
    searched_values(search, base)
    return Plan(trials, search, "alpha" not in {*sweep.base, *sweep.grid, *overrides})


def _plan_trials(sweep: SweepFile, overrides: Mapping[str, Any], where: str) -> list[PlannedTrial]:
    axes = {key: _axis(key, values) for key, values in {**sweep.grid, **overrides}.items()}
    rows = sweep.trials or [{}]
    if empty := [key for key, values in axes.items() if not values]:
        raise SettingsError(f"{where}: `{empty[0]}` has no values. List at least one.")
    if both := {key for row in rows for key in row} & sweep.grid.keys():
        raise SettingsError(f"{where}: {listing(both)} is in `grid` and in `trials`. Keep one.")
    count = len(rows) * math.prod(map(len, axes.values()))
    if count > MAX_TRIALS:
        raise SettingsError(
            f"{where} makes {count:,} trials; the limit is {MAX_TRIALS:,}. Split it."
        )
    planned: dict[TrainSettings, PlannedTrial] = {}
    for row, point in itertools.product(rows, itertools.product(*axes.values())):
        own = {key: value for key, value in row.items() if key != "name"}
        values = sweep.base | own | dict(zip(axes, point, strict=True))
        settings = _parsed(values, where)
        name = str(row["name"]) if "name" in row and _holds(own, values, settings) else None
        if settings not in planned or (name and not planned[settings].name):
            planned[settings] = PlannedTrial(settings, name)
    if values.get("backbone_weights") and not any(s.backbone_weights for s in planned):
        raise SettingsError(f"{where}: `backbone_weights` is for backbone={FEATHER} only.")
    shared = SharedSettings.model_fields
    if varied := [key for key in shared if len({getattr(s, key) for s in planned}) > 1]:
        raise SettingsError(
            f"{where} varies {listing(varied)}, which decides the bags that are scored, so its "
            "trials could not be compared. Run a sweep for each value."
        )
    return list(planned.values())


def _holds(own: Mapping[str, Any], values: Mapping[str, Any], settings: TrainSettings) -> bool:
    """A row whose own settings were overridden is no longer what its name says."""
    try:
        return settings == _parsed({**values, **own}, "")
    except SettingsError:  # they do not go with the overrides
        return False


def _parsed(values: Mapping[str, Any], where: str) -> TrainSettings:
    settings = TrainSettings.parse(values, where)
    weights = settings.backbone_weights if settings.backbone == FEATHER else None
    return settings.model_copy(update={"backbone_weights": weights and str(location(weights))})


def _axis(key: str, values: Any) -> list[Any]:
    if key == "grades":
        return [values]
    if isinstance(values, str):
        values = [value.strip() for value in values.strip("[]() ").split(",")]
    if not isinstance(values, list | tuple | range):
        return [values]
    is_one_mix = key == "alpha" and all(re.fullmatch(r"[\d.]+%?", str(value)) for value in values)
    return [values] if is_one_mix and values else list(values)
