"""Rewrite a ResNet so that a CPU does less arithmetic for the same output."""

import math
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from pcmil import matrices

# With fewer channels the transforms cost what the multiplications save.
MIN_WINOGRAD_CHANNELS = 64
# Below this, the last maps are smaller than one of its blocks.
MIN_WINOGRAD_INPUT_PX = 128
# The transforms are bound by memory, so large maps go a few at a time to stay in the cache.
PIXELS_AT_ONCE = 56 * 56

# By a block's side, the points that it is interpolated from, besides infinity. The first must be 1.
POINTS = {4: (1, 0, -1, 1 / 2, -2), 7: (1, 0, -1, 1 / 2, -1 / 2, 2, -2, -1 / 4)}
# At 224 px every map's side is a multiple of 7. Wider layers would wait for their larger weights.
FITS_LARGE_BLOCKS_PX, MAX_LARGE_BLOCK_CHANNELS = 224, 256
# By timm's names. A few tiles' maps fill the cache there, whereas the later stages need a large
# batch to be worth fetching their weights.
EARLY_STAGES = ("conv1", "bn1", "act1", "maxpool", "layer1", "layer2")
EARLY_TILES, LATE_TILES = 4, 32


def speed_up_convolutions(network: nn.Module, input_px: int = 224) -> int | None:
    """In place. Return the size of batch that then suits it, if it has one.

    Assumes that a batch norm declared right after a convolution also runs there.
    """
    for parent in list(network.modules()):
        children = list(parent.named_children())
        for (name, layer), (next_name, following) in pairwise(children):
            if type(layer) is nn.Conv2d and type(following) is nn.BatchNorm2d:
                fused = fuse_conv_bn_eval(layer, following)
                fused.weight.data = fused.weight.data.contiguous(memory_format=torch.channels_last)
                suits = input_px >= MIN_WINOGRAD_INPUT_PX and _suits(fused)
                is_narrow = layer.in_channels <= MAX_LARGE_BLOCK_CHANNELS
                side = 7 if is_narrow and input_px % FITS_LARGE_BLOCKS_PX == 0 else 4
                setattr(parent, name, WinogradConvolution(fused, side) if suits else fused)
                setattr(parent, next_name, nn.Identity())
    if input_px < MIN_WINOGRAD_INPUT_PX or not all(hasattr(network, n) for n in EARLY_STAGES):
        return None
    early = _InPieces(*(getattr(network, name) for name in EARLY_STAGES))
    for name in EARLY_STAGES:
        setattr(network, name, early if name == EARLY_STAGES[0] else nn.Identity())
    return LATE_TILES


class _InPieces(nn.Sequential):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        whole = super().forward
        return torch.cat([whole(piece) for piece in images.split(EARLY_TILES)])


def _suits(layer: nn.Conv2d) -> bool:
    shape = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups)
    plain = shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1)
    return plain and layer.in_channels >= MIN_WINOGRAD_CHANNELS


class WinogradConvolution(nn.Module):
    """A 3 x 3 convolution that makes a square block with (side + 2)² products in place of 9 side².

    PyTorch's own convolution already runs at the CPU's peak rate, so only fewer products help.
    """

    def __init__(self, layer: nn.Conv2d, side: int) -> None:
        super().__init__()
        kernel = _evaluation(POINTS[side], 3)
        weight = torch.einsum("ai,bj,ocij->abco", kernel, kernel, layer.weight.detach().double())
        self.weight = weight.flatten(0, 1).float().contiguous()  # (products, in, out)
        self.bias = torch.zeros(()) if layer.bias is None else layer.bias.detach()
        self.transform = _evaluation(POINTS[side], side + 2).inverse().T.float().contiguous()
        self.inverse = _evaluation(POINTS[side], side).T.float().contiguous()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        at_once = max(PIXELS_AT_ONCE // math.prod(images.shape[2:]), 1)
        parts = [self._convolve(part) for part in images.split(at_once)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _convolve(self, images: torch.Tensor) -> torch.Tensor:
        (count, channels, height, width), (side, span) = images.shape, self.inverse.shape
        rows, columns = math.ceil(height / side), math.ceil(width / side)
        margins = (0, 0, 1, side * columns - width + 1, 1, side * rows - height + 1)
        padded = functional.pad(images.permute(0, 2, 3, 1), margins)
        blocks = padded.unfold(1, span, side).unfold(2, span, side).permute(4, 5, 0, 1, 2, 3)
        terms = _along_both(self.transform, blocks).view(span * span, -1, channels)
        products = matrices.products(terms, self.weight)
        products[0] += self.bias  # that of the point (1, 1), which every output adds once
        blocks = _along_both(self.inverse, products).view(side, side, count, rows, columns, -1)
        output = blocks.permute(2, 3, 0, 4, 1, 5).reshape(count, side * rows, side * columns, -1)
        return output[:, :height, :width].permute(0, 3, 1, 2)


def _evaluation(points: tuple[float, ...], terms: int) -> torch.Tensor:
    """From a polynomial's coefficients to its values at `points`, and then its highest one."""
    powers = torch.tensor(points, dtype=torch.float64)[:, None] ** torch.arange(terms)
    return torch.cat([powers, torch.eye(terms)[-1:]])


def _along_both(matrix: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
    """Apply it down and across blocks, whose pixels are the leading axes."""
    outputs, inputs = matrix.shape
    return matrix @ (matrix @ blocks.reshape(inputs, -1)).view(outputs, inputs, -1)
