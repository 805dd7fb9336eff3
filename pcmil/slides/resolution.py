"""A slide's µm/px: stated by the cohort or by the file, and never guessed."""

import math
from pathlib import Path

from pcmil.errors import SlideError

# From a 100x oil lens to a 5x overview. A file that says otherwise has a default or a typo.
BELIEVABLE_MPP = (0.08, 2.2)
MAX_ASPECT_ERROR = 0.02
_REMEDY = "Give its true value in the cohort's `mpp` column."


def stated_mpp(path: Path, across: float | None, down: float | None) -> float:
    """Check the µm/px that a file states for its two axes."""
    if not across or not math.isfinite(across):
        raise SlideError(f"{path} does not say its resolution in µm/px. {_REMEDY}")
    if not BELIEVABLE_MPP[0] <= across <= BELIEVABLE_MPP[1]:
        dpi = f" ({25_400 / across:.0f} dpi)" if across > 20 else ""
        raise SlideError(
            f"{path} says {across:.4g} µm/px{dpi}, which no scanner produces. {_REMEDY}"
        )
    if down and abs(down / across - 1) > MAX_ASPECT_ERROR:
        raise SlideError(
            f"{path} says {across:.4g} µm/px across but {down:.4g} down, and pixels must be "
            f"square. {_REMEDY}"
        )
    return (across + (down or across)) / 2
