"""What a search may try, as points: a few numbers from 0 to 1, and choices by their index."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pcmil.errors import SettingsError, listing
from pcmil.grid import CONTEXTS
from pcmil.mil.alpha import PRESETS, SLIDE_ONLY
from pcmil.mil.settings import SharedSettings, TrainSettings
from pcmil.workflows.search_settings import SearchSettings

Point = dict[str, float]

_NOT_SEARCHED = {*SharedSettings.model_fields, "alpha", "seed", "fold", "features", "inputs"}
_NOT_SEARCHED |= {"backbone_weights", "select_on"}


class Mixes:
    """Every α in whole percent within the bounds, each once.

    The regional share is drawn first, since it is the cost, and then shared out.
    """

    axes = ("slide", "1mm", "2mm")

    def __init__(self, search: SearchSettings, reach: Mapping[str, int]) -> None:
        """`reach` is the percent of training slides that have a bag, by context and in `any`."""
        self._bounds = {context: search.bounds_of(context) for context in CONTEXTS}
        for context in CONTEXTS[1:]:
            low, high = self._bounds[context]
            self._bounds[context] = low, min(high, reach[context])
        low, high = self._bounds["slide"]
        self._bounds["slide"] = max(low, 100 - reach["any"]), high
        least, most = self._range("slide", {})
        if least > most or any(low > high for low, high in self._bounds.values()):
            have = ", ".join(f"{reach[context]}% at {context}" for context in CONTEXTS[1:])
            raise SettingsError(
                f"No mix within `bounds` can be reached: the training slides with bags are {have}. "
                "Widen the bounds, or annotate more slides."
            )

    def alpha_at(self, point: Point) -> str:
        shares: dict[str, int] = {}
        for context in self.axes:
            low, high = self._range(context, shares)
            shares[context] = min(low + math.floor(point[context] * (high - low + 1)), high)
        shares["4mm"] = 100 - sum(shares.values())
        return "/".join(str(shares[context]) for context in CONTEXTS)

    def point_of(self, alpha: str) -> Point | None:
        """None for a mix that is out of bounds."""
        wanted = dict(zip(CONTEXTS, map(float, alpha.split("/")), strict=True))
        shares: dict[str, int] = {}
        point = {}
        for context in self.axes:
            low, high = self._range(context, shares)
            if not low <= wanted[context] <= high:
                return None
            shares[context] = round(wanted[context])
            point[context] = (shares[context] - low + 0.5) / (high - low + 1)
        return point

    def _range(self, context: str, settled: Mapping[str, int]) -> tuple[int, int]:
        """What leaves the contexts after it a way to make up the rest."""
        left = 100 - sum(settled.values())
        later = [self._bounds[c] for c in CONTEXTS if c != context and c not in settled]
        low, high = self._bounds[context]
        least, most = (sum(bound[side] for bound in later) for side in (0, 1))
        return max(low, left - most), min(high, left - least)


class Space:
    def __init__(self, search: SearchSettings, base: TrainSettings, mixes: Mixes | None) -> None:
        self._base, self._mixes = base, mixes
        self.choices, self._ranges = searched_values(search, base)
        self.numbers = [*(mixes.axes if mixes else ()), *self._ranges]

    def settings_at(self, point: Point) -> TrainSettings:
        values = {key: options[int(point[key])] for key, options in self.choices.items()}
        for key, (low, high) in self._ranges.items():
            ratio = high / low if _is_logarithmic(low, high) else 0
            value = low * ratio ** point[key] if ratio else low + (high - low) * point[key]
            value = round(value) if isinstance(low, int) else float(f"{value:.2g}")
            values[key] = min(max(value, low), high)
        if self._mixes:
            values["alpha"] = self._mixes.alpha_at(point)
        return TrainSettings.parse(self._base.model_dump() | values, "search")

    def point_of(self, settings: TrainSettings) -> Point | None:
        """The nearest point, or None if α is out of bounds."""
        point = self._mixes.point_of(settings.alpha) if self._mixes else {}
        if point is None or not (self._mixes or settings.alpha == self._base.alpha):
            return None
        for key, options in self.choices.items():
            value = getattr(settings, key)
            point[key] = options.index(value) if value in options else 0
        for key, (low, high) in self._ranges.items():
            value = min(max(getattr(settings, key) or low, low), high)
            scale = math.log if _is_logarithmic(low, high) else float
            point[key] = (scale(value) - scale(low)) / (scale(high) - scale(low))
        return point

    def presets(self) -> list[TrainSettings]:
        """The paper's mixes that lie within the bounds, with the base's other settings."""
        alphas = PRESETS.values() if self._mixes else [self._base.alpha]
        points = (self.point_of(self._base.model_copy(update={"alpha": a})) for a in alphas)
        return [self.settings_at(point) for point in points if point is not None]

    @property
    def baseline(self) -> TrainSettings:
        return self._base.model_copy(update={"alpha": SLIDE_ONLY})


def searched_values(
    search: SearchSettings, base: TrainSettings
) -> tuple[dict[str, list[Any]], dict[str, tuple[float, float]]]:
    """The checked choices and ranges of `search.settings`."""
    if fixed := search.settings.keys() & _NOT_SEARCHED:
        raise SettingsError(
            f"search: {listing(fixed)} cannot be under `settings`. Put it in `base`."
        )
    choices, ranges = {}, {}

    def checked(key: str, values: Sequence[Any]) -> list[Any]:
        parsed = (TrainSettings.parse(base.model_dump() | {key: v}, "search") for v in values)
        return list(dict.fromkeys(getattr(each, key) for each in parsed))

    for key, given in search.settings.items():
        if isinstance(given, list) and given:
            choices[key] = checked(key, given)
            continue
        is_range = isinstance(given, dict) and given.keys() == {"min", "max"}
        ends = checked(key, [dict(given)["min"], dict(given)["max"]]) if is_range else []
        if (
            len(ends) != 2
            or any(type(end) not in (int, float) for end in ends)
            or ends[0] > ends[1]
        ):
            raise SettingsError(
                f"search: give `{key}` a list of choices, or a range such as {{min: 1, max: 9}}."
            )
        ranges[key] = ends[0], ends[1]
    return choices, ranges


def _is_logarithmic(low: float, high: float) -> bool:
    return 0 < 10 * low <= high
