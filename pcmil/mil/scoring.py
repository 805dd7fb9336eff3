"""Score slides in every context, with one pass over each slide's tiles."""

from collections.abc import Sequence

import numpy as np
import torch

from pcmil.errors import PcmilError
from pcmil.mil.backbones.pooling import WeightedMean
from pcmil.mil.bags import SlideBags
from pcmil.mil.gpu import FeaturesOf, full_precision
from pcmil.mil.network import Network
from pcmil.mil.predictions import Predictions
from pcmil.mil.tasks.base import Task

SLIDES_AT_ONCE = 64
TILES_AT_ONCE = 32_768


def score(
    network: Network, task: Task, slides: Sequence[SlideBags], features_of: FeaturesOf
) -> Predictions:
    if network.mean.is_cuda and type(network.backbone).score_bags is WeightedMean.score_bags:
        groups = (slides[at : at + SLIDES_AT_ONCE] for at in range(0, len(slides), SLIDES_AT_ONCE))
        logits = [each for group in groups for each in score_together(network, group, features_of)]
    else:
        logits = [network.score_slide(features_of(s.slide.slide_id), s.bags) for s in slides]
    if not all(np.isfinite(each).all() for slide in logits for each in slide.values()):
        raise PcmilError("Training diverged: the model's output is not finite. Lower `lr`.")
    return Predictions.of(task, slides, logits)


@torch.inference_mode()
@full_precision()
def score_together(
    network: Network, slides: Sequence[SlideBags], features_of: FeaturesOf
) -> list[dict[str, np.ndarray]]:
    """A weighted mean's `score_slide` for each slide, without waiting for a GPU in between."""
    backbone = network.eval().backbone
    assert isinstance(backbone, WeightedMean)
    logits, scores, members, first = [], [], [], 0
    for each in slides:
        features = features_of(each.slide.slide_id)
        for at in range(0, len(features), TILES_AT_ONCE):
            hidden, own = backbone.embed_and_score(
                network.inputs(features[at : at + TILES_AT_ONCE])
            )
            logits.append(backbone.head(hidden))
            scores.append(own)
        members += [first + b.tiles_of(bag) for b in each.bags.values() for bag in range(len(b))]
        first += len(features)
    pooled = iter(_attend(torch.cat(logits), torch.cat(scores), members))
    row = np.dtype((float, backbone.head.out_features))
    return [{c: np.fromiter(pooled, row, len(b)) for c, b in each.bags.items()} for each in slides]


def _attend(logits: torch.Tensor, scores: torch.Tensor, members: list[np.ndarray]) -> np.ndarray:
    """A softmax within each bag. On a GPU, sums of segments keep one order and scatters do not."""
    tiles = torch.tensor(np.concatenate(members), device=scores.device)
    sizes = torch.tensor(list(map(len, members)), device=scores.device)
    logits, scores = logits[tiles].double(), scores[tiles].double()
    highest = torch.segment_reduce(scores, "max", lengths=sizes)
    weights = (scores - highest.repeat_interleave(sizes)).exp()
    sums = [torch.segment_reduce(x, "sum", lengths=sizes) for x in (weights, *logits.T * weights)]
    return (torch.stack(sums[1:], dim=1) / sums[0][:, None]).cpu().numpy()
