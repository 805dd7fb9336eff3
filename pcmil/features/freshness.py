"""Which slides a store lacks, or holds in a stale form."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from pcmil.cohort.entry import Slide
from pcmil.errors import StoreError
from pcmil.features.shard import ShardInfo
from pcmil.features.store import Store
from pcmil.slides.slide import slide_files
from pcmil.storage import is_remote, listings, remembered, sha256_of


def content_hash(path: Path, store: Store, copy: Path | None = None) -> str:
    """Of the whole file, so a copied slide is still fresh and a repaired one is not.

    `copy` is read in place of a remote file.
    """
    files = slide_files(path)
    return remembered(store.notes, files, lambda: sha256_of(slide_files(copy) if copy else files))


def share_hashes(slide: Slide, source: Store, target: Store) -> None:
    """So that a store which is computed from another need not read the slide again."""
    for path in (path for path in (slide.path, slide.tissue_mask) if path and path.is_file()):
        remembered(target.notes, slide_files(path), partial(content_hash, path, source))


def fresh_shards(slides: Sequence[Slide], store: Store) -> dict[str, ShardInfo]:
    """The slides whose shards are whole and up to date, by id."""
    with listings(), ThreadPoolExecutor(16 if is_remote(store.path) else 4) as threads:
        infos = threads.map(lambda slide: _fresh_info(slide, store), slides)
        return {info.slide.slide_id: info for info in infos if info}


def lean(info: ShardInfo, store: Store) -> ShardInfo:
    """With the store's recipe in place of an equal copy, since a cohort's infos are all kept."""
    return info.model_copy(update={"recipe": store.recipe})


def _fresh_info(slide: Slide, store: Store) -> ShardInfo | None:
    try:
        info = lean(store.info(slide.slide_id), store)
        source = info.slide
        if slide.mpp != source.mpp if slide.mpp else source.mpp_given:
            return None
        if source.zoomed not in (None, slide.zoomed):
            return None
        if info.recipe.imported_from:
            return info
        if info.lattice.is_coarse and source.fine_tiles is None:
            return None
        if (slide.tissue_mask is None) != (source.tissue_mask_sha256 is None):
            return None
        inputs = ((slide.path, source.sha256), (slide.tissue_mask, source.tissue_mask_sha256))
        # Features outlive their slides, which are often archived once they are embedded.
        changed = any(
            path and path.is_file() and content_hash(path, store) != h for path, h in inputs
        )
        return None if changed else info
    except (StoreError, OSError):
        return None
