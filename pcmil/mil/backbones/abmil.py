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
        hidden, content = self.hidden_and_content(features)
        return hidden, self.score(dropout(content, self.dropout_rate, self.training)).squeeze(1)

    def hidden_and_content(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self.embed(features).relu_()  # (tiles, HIDDEN)
        content = self.content(hidden).tanh_()  # (tiles, ATTENTION)
        if self.gate is not None:
            content = content * self.gate(hidden).sigmoid_()
        return hidden, content


class PlainABMIL(ABMIL):
    gated = False
