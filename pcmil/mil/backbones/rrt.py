"""The re-embedded regional Transformer (Tang et al., 2024), and MIL-Lab's variant of it."""

import math

import torch
from torch import nn
from torch.nn.functional import pad

from pcmil.mil.backbones.attention import OUTPUT_DROPOUT, Attention, convolve_tokens
from pcmil.mil.backbones.base import (
    HIDDEN,
    TwoStage,
    depthwise,
    dropout,
    linear,
    precise,
    softmax_pool,
)
from pcmil.mil.backbones.nystrom import NystromBlock

HEADS, WINDOWS_A_SIDE, SLOTS, FILTER_LENGTH = 8, 8, 3, 15
WINDOWS = WINDOWS_A_SIDE**2


class RRT(TwoStage):
    """As published: attention within 64 windows, then across them."""

    def __init__(self, width: int, outputs: int, dropout_rate: float) -> None:
        super().__init__()
        self.embed = linear(width, HIDDEN)
        self.blocks = self._blocks(min(dropout_rate, OUTPUT_DROPOUT))
        self.norm = nn.LayerNorm(HIDDEN)
        self.score = nn.Sequential(
            linear(HIDDEN, 128, bias=False), nn.ReLU(), linear(128, 1, bias=False)
        )
        self.head = linear(HIDDEN, outputs)
        self._dropout = dropout_rate

    def _blocks(self, dropout_rate: float) -> nn.Sequential:
        return nn.Sequential(WithinWindows(dropout_rate), AcrossWindows(dropout_rate))

    def per_tile(self, features: torch.Tensor) -> torch.Tensor:
        return dropout(self.embed(features).relu_(), self._dropout, self.training)

    def per_bag(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = self.norm(self.blocks(tokens))
        pooled, attention = softmax_pool(self.score(tokens).squeeze(2), tokens)
        return self.head(pooled), attention


class NystromRRT(RRT):
    """What MIL-Lab runs under RRT's name: two Nyström blocks, and no windows."""

    def _blocks(self, dropout_rate: float) -> nn.Sequential:
        return nn.Sequential(NystromBlock(HEADS, 0), NystromBlock(HEADS, 0))


class WithinWindows(nn.Module):
    def __init__(self, dropout_rate: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(HIDDEN)
        self.attention = Attention(HIDDEN, HEADS)
        # Its bias is the paper's, and idle: softmax ignores what is added to every score.
        self.position = depthwise(HEADS, (FILTER_LENGTH, 1))
        self._dropout = dropout_rate

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        windows = _to_windows(self.norm(tokens))
        queries = self.attention.query(windows)
        # Convolving q k^T along its queries is convolving q, so the scores are never stored.
        queries = queries + convolve_tokens(queries, self.position.weight)
        update = _from_windows(self.attention.from_projected(queries, windows, windows))
        return tokens + dropout(update[:, : tokens.shape[1]], self._dropout, self.training)


class AcrossWindows(nn.Module):
    def __init__(self, dropout_rate: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(HIDDEN)
        self.slots = linear(HIDDEN, SLOTS, bias=False)
        self.attention = Attention(HIDDEN, HEADS)
        self._dropout = dropout_rate

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        bags, tiles, _ = tokens.shape
        if tiles <= WINDOWS:  # alone in its window, a token has a min-max weight of zero
            return tokens
        windows = _to_windows(self.norm(tokens))
        logits = precise(self.slots(windows))  # (bags * WINDOWS, size, SLOTS)
        summaries = logits.softmax(dim=1).mT @ windows  # (bags * WINDOWS, SLOTS, HIDDEN)
        by_slot = summaries.unflatten(0, (bags, WINDOWS)).transpose(1, 2).flatten(0, 1)
        by_slot = dropout(self.attention(by_slot, by_slot, by_slot), self._dropout, self.training)
        summaries = by_slot.unflatten(0, (bags, SLOTS)).transpose(1, 2).flatten(0, 1)
        lowest, highest = logits.amin(dim=1, keepdim=True), logits.amax(dim=1, keepdim=True)
        shares = (logits - lowest) / (highest - lowest + 1e-8) * logits.softmax(dim=2)
        return tokens + _from_windows(shares @ summaries)[:, :tiles]


def _to_windows(tokens: torch.Tensor) -> torch.Tensor:
    """(bags, tiles, HIDDEN), padded with zeros to a square, to (bags * WINDOWS, size, HIDDEN)."""
    tiles = tokens.shape[1]
    side = math.isqrt(tiles - 1) // WINDOWS_A_SIDE + 1  # of a window
    grid = pad(tokens, (0, 0, 0, WINDOWS * side**2 - tiles))
    grid = grid.reshape(-1, side, WINDOWS_A_SIDE, side, HIDDEN)
    return grid.transpose(1, 2).reshape(-1, side**2, HIDDEN)


def _from_windows(windows: torch.Tensor) -> torch.Tensor:
    """Back to (bags, tiles and padding, HIDDEN)."""
    side = math.isqrt(windows.shape[1])
    grid = windows.reshape(-1, WINDOWS_A_SIDE, side, side, HIDDEN)
    return grid.transpose(1, 2).reshape(-1, WINDOWS * side**2, HIDDEN)
