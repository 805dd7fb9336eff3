"""Gated attention-based MIL (Ilse, Tomczak and Welling, 2018)."""

from collections.abc import Sequence

import torch

from pcmil.mil.backbones.base import Backbone, dropout, linear

HIDDEN, ATTENTION = 512, 384
TILES_AT_ONCE = 4096


class ABMIL(Backbone):
    def __init__(self, width: int, outputs: int, dropout_rate: float) -> None:
        super().__init__()
        self.embed = linear(width, HIDDEN)
        self.content = linear(HIDDEN, ATTENTION)
        self.gate = linear(HIDDEN, ATTENTION)
        self.score = linear(ATTENTION, 1)
        self.head = linear(HIDDEN, outputs)
        # Dropping from each branch of a product is one, larger, dropout of the product.
        self._product_dropout = 1 - (1 - dropout_rate) ** 2

    def forward(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden, scores = self._tiles(features)
        attention = scores.softmax(dim=0)
        return self.head(attention @ hidden), attention

    def score_bags(
        self, features: torch.Tensor, groupings: Sequence[tuple[torch.Tensor, int]]
    ) -> list[torch.Tensor]:
        """The head is linear, so a bag's logit is the attention-weighted mean of its tiles'."""
        pieces = (self._tiles(piece) for piece in features.split(TILES_AT_ONCE))
        pairs = [torch.cat([self.head(hidden), scores[:, None]], 1) for hidden, scores in pieces]
        # Summed on the CPU, where the order of additions is fixed.
        both = torch.cat(pairs).cpu().double()
        logits, scores = both[:, :-1], both[:, -1]
        return [_attend(logits, scores, member, count) for member, count in groupings]

    def _tiles(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self.embed(features).relu_()  # (tiles, HIDDEN)
        gated = self.content(hidden).tanh_() * self.gate(hidden).sigmoid_()  # (tiles, ATTENTION)
        return hidden, self.score(dropout(gated, self._product_dropout, self.training))[:, 0]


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
