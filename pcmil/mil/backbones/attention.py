"""Multi-head attention that never holds a (tiles, tiles) matrix, and the pieces around it."""

import torch
from torch import nn
from torch.nn.functional import conv2d, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from pcmil.mil.backbones.base import dropout, linear, precise

OUTPUT_DROPOUT = 0.1  # after attention in TransMIL and RRT, unless the setting is lower
MOST_WEIGHTS_KEPT = 2**24  # for the backward pass. More are computed again there.
WEIGHTS_AT_ONCE = 2**21


class Attention(nn.Module):
    """Over (bags, tokens, width). Dropout is of the attention weights."""

    def __init__(self, width: int, heads: int, dropout_rate: float = 0) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (linear(width, width) for _ in range(4))
        self.heads, self._dropout = heads, dropout_rate

    @classmethod
    def as_torch_starts(cls, width: int, heads: int, dropout_rate: float = 0) -> "Attention":
        """nn.MultiheadAttention draws its three input projections as one Xavier matrix."""
        attention, bound = cls(width, heads, dropout_rate), (6 / (width + 3 * width)) ** 0.5
        for layer in (attention.query, attention.key, attention.value):
            nn.init.uniform_(layer.weight, -bound, bound)
        return attention

    def forward(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> torch.Tensor:
        return self.from_projected(self.query(queries), keys, values)

    def from_projected(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> torch.Tensor:
        """`queries` have been through `self.query` already."""
        q, k, v = (
            split_heads(x, self.heads) for x in (queries, self.key(keys), self.value(values))
        )
        rate = self._dropout if self.training else 0
        if rate and q.is_cpu:
            return self.out(join_heads(_attend_in_pieces(q, k, v, rate)))
        return self.out(join_heads(scaled_dot_product_attention(q, k, v, dropout_p=rate)))

    def from_one(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """One (bags, 1, width) query's answer, and its (bags, heads, tokens) scores.

        The key and value projections are moved onto the query and the answer, off the tokens.
        """
        q = self.query(query).view(len(query), self.heads, -1)
        by_head = (self.heads, q.shape[2], -1)
        q = q * q.shape[2] ** -0.5
        probes = torch.einsum("bhd,hdw->bhw", q, self.key.weight.view(by_head))
        # The key's bias adds the same to every token's score, which softmax ignores.
        scores = precise(probes @ keys.mT)
        weights = dropout(scores.softmax(dim=2), self._dropout, self.training)
        answer = torch.einsum("bhw,hdw->bhd", weights @ values, self.value.weight.view(by_head))
        answer = answer + weights.sum(dim=2, keepdim=True) * self.value.bias.view(self.heads, -1)
        return self.out(answer.flatten(1)[:, None]), scores


def split_heads(tokens: torch.Tensor, heads: int) -> torch.Tensor:
    """(bags, tokens, width) to (bags, heads, tokens, width / heads)."""
    return tokens.unflatten(2, (heads, -1)).transpose(1, 2)


def join_heads(tokens: torch.Tensor) -> torch.Tensor:
    return tokens.transpose(1, 2).flatten(2)


def convolve_tokens(tokens: torch.Tensor, filters: torch.Tensor) -> torch.Tensor:
    """Along the tokens of (bags, tokens, width), with (heads, 1, length, 1) filters, one a head."""
    heads, _, length, _ = filters.shape
    width = tokens.shape[2]
    weight = filters[:, None].expand(-1, width // heads, -1, -1, -1).flatten(0, 1)
    return conv2d(tokens.mT[..., None], weight, padding=(length // 2, 0), groups=width)[..., 0].mT


def _attend_in_pieces(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, rate: float
) -> torch.Tensor:
    """torch's fused CPU kernel has no dropout, and its fallback keeps every weight three times."""

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return dropout((q @ k.mT).softmax(dim=-1), rate, training=True) @ v

    def piece(*arguments: torch.Tensor) -> torch.Tensor:
        if q.shape[:3].numel() * k.shape[2] <= MOST_WEIGHTS_KEPT:
            return attend(*arguments)
        return checkpoint(attend, *arguments, use_reentrant=False)

    rows = max(WEIGHTS_AT_ONCE // k.shape[2], 1)
    heads = zip((q * q.shape[3] ** -0.5).unbind(1), k.unbind(1), v.unbind(1), strict=True)
    answers = [
        torch.cat([piece(some, keys, values) for some in queries.split(rows, dim=1)], dim=1)
        for queries, keys, values in heads
    ]
    return torch.stack(answers, dim=1)
