"""What every backbone provides, and the pieces that they share."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import nn


class Backbone(nn.Module):
    """Built as `cls(width, outputs, dropout_rate)`. Two classes have one output."""

    needs_classes = False  # true if it cannot learn a survival time or a number

    def forward(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """One bag of (tiles, width) to its (outputs,) logits and its (tiles,) attention."""
        raise NotImplementedError

    def training_loss(
        self,
        features: torch.Tensor,
        bag_loss: Callable[[torch.Tensor], torch.Tensor],
        label: int | None,
    ) -> torch.Tensor:
        """`bag_loss` takes the logits. `label` is the bag's class, where the task has classes."""
        return bag_loss(self(features)[0])

    def score_bags(
        self, features: torch.Tensor, groupings: Sequence[tuple[torch.Tensor, int]]
    ) -> list[torch.Tensor]:
        """(bags, outputs) for each grouping, which is each tile's bag (or -1) and a count > 0."""
        return [
            torch.stack([self(features[member == bag])[0] for bag in range(count)]).cpu()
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
