"""Bring other tools' feature files into a store, one shard a slide."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from pcmil.cohort.entry import Slide
from pcmil.cohort.patterns import without_extension
from pcmil.errors import IncompleteError, PcmilError, SlideError, StoreError, counted, listing
from pcmil.features.foreign import ImportOptions, Layout, read_arrays, read_layout
from pcmil.features.freshness import content_hash
from pcmil.features.recipe import Recipe
from pcmil.features.shard import Shard, SlideSource
from pcmil.features.store import Store
from pcmil.grid import Frame
from pcmil.reports.console import progress, say, warn
from pcmil.slides.slide import open_slide, slide_on_disk
from pcmil.storage import exclusive, file_name

NOTABLE_SIZE_ERROR = 0.15
MAX_TILES_IN_ONE_PLACE = 2


@dataclass(frozen=True)
class _Found:
    slide: Slide
    path: Path
    frame: Frame
    layout: Layout


def import_slides(
    slides: Sequence[Slide], source: Path, store: Store, options: ImportOptions
) -> None:
    """If any slide fails, the rest finish and then IncompleteError is raised."""
    files, found, failed = _index(source), [], {}
    for slide in slides:
        try:
            found.append(_find(slide, source, files, options))
        except PcmilError as error:
            failed[slide.slide_id] = str(error)
    claims = Counter(
        path for path, _ in {(f.path, f.slide.path or f.slide.slide_id) for f in found}
    )
    for each in (each for each in found if claims[each.path] > 1):
        failed[each.slide.slide_id] = f"{each.path} fits other slides too. Name their files apart."
    found, written = [each for each in found if claims[each.path] == 1], 0
    if found:
        recipe = _recipe(found, store)
        with exclusive(store.path), progress("Importing", len(found), "slides") as advance:
            store.adopt(recipe, None)
            for each in found:
                try:
                    written += _import(each, store)
                except PcmilError as error:
                    failed[each.slide.slide_id] = str(error)
                advance(1)
        errors = {f.slide.slide_id: abs(f.layout.tile_um / recipe.tile_um - 1) for f in found}
        if odd := [
            name for name, e in errors.items() if e > NOTABLE_SIZE_ERROR and name not in failed
        ]:
            warn(f"Tiles of {listing(odd)} are far from the store's {recipe.tile_um:.0f} µm.")
    kept = len(slides) - written - len(failed)
    imported = counted(written, "slide")
    say(f"{store.path}: {imported} imported, {kept:,} up to date, {len(failed):,} failed.")
    if failed:
        raise IncompleteError.of_slides(failed, len(slides))


def _index(source: Path) -> dict[str, list[Path]]:
    if not source.exists():
        raise StoreError(f"{source} does not exist. Give the folder that holds the .h5 files.")
    files = defaultdict(list)
    for path in [source] if source.is_file() else sorted(source.rglob("*.h5")):
        if not path.parent.name.startswith("slide_features_"):
            files[path.stem].append(path)
    if not files or source.suffix == ".pt":
        raise StoreError(
            f"There is no .h5 file in {source}. Files ending in .pt hold no coordinates, so they "
            "cannot make regions: give the folder of .h5 files."
        )
    return files


def _find(
    slide: Slide, source: Path, files: dict[str, list[Path]], options: ImportOptions
) -> _Found:
    # These tools name features after the slide's file, and `export` after its id.
    names = [slide.path.stem] if slide.path else []
    names += [slide.slide_id, without_extension(slide.slide_id), file_name(slide.slide_id)]
    paths = [path for name in dict.fromkeys(names) for path in files.get(name, [])]
    patches = [path for path in paths if path.parent.name == "patches"]
    features = [path for path in paths if path not in patches] or patches
    if not features:
        raise StoreError(f"There is no {names[0]}.h5 in {source}.")
    if len(features) > 1:
        raise StoreError(
            f"Several files could be its features: {listing(features)}. Give one folder as SOURCE, "
            "and name each file after its slide."
        )
    frame = _frame(slide)
    layout = read_layout(features[0], patches[0] if len(patches) == 1 else None, frame.mpp, options)
    if frame.size and layout.slide_size and frame.size != layout.slide_size:
        raise StoreError(
            f"{features[0]} came from a slide of {layout.slide_size} px, and {slide.path} is "
            f"{frame.size}. Check the cohort's `path`."
        )
    return _Found(slide, features[0], replace(frame, size=frame.size or layout.slide_size), layout)


def _frame(slide: Slide) -> Frame:
    if slide.path and slide.path.exists():
        try:
            with slide_on_disk(slide.path) as copy:
                return open_slide(copy or slide.path, slide.mpp).frame
        except SlideError:
            if not slide.mpp:  # with it, the features can be placed without the slide
                raise
    if not slide.mpp:
        raise SlideError(
            "Feature files do not hold a slide's µm/px, and the slide is not at hand. Give its "
            "`path`, or its true value in the cohort's `mpp` column."
        )
    return Frame(slide.mpp)


def _recipe(found: Sequence[_Found], store: Store) -> Recipe:
    """The store's if it has one, else that of most files."""
    recipes = Counter(each.layout.recipe for each in found if each.layout.recipe.width)
    if not recipes:
        raise StoreError(f"{listing(each.path for each in found)} hold no tiles. Check SOURCE.")
    recipe = recipes.most_common(1)[0][0]
    if store.slide_ids and store.recipe not in recipes:
        raise StoreError(
            f"{store.path} holds other features ({store.recipe.differences(recipe)}). Import into "
            "another folder."
        )
    return store.recipe if store.slide_ids else recipe


def _import(found: _Found, store: Store) -> bool:
    """Return whether a shard was written."""
    layout, recipe, size = found.layout, store.recipe, found.frame.size
    own = layout.recipe.model_copy(update={"width": layout.recipe.width or recipe.width})
    if own != recipe:
        raise StoreError(
            f"{found.path} was made differently from the others ({own.differences(recipe)}). "
            "Make it again like them, or import it into another store."
        )
    source = SlideSource(
        slide_id=found.slide.slide_id,
        sha256=content_hash(found.path, store),
        mpp_given=found.slide.mpp is not None,
        tile_um=layout.tile_um,
        pixels_per_unit=layout.pixels_per_unit,
        **asdict(found.frame),
    )
    with suppress(StoreError):
        if store.info(source.slide_id).slide == source:
            return False
    corners, features = read_arrays(found.path, layout, recipe.width)
    if size and (corners >= size).any():
        raise StoreError(
            f"Tiles in {found.path} reach {corners.max(axis=0).tolist()}, outside the slide of "
            f"{size} px. The units or `mpp` may be wrong, x and y swapped, or the slide another."
        )
    pitch = layout.tile_um / found.frame.mpp * (1 - recipe.overlap_px / recipe.tile_px)
    places = len(np.unique(corners // pitch, axis=0))
    if (corners < -pitch).any() or places * MAX_TILES_IN_ONE_PLACE < len(corners):
        raise StoreError(
            f"The {len(corners):,} tiles in {found.path} would lie on {places:,} places, or off "
            "the slide. The units or the tile size may be wrong."
        )
    store.write(Shard.of(recipe, source, corners, features))
    return True
