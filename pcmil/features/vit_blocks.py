"""Run a timm ViT's blocks with less work for the same output."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def _advance(
    tokens: torch.Tensor, update: torch.Tensor, scale: nn.Module, norm: nn.Module, layer: nn.Module
) -> tuple[torch.Tensor, torch.Tensor]:
    """Add the last layer's update and compute the next.

    Cut here and not between blocks, each addition compiles into one kernel with the norm after it.
    """
    tokens = tokens + scale(update)
    return tokens, layer(norm(tokens))


class FastBlocks(nn.Module):
    def __init__(self, blocks: nn.Sequential, class_token_only: bool) -> None:
        super().__init__()
        self.blocks: Any = blocks
        self._kept = slice(1 if class_token_only else None)
        self._advance: Callable[..., tuple[torch.Tensor, torch.Tensor]] = _advance

    def set_compiled(self, compiled: bool) -> None:
        """All blocks share two small graphs, which take seconds where the whole takes a minute."""
        self._advance = _compiled_for_any_batch() if compiled else _advance

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        first, last = self.blocks[0], self.blocks[-1]
        update = first.attn(first.norm1(tokens))
        for block, following in zip(self.blocks, self.blocks[1:], strict=False):
            tokens, update = self._advance(tokens, update, block.ls1, block.norm2, block.mlp)
            tokens, update = self._advance(
                tokens, update, block.ls2, following.norm1, following.attn
            )
        # Nothing mixes tokens after the last attention, so those that are not pooled stop here.
        tokens, update = tokens[:, self._kept], update[:, self._kept]
        tokens, update = _advance(tokens, update, last.ls1, last.norm2, last.mlp)
        return tokens + last.ls2(update)


def speed_up_blocks(network: Any, class_token_only: bool) -> FastBlocks | None:
    """In place, for inference. None if `network` is not one of timm's plain ViTs."""
    if type(network).__module__ != "timm.models.vision_transformer":
        return None
    from timm.models.vision_transformer import Block

    if any(type(block) is not Block for block in network.blocks):
        return None
    network.blocks = FastBlocks(network.blocks, class_token_only)
    return network.blocks


def _compiled_for_any_batch() -> Callable[..., tuple[torch.Tensor, torch.Tensor]]:
    # Starting a pool of compilers would take longer than these few kernels do.
    compiled = torch.compile(_advance, options={"compile_threads": 1})

    def advance(tokens: torch.Tensor, update: torch.Tensor, *layers: nn.Module) -> Any:
        for tensor in (tokens, update):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(tokens, update, *layers)

    return advance
