"""Dual-stream MIL (Li, Li and Eliceiri, 2021)."""

import torch
from torch import nn

from pcmil.mil.backbones.base import HIDDEN, TwoStage, linear, precise

QUERY = 384


class DSMIL(TwoStage):
    def __init__(self, width: int, outputs: int, dropout_rate: float) -> None:
        super().__init__()
        self.embed = linear(width, HIDDEN)
        self.tile_head = linear(HIDDEN, outputs)
        self.query = linear(HIDDEN, QUERY)
        self.value = linear(HIDDEN, HIDDEN)
        self.norm = nn.LayerNorm(HIDDEN)
        self.head = nn.Linear(outputs * HIDDEN, outputs)  # starts as the paper's Conv1d does

    def per_tile(self, features: torch.Tensor) -> torch.Tensor:
        return self.embed(features).relu_()

    def per_bag(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Queries and values are linear in a tile, so neither is computed for every tile."""
        highest, critical = self.tile_head(tokens).max(dim=1)  # (bags, outputs)
        queries = self.query(tokens.take_along_dim(critical[..., None], dim=1))
        # The query's bias adds the same to every tile's score, which softmax ignores.
        scores = (queries * QUERY**-0.5) @ self.query.weight @ tokens.mT  # (bags, outputs, tiles)
        attention = precise(scores).softmax(dim=2)
        vectors = self.norm(self.value(attention @ tokens))  # (bags, outputs, HIDDEN)
        logits = (self.head(vectors.flatten(1)) + highest) / 2
        strongest = logits.argmax(dim=1)[:, None, None]
        return logits, attention.take_along_dim(strongest, dim=1).squeeze(1)
