"""What every backbone provides, and the pieces that they share."""

import math
from collections.abc import Sequence

import torch
from torch import nn


class Backbone(nn.Module):
    def forward(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """One bag of (tiles, width) to its logit, and one attention value a tile."""
        raise NotImplementedError

    def score_bags(
        self, features: torch.Tensor, groupings: Sequence[tuple[torch.Tensor, int]]
    ) -> list[torch.Tensor]:
        """The logits of a slide's bags. A grouping is each tile's bag (or -1) and the bag count."""
        return [
            torch.tensor([self(features[member == bag])[0] for bag in range(count)])
            for member, count in groupings
        ]


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    nn.init.zeros_(layer.bias)
    return layer


def dropout(values: torch.Tensor, rate: float, training: bool) -> torch.Tensor:
    """On a CPU torch draws one random number an element. This cuts each draw into four."""
    if not (training and rate and values.is_cpu):
        return nn.functional.dropout(values, rate, training)
    draws = torch.empty(math.ceil(values.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
    levels = draws.view(torch.int16)[: values.numel()].view(values.shape)
    kept = levels >= round(rate * 2**16) - 2**15
    return values * kept.to(values.dtype).div_(1 - rate)
