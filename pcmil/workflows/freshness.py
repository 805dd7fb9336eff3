"""Which slides a store lacks, or holds in a stale form."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from pcmil.cohort.entry import Slide
from pcmil.errors import StoreError
from pcmil.features.store import Store
from pcmil.slides.slide import slide_files
from pcmil.storage import remembered, sha256_of


def slide_sha256(slide: Slide, store: Store) -> str:
    """Of the whole file, so a copied slide is still fresh and a repaired one is not."""
    files = slide_files(slide.path)
    return remembered(store.notes, files, lambda: sha256_of(files))


def stale_slides(slides: Sequence[Slide], store: Store) -> list[Slide]:
    with ThreadPoolExecutor(8) as threads:
        fresh = list(threads.map(lambda slide: _is_fresh(slide, store), slides))
    return [slide for slide, is_fresh in zip(slides, fresh, strict=True) if not is_fresh]


def _is_fresh(slide: Slide, store: Store) -> bool:
    try:
        source = store.info(slide.slide_id).slide
        same_mpp = slide.mpp == source.mpp if slide.mpp else not source.mpp_given
        # Features outlive their slides, which are often archived once they are embedded.
        return same_mpp and (not slide.path.exists() or slide_sha256(slide, store) == source.sha256)
    except (StoreError, OSError):
        return False
