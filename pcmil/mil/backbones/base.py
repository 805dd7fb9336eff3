"""What every backbone provides, and the pieces that they share."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

HIDDEN = 512  # the width that a tile is embedded to
TILES_AT_ONCE = 4096
BAGS_AT_ONCE = 32  # some backbones pad the smallest bag to hundreds of rows


class Backbone(nn.Module):
    """Built as `cls(width, outputs, dropout_rate)`. Two classes have one output."""

    needs_classes = False  # true if it cannot learn a survival time or a number

    def forward(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """One bag of (tiles, width) to its (outputs,) logits and its (tiles,) attention."""
        raise NotImplementedError

    def training_loss(
        self,
        features: torch.Tensor,
        bag_loss: Callable[[torch.Tensor], torch.Tensor],
        label: int | None,
    ) -> torch.Tensor:
        """`bag_loss` takes the logits. `label` is the bag's class, where the task has classes."""
        return bag_loss(self(features)[0])

    def score_bags(
        self, features: torch.Tensor, groupings: Sequence[tuple[torch.Tensor, int]]
    ) -> list[torch.Tensor]:
        """(bags, outputs) for each grouping, which is each tile's bag (or -1) and a count > 0."""
        return [
            torch.stack([self(bag)[0] for bag in _each_bag(features, *grouping)]).float().cpu()
            for grouping in groupings
        ]


class TwoStage(Backbone):
    """Does a slide's work on single tiles once, and scores its bags of equal size together."""

    def per_tile(self, features: torch.Tensor) -> torch.Tensor:
        """(tiles, width) to (tiles, channels). No row depends on another."""
        raise NotImplementedError

    def per_bag(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """(bags, tiles, channels) to (bags, outputs) and (bags, tiles). Bags do not mix."""
        raise NotImplementedError

    def forward(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits, attention = self.per_bag(self.per_tile(features)[None])
        return logits.squeeze(0), attention.squeeze(0)

    def score_bags(
        self, features: torch.Tensor, groupings: Sequence[tuple[torch.Tensor, int]]
    ) -> list[torch.Tensor]:
        tokens = torch.cat([self.per_tile(piece) for piece in features.split(TILES_AT_ONCE)])
        return [self._score_by_size(tokens, *grouping) for grouping in groupings]

    def _score_by_size(
        self, tokens: torch.Tensor, member: torch.Tensor, count: int
    ) -> torch.Tensor:
        tiles, sizes = _tiles_by_bag(member, count)
        starts, logits = sizes.cumsum(0) - sizes, []
        for size in sizes.unique().tolist():
            rows = tiles[starts[sizes == size, None] + torch.arange(size)].to(tokens.device)
            at_once = min(max(TILES_AT_ONCE // size, 1), BAGS_AT_ONCE)
            logits += [self.per_bag(tokens[batch])[0] for batch in rows.split(at_once)]
        return torch.cat(logits).float().cpu()[sizes.argsort(stable=True).argsort()]


def _tiles_by_bag(member: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The tiles of bag 0, then of bag 1 and so on, each in the slide's order; and bags' sizes."""
    member = member.cpu()
    sizes = torch.bincount(member + 1, minlength=count + 1)
    return member.argsort(stable=True)[sizes[0] :], sizes[1:]


def _each_bag(features: torch.Tensor, member: torch.Tensor, count: int) -> Iterator[torch.Tensor]:
    tiles, sizes = _tiles_by_bag(member, count)
    return (features[rows] for rows in tiles.to(features.device).split(sizes.tolist()))


def linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def depthwise(channels: int, size: tuple[int, int], bias: bool = True) -> nn.Conv2d:
    layer = nn.Conv2d(channels, channels, size, padding="same", groups=channels, bias=bias)
    nn.init.xavier_uniform_(layer.weight)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def precise(values: torch.Tensor) -> torch.Tensor:
    """At least float32, for the few steps that autocast's 16 bits would spoil."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def softmax_pool(scores: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """(..., tiles) and (..., tiles, channels) to the weighted mean and its weights."""
    weights = precise(scores).softmax(dim=-1)
    return (weights.unsqueeze(-2) @ tokens).squeeze(-2), weights


def dropout(values: torch.Tensor, rate: float, training: bool) -> torch.Tensor:
    if not (training and rate and values.is_cpu):
        return nn.functional.dropout(values, rate, training)
    mask = dropout_mask(values.shape, rate, values.dtype)
    return values * mask if values.requires_grad else mask.mul_(values)


def dropout_mask(shape: Sequence[int], rate: float, dtype: torch.dtype) -> torch.Tensor:
    """On a CPU torch draws one random number an element. This cuts each draw into four."""
    count = math.prod(shape)
    draws = torch.empty(math.ceil(count / 4), dtype=torch.int64).random_(-(2**63), None)
    levels = draws.view(torch.int16)[:count].view(*shape)
    kept = torch.empty(shape, dtype=dtype)  # comparing into it is far faster than via booleans
    return torch.ge(levels, round(rate * 2**16) - 2**15, out=kept).div_(1 - rate)
