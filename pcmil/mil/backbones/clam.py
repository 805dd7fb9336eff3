"""Single-branch CLAM: gated ABMIL with a loss on its extreme tiles (Lu et al., 2021)."""

from collections.abc import Callable

import torch
from torch import nn

from pcmil.mil.backbones.abmil import ABMIL
from pcmil.mil.backbones.base import HIDDEN, linear

EXTREME_TILES = 8
BAG_WEIGHT = 0.7


class CLAM(ABMIL):
    needs_classes = True

    def __init__(self, width: int, outputs: int, dropout_rate: float) -> None:
        super().__init__(width, outputs, dropout_rate)
        self.tile_heads = nn.ModuleList(linear(HIDDEN, 2) for _ in range(max(outputs, 2)))

    def training_loss(
        self,
        features: torch.Tensor,
        bag_loss: Callable[[torch.Tensor], torch.Tensor],
        label: int | None,
    ) -> torch.Tensor:
        if label is None:
            raise ValueError("CLAM learns classes, so each bag needs a label.")
        hidden, scores = self.embed_and_score(features)
        loss = BAG_WEIGHT * bag_loss(self.pool(hidden, scores)[0])
        count = min(EXTREME_TILES, len(features) // 2)  # so that no tile is at both extremes
        if not count:
            return loss
        ranked = scores.detach().argsort()
        extremes = hidden.index_select(0, torch.cat([ranked[:count], ranked[-count:]]))
        # The lowest tiles have target 0 and the highest 1, so rolling puts the targets first.
        lowest, highest = self.tile_heads[label](extremes).split(count)  # (count, 2) each
        wrong_minus_right = torch.cat([lowest, highest.roll(1, dims=1)]).diff(dim=1)
        # With two classes, the smooth top-1 SVM loss is a softplus with a margin of 1.
        return loss + (1 - BAG_WEIGHT) * nn.functional.softplus(wrong_minus_right + 1).mean()
