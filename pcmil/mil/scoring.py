"""Score slides in every context, with one pass over each slide's tiles."""

from collections.abc import Callable, Sequence

import numpy as np

from pcmil.errors import PcmilError
from pcmil.mil.bags import SlideBags
from pcmil.mil.network import Network
from pcmil.mil.predictions import Predictions
from pcmil.mil.tasks.base import Task


def score(
    network: Network,
    task: Task,
    slides: Sequence[SlideBags],
    features_of: Callable[[str], np.ndarray],
) -> Predictions:
    logits = [network.score_slide(features_of(s.slide.slide_id), s.bags) for s in slides]
    if not all(np.isfinite(each).all() for slide in logits for each in slide.values()):
        raise PcmilError("Training diverged: the model's output is not finite. Lower `lr`.")
    return Predictions.of(task, slides, logits)
