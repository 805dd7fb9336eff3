"""ABMIL's exact output, with an unbiased gradient that passes through only a few tiles.

The pooled vector's gradient is a mean over tiles, weighted by their attention. So tiles that are
drawn by attention estimate it, and the others need no backward pass.
"""

from typing import Any

import torch

from pcmil.matrices import product
from pcmil.mil.backbones.abmil import ABMIL, ATTENTION
from pcmil.mil.backbones.base import dropout_mask

DRAWS = 64


def logits_with_sampled_gradient(backbone: ABMIL, inputs: torch.Tensor) -> torch.Tensor:
    """On a CPU, in training."""
    if len(inputs) <= 2 * DRAWS:  # the second forward pass would cost what is saved
        return backbone(inputs)[0]
    kept = dropout_mask((len(inputs), ATTENTION), backbone.dropout_rate, inputs.dtype)
    with torch.no_grad():
        hidden = backbone.embed(inputs).relu_()
        attention = backbone.score(backbone.content_of(hidden).mul_(kept)).squeeze(1).softmax(dim=0)
        pooled = attention @ hidden
    tiles, shares = draw_tiles(attention)
    embed = backbone.embed
    hidden = _Embedded.apply(embed.weight, embed.bias, inputs[tiles], hidden[tiles]).relu()
    scores = backbone.score(backbone.content_of(hidden) * kept[tiles])
    # Zero in value, with the pooled vector's gradient.
    change = shares @ (hidden + (hidden.detach() - pooled) * scores)
    return backbone.head(pooled + (change - change.detach()))


class _Embedded(torch.autograd.Function):
    """Gives a linear layer its gradient, from outputs that are known and not computed again."""

    @staticmethod
    def forward(
        ctx: Any, _weight: object, _bias: object, inputs: torch.Tensor, outputs: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(inputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return product(gradient.T, ctx.saved_tensors[0].T), gradient.sum(dim=0), None, None


def draw_tiles(attention: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Evenly along the attention's running sum, which varies less than independent draws do."""
    marks = (torch.arange(DRAWS) + torch.rand((), dtype=torch.float64)).double() / DRAWS
    drawn = torch.searchsorted(attention.double().cumsum(0)[:-1], marks)
    tiles, counts = drawn.unique_consecutive(return_counts=True)
    return tiles, counts.to(attention.dtype) / DRAWS
