"""Nyström attention (Xiong et al., 2021), as TransMIL and one of the RRTs use it."""

import torch
from torch import nn
from torch.nn.functional import pad, scaled_dot_product_attention

from pcmil.mil.backbones.attention import convolve_tokens, join_heads, split_heads
from pcmil.mil.backbones.base import HIDDEN, depthwise, dropout, linear, precise

LANDMARKS, ITERATIONS, FILTER_LENGTH = 256, 6, 33


class NystromAttention(nn.Module):
    def __init__(self, heads: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (linear(HIDDEN, HIDDEN, bias=False) for _ in range(3))
        self.nearby = depthwise(heads, (FILTER_LENGTH, 1), bias=False)
        self.out = linear(HIDDEN, HIDDEN)
        self.heads = heads

    def forward(self, tokens: torch.Tensor, first_only: bool = False) -> torch.Tensor:
        """(bags, tokens, HIDDEN) to the same, or to the first token's row alone."""
        padding = -tokens.shape[1] % LANDMARKS
        segment = (tokens.shape[1] + padding) // LANDMARKS
        # Landmarks that hold only padding are all alike, so the last stands for the others.
        repeats = max(padding // segment - 1, 0)
        means = pad(tokens, (0, 0, padding - repeats * segment, 0))
        means = means.unflatten(1, (-1, segment)).mean(dim=2)

        # The projections have no bias, so padding can follow them.
        values = self.value(tokens)
        k, v = (self._heads(x, padding) for x in (self.key(tokens), values))
        q = self._heads(self.query(tokens[:, :1] if first_only else tokens))
        q_marks, k_marks = self._heads(self.query(means)), self._heads(self.key(means), repeats)

        gathered = scaled_dot_product_attention(q_marks, k, v)  # (bags, heads, marks, width)
        mixed = _through_inverse(q_marks, k_marks, gathered).to(q.dtype)
        mixed = torch.cat([mixed[:, :, :1].expand(-1, -1, repeats, -1), mixed], dim=2)
        answer = join_heads(scaled_dot_product_attention(q, k_marks, mixed))

        reach = q.shape[2] + FILTER_LENGTH // 2
        nearby = convolve_tokens(values[:, :reach], self.nearby.weight)[:, : q.shape[2]]
        return self.out(answer + nearby)

    def _heads(self, tokens: torch.Tensor, zeros_in_front: int = 0) -> torch.Tensor:
        padded = pad(tokens, (0, 0, zeros_in_front, 0)) if zeros_in_front else tokens
        return split_heads(padded, self.heads)


class NystromBlock(nn.Module):
    def __init__(self, heads: int, dropout_rate: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(HIDDEN)
        self.attention = NystromAttention(heads)
        self._dropout = dropout_rate

    def forward(self, tokens: torch.Tensor, first_only: bool = False) -> torch.Tensor:
        update = self.attention(self.norm(tokens), first_only)
        return tokens[:, : update.shape[1]] + dropout(update, self._dropout, self.training)


def _through_inverse(q: torch.Tensor, k: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Multiply `values` by the approximate pseudo-inverse of softmax(q k^T).

    `k` has every landmark, while `q` and `values` have the repeated first one once. Weighting
    its column by its copies gives the same products on a smaller matrix: 66 rows for 64 tiles.
    """
    repeats = k.shape[2] - q.shape[2]
    with torch.autocast(q.device.type, enabled=False):
        q, k, values = precise(q), precise(k), precise(values)
        kernel = (q * q.shape[3] ** -0.5 @ k.mT).softmax(dim=3)[..., repeats:]
        copies = pad(q.new_ones(q.shape[2] - 1), (1, 0), value=repeats + 1)
        transposed = kernel.mT * copies
        # Rows sum to 1, which leaves the columns. The maximum is a bag's own, not a batch's.
        start = transposed / transposed.sum(dim=3, keepdim=True).amax(dim=(1, 2), keepdim=True)
        a, z = (kernel * copies).flatten(0, 1), start.flatten(0, 1)
        for _ in range(ITERATIONS):  # Z (13 - AZ (15 - AZ (7 - AZ))) / 4, from the inside
            az = torch.bmm(a, z)
            inner = torch.baddbmm(az, az, az, beta=7, alpha=-1)
            inner = torch.baddbmm(az, az, inner, beta=15, alpha=-1)
            z = torch.baddbmm(z, z, inner, beta=13 / 4, alpha=-1 / 4)
        return z.view(kernel.shape) @ values
