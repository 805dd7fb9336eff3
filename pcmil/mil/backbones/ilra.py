"""Iterative low-rank attention: tiles meet through 64 learned latents (Xiang and Zhang, 2023)."""

import torch
from torch import nn
from torch.nn.functional import silu

from pcmil.mil.backbones.attention import Attention
from pcmil.mil.backbones.base import TwoStage, linear

WIDTH, HEADS, LATENTS = 256, 8, 64


class ILRA(TwoStage):
    def __init__(self, width: int, outputs: int, dropout_rate: float) -> None:
        super().__init__()
        self.first, self.last = Block(width), Block(WIDTH)
        self.seed = nn.Parameter(nn.init.xavier_uniform_(torch.empty(1, WIDTH)))
        self.of_seed, self.of_tiles = linear(WIDTH, WIDTH), linear(WIDTH, 2 * WIDTH)
        self.pool = Unit()
        self.head = linear(WIDTH, outputs)

    def per_tile(self, features: torch.Tensor) -> torch.Tensor:
        return self.first.of_tiles(features)

    def per_bag(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = self.last(self.last.of_tiles(self.first(tokens)))  # (bags, tiles, WIDTH)
        query = self.of_seed(self.seed).expand(len(tokens), -1, -1)
        answer, scores = self.pool.attention.from_one(query, *self.of_tiles(tokens).chunk(2, dim=2))
        pooled = self.pool.refine(query + answer).squeeze(1)
        return self.head(pooled), scores.softmax(dim=2).mean(dim=1)


class Block(nn.Module):
    """The latents read the tiles, then the tiles read the latents."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.latents = nn.Parameter(nn.init.xavier_uniform_(torch.empty(LATENTS, WIDTH)))
        self.of_tiles = linear(width, 4 * WIDTH)  # key and value to be read; query and gate to read
        self.of_latents = linear(WIDTH, 2 * WIDTH)  # query and gate
        self.of_summary = linear(WIDTH, 2 * WIDTH)  # key and value
        self.gather, self.scatter = Unit(), Unit()

    def forward(self, projected: torch.Tensor) -> torch.Tensor:
        """The (bags, tiles, 4 * WIDTH) output of `of_tiles` to (bags, tiles, WIDTH)."""
        keys, values, queries, gates = projected.chunk(4, dim=2)
        latents = self.of_latents(self.latents).expand(len(projected), -1, -1)
        latent_queries, latent_gates = latents.chunk(2, dim=2)
        summary = self.gather(latent_queries, keys, values) * silu(latent_gates)
        return self.scatter(queries, *self.of_summary(summary).chunk(2, dim=2)) * silu(gates)


class Unit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = Attention.as_torch_starts(WIDTH, HEADS)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.mlp = linear(WIDTH, WIDTH)

    def forward(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> torch.Tensor:
        return self.refine(queries + self.attention(queries, keys, values))

    def refine(self, tokens: torch.Tensor) -> torch.Tensor:
        tokens = self.attention_norm(tokens)
        return self.mlp_norm(tokens + self.mlp(tokens).relu())
