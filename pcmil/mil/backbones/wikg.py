"""WiKG: a directed graph of each tile's most related tiles (Li et al., 2024)."""

import torch
from torch import nn
from torch.nn.functional import embedding, leaky_relu

from pcmil.mil.backbones.base import HIDDEN, TwoStage, dropout, linear, softmax_pool

NEIGHBOURS = 4
ROWS_AT_ONCE = 1024  # of the (tiles, tiles) affinities


class WiKG(TwoStage):
    def __init__(self, width: int, outputs: int, dropout_rate: float) -> None:
        super().__init__()
        self.embed = linear(width, HIDDEN)
        self.edge_head = linear(HIDDEN, HIDDEN)
        self.edge_tail = linear(HIDDEN, HIDDEN)
        self.of_sum = linear(HIDDEN, HIDDEN)
        self.of_product = linear(HIDDEN, HIDDEN)
        self.score = nn.Sequential(linear(HIDDEN, 256), nn.LeakyReLU(), linear(256, 1))
        self.norm = nn.LayerNorm(HIDDEN)
        self.head = linear(HIDDEN, outputs)
        self._dropout = dropout_rate

    def per_tile(self, features: torch.Tensor) -> torch.Tensor:
        return self.embed(features).relu_()

    def per_bag(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = (tokens + tokens.mean(dim=1, keepdim=True)) / 2
        heads = self.edge_head(tokens)  # (bags, tiles, HIDDEN)
        messages = _messages(heads, _nearest_tails(heads, self.edge_tail(tokens)))
        nodes = leaky_relu(self.of_sum(heads + messages))
        nodes = nodes + leaky_relu(self.of_product(heads * messages))
        nodes = dropout(nodes, self._dropout, self.training)
        pooled, attention = softmax_pool(self.score(nodes).squeeze(2), nodes)
        return self.head(self.norm(pooled)), attention


def _nearest_tails(heads: torch.Tensor, tails: torch.Tensor) -> torch.Tensor:
    """(bags, tiles, neighbours, HIDDEN). Only the chosen affinities need a gradient."""
    bags, tiles, _ = tails.shape
    with torch.no_grad():
        affinities = (rows @ tails.mT for rows in heads.split(ROWS_AT_ONCE, dim=1))
        nearest = torch.cat([rows.topk(min(NEIGHBOURS, tiles)).indices for rows in affinities], 1)
        nearest += tiles * torch.arange(bags, device=tails.device)[:, None, None]
    # Unlike indexing's, this gradient is summed in a fixed order.
    return embedding(nearest, tails.flatten(0, 1))


def _messages(heads: torch.Tensor, tails: torch.Tensor) -> torch.Tensor:
    heads = heads[:, :, None]
    edges = ((heads * tails).sum(dim=3, keepdim=True) * HIDDEN**-0.5).softmax(dim=2)
    gates = torch.addcmul(heads, edges, tails).tanh_()
    weights = (gates * tails).sum(dim=3, keepdim=True).softmax(dim=2)
    return (weights * tails).sum(dim=2)
