"""Bring a store up to date, starting Ray only if there is work for it."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from pcmil.cluster.session import loading_libraries, local_device, ray_session
from pcmil.cluster.visibility import files_of, require_shared
from pcmil.cohort.entry import Slide
from pcmil.errors import IncompleteError, StoreError, counted, listing
from pcmil.features.freshness import fresh_shards
from pcmil.features.recipe import Recipe
from pcmil.features.shard import ShardInfo
from pcmil.features.staging import clear_stages, staging_folder
from pcmil.features.store import Store
from pcmil.features.weights import encoder_of, weights_of
from pcmil.reports.console import complain, say, warn
from pcmil.storage import exclusive
from pcmil.workflows.extraction import Ledger
from pcmil.workflows.local_extraction import extract_here


def update_store(
    slides: Sequence[Slide],
    store: Store,
    recipe: Recipe,
    weights: Path | None,
    session: ExitStack,
    before_work: Callable[[Sequence[Slide]], object],
    trust_remote_code: bool = False,
    one_slide_here: bool = False,
) -> None:
    """Ray, if it is needed, stays up until `session` closes. `one_slide_here` spares it for one."""
    start = time.monotonic()
    is_same = store.exists and store.recipe == recipe
    fresh = fresh_shards(slides, store) if is_same else {}
    if len(fresh) == len(slides) and not staging_folder(store).exists():
        _summarise(list(fresh.values()), Ledger(store, _report), start)
        return
    todo = [slide for slide in slides if slide.slide_id not in fresh]
    if recipe.imported_from:
        raise StoreError(
            f"{store.path} holds imported features, and lacks {listing(s.slide_id for s in todo)}. "
            "Run `pcmil import`, or extract into another folder."
        )
    before_work(todo)
    # Refuse before the store is touched, and not once for each slide in the workers.
    is_here = one_slide_here and len(todo) == 1
    if is_here or not is_same or (todo and encoder_of(recipe).needs_remote_code):
        with loading_libraries():
            from pcmil.features.embedding import load_embedder

            device = local_device() if is_here else "cpu"
            embed = load_embedder(recipe, weights, device, trust_remote_code)
    if todo and not is_here:
        require_shared(session, written=[store.path], read=files_of(todo))
    limit = ""
    with exclusive(store.path):
        if aside := store.adopt(recipe, weights):
            warn(f"The store's features were made differently. They are kept in {aside}.")
        fresh, ledger = fresh_shards(slides, store), Ledger(store, _report)
        todo = [slide for slide in slides if slide.slide_id not in fresh]
        if todo and is_here:
            extract_here(todo, recipe, ledger, device, lambda _: embed)
        elif todo:
            found = weights_of(recipe, weights)
            session.enter_context(ray_session())
            from pcmil.cluster.extraction import run_extraction

            limit = run_extraction(todo, recipe, found, ledger, trust_remote_code, start)
        clear_stages(store, [*fresh, *ledger.written])
    _summarise(list(fresh.values()), ledger, start)
    if limit:
        say(limit)
    if unfinished := [slide.slide_id for slide in todo if slide.slide_id not in ledger.written]:
        reasons = {name: ledger.failed.get(name, "Its work was lost.") for name in unfinished}
        raise IncompleteError.of_slides(reasons, len(slides))


def _report(slide_id: str, reason: str) -> None:
    complain(f"{slide_id} failed: {reason}")


def _summarise(fresh: list[ShardInfo], ledger: Ledger, start: float) -> None:
    written = list(ledger.written.values())
    infos = [*fresh, *written]
    say(
        f"{ledger.store.path}: {counted(len(written), 'slide')} embedded "
        f"({sum(info.tiles for info in written):,} tiles), {len(fresh):,} up to date, "
        f"{len(ledger.failed):,} failed, in {time.monotonic() - start:,.0f} s."
    )
    if blank := [info.slide.slide_id for info in infos if not info.tiles]:
        warn(
            f"No tissue was found in {listing(blank)}, or too little for a tile (--min-tissue). "
            "Look at their thumbnails."
        )
    if damaged := [
        f"{i.slide.slide_id} ({i.unreadable_tiles})" for i in infos if i.unreadable_tiles
    ]:
        warn(f"Unreadable tiles were left out of {listing(damaged)}.")
    if coarse := [i.slide.slide_id for i in written if i.slide.mpp > 1.25 * i.recipe.mpp]:
        warn(f"Scanned more coarsely than the tiles, and so enlarged: {listing(coarse)}.")
