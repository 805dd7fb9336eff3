"""TransMIL (Shao et al., 2021)."""

import math

import torch
from torch import nn
from torch.nn.functional import conv2d, pad

from pcmil.mil.backbones.attention import OUTPUT_DROPOUT
from pcmil.mil.backbones.base import HIDDEN, TwoStage, depthwise, linear, precise
from pcmil.mil.backbones.nystrom import NystromBlock

HEADS = 4


class TransMIL(TwoStage):
    def __init__(self, width: int, outputs: int, dropout_rate: float) -> None:
        super().__init__()
        rate = min(dropout_rate, OUTPUT_DROPOUT)
        self.embed = linear(width, HIDDEN)
        self.class_token = nn.Parameter(torch.randn(1, 1, HIDDEN))
        self.first = NystromBlock(HEADS, rate)
        self.position = PPEG()
        self.last = NystromBlock(HEADS, rate)
        self.norm = nn.LayerNorm(HIDDEN)
        self.head = linear(HIDDEN, outputs)

    def per_tile(self, features: torch.Tensor) -> torch.Tensor:
        return self.embed(features).relu_()

    def per_bag(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        bags, tiles, _ = tokens.shape
        side = math.isqrt(tiles - 1) + 1
        parts = [self.class_token.expand(bags, -1, -1), tokens, tokens[:, : side**2 - tiles]]
        summary, grid = self.first(torch.cat(parts, dim=1)).split([1, side**2], dim=1)
        likeness = (summary @ grid[:, :tiles].mT).squeeze(1)  # (bags, tiles)
        grid = self.position(grid.unflatten(1, (side, side))).flatten(1, 2)
        summary = self.last(torch.cat([summary, grid], dim=1), first_only=True).squeeze(1)
        return self.head(self.norm(summary)), (precise(likeness) * HIDDEN**-0.5).softmax(dim=1)


class PPEG(nn.Module):
    """Adds three depthwise convolutions to a (bags, side, side, HIDDEN) grid, summed into one."""

    def __init__(self) -> None:
        super().__init__()
        self.wide, self.middle, self.narrow = (depthwise(HIDDEN, (n, n)) for n in (7, 5, 3))

    def forward(self, grid: torch.Tensor) -> torch.Tensor:
        weight = self.wide.weight + pad(self.middle.weight, [1] * 4)
        weight = weight + pad(self.narrow.weight, [2] * 4)
        bias = sum(layer.get_parameter("bias") for layer in self.children())
        added = conv2d(grid.permute(0, 3, 1, 2), weight, padding=3, groups=HIDDEN)
        return grid + added.permute(0, 2, 3, 1) + bias
