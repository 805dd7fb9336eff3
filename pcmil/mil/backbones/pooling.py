"""Pooling of tiles that are embedded one by one, and the mean and max baselines."""

from collections.abc import Sequence

import torch
from torch import nn

from pcmil.mil.backbones.base import HIDDEN, TILES_AT_ONCE, Backbone, TwoStage, linear, precise


class WeightedMean(Backbone):
    """A linear head on a softmax-weighted mean, where a tile's score depends on it alone."""

    head: nn.Linear

    def embed_and_score(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """(tiles, width) to (tiles, HIDDEN) and (tiles,)."""
        raise NotImplementedError

    def pool(self, hidden: torch.Tensor, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        attention = precise(scores).softmax(dim=0)
        return self.head(attention[None] @ hidden).squeeze(0), attention

    def forward(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.pool(*self.embed_and_score(features))

    def score_bags(
        self, features: torch.Tensor, groupings: Sequence[tuple[torch.Tensor, int]]
    ) -> list[torch.Tensor]:
        """The head is linear, so a bag's logit is the attention-weighted mean of its tiles'."""
        pieces = (self.embed_and_score(piece) for piece in features.split(TILES_AT_ONCE))
        pairs = [torch.cat([self.head(hidden), scores[:, None]], 1) for hidden, scores in pieces]
        # Summed on the CPU, where the order of additions is fixed.
        both = torch.cat(pairs).cpu().double()
        logits, scores = both[:, :-1], both[:, -1]
        return [_attend(logits, scores, member, count) for member, count in groupings]


class MeanPooling(WeightedMean):
    def __init__(self, width: int, outputs: int, dropout_rate: float) -> None:
        super().__init__()
        self.embed = linear(width, HIDDEN)
        self.head = linear(HIDDEN, outputs)

    def embed_and_score(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.embed(features).relu_(), features.new_zeros(len(features))

    def pool(self, hidden: torch.Tensor, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.head(hidden.mean(dim=0)), torch.full_like(precise(scores), 1 / len(scores))


class MaxPooling(TwoStage):
    """Each channel's maximum. A tile's attention is the share of their sum that it supplies."""

    def __init__(self, width: int, outputs: int, dropout_rate: float) -> None:
        super().__init__()
        self.embed = linear(width, HIDDEN)
        self.head = linear(HIDDEN, outputs)

    def per_tile(self, features: torch.Tensor) -> torch.Tensor:
        return self.embed(features)

    def per_bag(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        highest, winners = tokens.max(dim=1)  # (bags, HIDDEN)
        pooled = highest.relu()  # the same as before the maximum, on one row
        shares = precise(pooled.detach())
        # Not quite zero, so that a bag with no active channel has even attention.
        supplied = shares.new_full(tokens.shape[:2], 1e-20).scatter_add_(1, winners, shares)
        return self.head(pooled), supplied / supplied.sum(dim=1, keepdim=True)


def _attend(
    logits: torch.Tensor, scores: torch.Tensor, member: torch.Tensor, count: int
) -> torch.Tensor:
    """A softmax within each bag. Tiles of no bag go to a first slot, which is thrown away."""
    slot, zeros = member.long() + 1, scores.new_zeros(count + 1)
    highest = zeros.scatter_reduce(0, slot, scores, "amax", include_self=False)
    weights = (scores - highest[slot]).exp()
    sums = logits.new_zeros(count + 1, logits.shape[1])
    sums.index_add_(0, slot, weights[:, None] * logits)
    return (sums / zeros.index_add(0, slot, weights)[:, None])[1:]
