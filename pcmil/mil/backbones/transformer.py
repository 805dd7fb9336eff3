"""A two-block Transformer with a class token and no positions (Vaswani et al., 2017)."""

import torch
from torch import nn

from pcmil.mil.backbones.attention import Attention
from pcmil.mil.backbones.base import HIDDEN, TwoStage, dropout, linear

HEADS, MLP = 8, 2048


class Transformer(TwoStage):
    def __init__(self, width: int, outputs: int, dropout_rate: float) -> None:
        super().__init__()
        self.embed = linear(width, HIDDEN)
        self.class_token = nn.Parameter(torch.randn(1, 1, HIDDEN))
        self.first, self.last = Block(dropout_rate), Block(dropout_rate)
        self.norm = nn.LayerNorm(HIDDEN)
        self.head = linear(HIDDEN, outputs)

    def per_tile(self, features: torch.Tensor) -> torch.Tensor:
        return self.embed(features).relu_()

    def per_bag(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = torch.cat([self.class_token.expand(len(tokens), -1, -1), tokens], dim=1)
        summary, scores = self.last.first_token(self.first(tokens))
        attention = scores[:, :, 1:].softmax(dim=2).mean(dim=1)
        return self.head(self.norm(summary.squeeze(1))), attention


class Block(nn.Module):
    def __init__(self, dropout_rate: float) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(HIDDEN), nn.LayerNorm(HIDDEN)
        self.attention = Attention.as_torch_starts(HIDDEN, HEADS, dropout_rate)
        self.widen, self.narrow = linear(HIDDEN, MLP), linear(MLP, HIDDEN)
        self._dropout = dropout_rate

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(tokens)  # (bags, 1 + tiles, HIDDEN)
        return self._mlp(tokens + self.attention(normed, normed, normed))

    def first_token(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The first row of `forward`, and that token's (bags, HEADS, 1 + tiles) scores."""
        normed = self.attention_norm(tokens)
        update, scores = self.attention.from_one(normed[:, :1], normed, normed)
        return self._mlp(tokens[:, :1] + update), scores

    def _mlp(self, tokens: torch.Tensor) -> torch.Tensor:
        wide = self.widen(self.mlp_norm(tokens)).relu()
        return tokens + self.narrow(dropout(wide, self._dropout, self.training)).relu()
