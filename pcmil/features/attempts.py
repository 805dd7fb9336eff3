"""Give up on work that kills its process, which Ray would otherwise retry for ever."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pcmil.errors import SlideError
from pcmil.storage import fingerprint, write_bytes

MAX_CRASHES = 3


@contextmanager
def attempt(folder: Path, slide: str, step: object) -> Iterator[None]:
    """Leave a tally in `folder` that only a crash fails to clear. Empty it before each run."""
    tally, verdict = folder / fingerprint(slide, str(step)), folder / fingerprint(slide)
    crashes = tally.stat().st_size if tally.is_file() else 0
    if crashes >= MAX_CRASHES:
        write_bytes(verdict, b"", durable=False)
    if verdict.is_file():
        raise SlideError(
            f"Reading it ended its process {MAX_CRASHES} times: the file may be damaged, or memory "
            "too short. Copy it again, or export it as a tiled TIFF."
        )
    write_bytes(tally, b"." * (crashes + 1), durable=False)
    try:
        yield
    finally:
        tally.unlink(missing_ok=True)
