"""From slides, folders, cohorts and stores, in any mix, to the slides to predict."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pcmil.cohort.cohort import Cohort
from pcmil.cohort.entry import Slide, checked_id, parse_mpp, parse_split, patient_of
from pcmil.cohort.patterns import SLIDE_EXTENSIONS, without_extension
from pcmil.errors import CohortError, listing
from pcmil.features.freshness import fresh_shards
from pcmil.features.shard import ShardInfo, is_shard, read_info
from pcmil.features.store import Store
from pcmil.reports.console import warn
from pcmil.storage import PathLike, listings, location

Input = PathLike | Cohort | Store

# In a folder, these are more often previews than slides, and a DICOM slide is several files.
_ONLY_IF_NAMED = (".jpg", ".jpeg", ".png", ".dcm")


@dataclass(frozen=True)
class Inputs:
    slides: list[Slide]
    stores: list[Store]  # that lend their features to any slide; they are never written
    homes: dict[str, Store]  # of the slides that were given as features, by id

    @property
    def all_stores(self) -> list[Store]:
        return list({store.path: store for store in (*self.stores, *self.homes.values())}.values())

    def stored(self) -> dict[str, tuple[Store, ShardInfo]]:
        """The slides whose features these stores hold."""
        found: dict[str, tuple[Store, ShardInfo]] = {}
        others = [slide for slide in self.slides if slide.slide_id not in self.homes]
        for store in self.stores:
            for name, info in fresh_shards(others, store).items():
                if found.setdefault(name, (store, info))[1].identity != info.identity:
                    raise CohortError(
                        f"{found[name][0].path} and {store.path} hold different slides called "
                        f"{name}. Give one of the two."
                    )
        for name in (slide.slide_id for slide in self.slides if slide.slide_id in self.homes):
            found[name] = self.homes[name], self.homes[name].info(name)
            if found[name][1].slide.zoomed is not None:
                raise CohortError(
                    f"{self.homes[name].path} holds only part of {name}. Give the slide."
                )
        return found


def read_inputs(
    given: Sequence[Input],
    out: Path,
    split: str | None,
    drawn: Mapping[str, str],
    mpp: float | None = None,
) -> Inputs:
    """Beside slides or a cohort, a store only lends its features. Alone, it is all its slides.

    `drawn` has the splits, by slide, that stand where a cohort names none.
    """
    slides: list[Slide] = []
    shards: list[tuple[str, Store]] = []
    whole = []
    for each in given:
        if isinstance(each, Cohort):
            slides += each
            continue
        path = each.path if isinstance(each, Store) else location(each, follow_link=False)
        if not path.exists():
            raise CohortError(f"{path} does not exist. Give slides, a folder, a cohort or a store.")
        if path.is_dir() and Store(path).exists:
            whole.append(Store(path))
        elif path.is_dir():
            slides += map(_slide_at, _slides_in(path, out))
        elif _is_slide(path):
            slides.append(_slide_at(path))
        elif is_shard(path):
            shards.append((read_info(path).slide.slide_id, Store(path.parent)))
        else:
            slides += Cohort.read(path)
    if not slides:
        shards += [(name, store) for store in whole for name in store.slide_ids]
    slides += [_without_file(name) for name, _ in shards]
    if split:
        slides = [s for s in slides if (s.split or drawn.get(s.slide_id)) == parse_split(split)]
    if not slides:
        which = f" that the cohort or the run's split.csv puts in {split}" if split else ""
        raise CohortError(f"There are no slides{which} to predict.")
    if mpp:
        slides = [replace(slide, mpp=slide.mpp or parse_mpp(str(mpp))) for slide in slides]
    slides = list(dict.fromkeys(s for s in slides if s.path)) + [s for s in slides if not s.path]
    _require_distinct(slides)
    return Inputs(slides, whole, dict(shards))


def _is_slide(path: Path) -> bool:
    return path.suffix.lower().removeprefix(".") in SLIDE_EXTENSIONS


@listings()
def _slides_in(folder: Path, out: Path) -> list[Path]:
    files = [
        path
        for path in sorted(folder.rglob("[!.]*"))
        if _is_slide(path) and path.is_file() and not (out != folder and path.is_relative_to(out))
    ]
    slides = [path for path in files if path.suffix.lower() not in _ONLY_IF_NAMED]
    advice = "JPEG, PNG and DICOM files count only if they are named, or listed in a cohort."
    if not slides:
        raise CohortError(f"{folder} holds no slides. {advice}")
    if len(slides) < len(files):
        warn(f"{len(files) - len(slides):,} images in {folder} are left out. {advice}")
    return slides


def _slide_at(path: Path) -> Slide:
    slide_id = checked_id(without_extension(path.name))
    return Slide(slide_id, path, None, patient_of(slide_id))


def _without_file(slide_id: str) -> Slide:
    return Slide(slide_id, None, None, patient_of(slide_id))


def _require_distinct(slides: Sequence[Slide]) -> None:
    alike = defaultdict(list)
    for slide in slides:
        alike[slide.slide_id].append(slide.path or "features")
    for slide_id, sources in alike.items():
        if len(sources) > 1:
            raise CohortError(
                f"Several slides are called {slide_id}: {listing(sources)}. List them in a cohort, "
                "each with its own `slide_id`."
            )
