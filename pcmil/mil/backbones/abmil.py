"""Attention-based MIL, gated and plain (Ilse, Tomczak and Welling, 2018)."""

import torch

from pcmil.mil.backbones.base import HIDDEN, dropout, linear
from pcmil.mil.backbones.pooling import WeightedMean

ATTENTION = 384


class ABMIL(WeightedMean):
    gated = True

    def __init__(self, width: int, outputs: int, dropout_rate: float) -> None:
        super().__init__()
        self.embed = linear(width, HIDDEN)
        self.content = linear(HIDDEN, ATTENTION)
        self.gate = linear(HIDDEN, ATTENTION) if self.gated else None
        self.score = linear(ATTENTION, 1)
        self.head = linear(HIDDEN, outputs)
        # Dropping from each branch of a product is one, larger, dropout of the product.
        self.dropout_rate = 1 - (1 - dropout_rate) ** 2 if self.gated else dropout_rate

    def embed_and_score(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self.embed(features).relu_()  # (tiles, HIDDEN)
        content = dropout(self.content_of(hidden), self.dropout_rate, self.training)
        return hidden, self.score(content).squeeze(1)

    def content_of(self, hidden: torch.Tensor) -> torch.Tensor:
        """(tiles, HIDDEN) to (tiles, ATTENTION)."""
        content = self.content(hidden).tanh_()
        return content if self.gate is None else content * self.gate(hidden).sigmoid_()


class PlainABMIL(ABMIL):
    gated = False
