"""Rewrite a ResNet so that a CPU does less arithmetic for the same output."""

import math
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

# With fewer channels the transforms cost what the multiplications save.
MIN_WINOGRAD_CHANNELS = 64
# Below this, the last maps are smaller than one of its blocks.
MIN_WINOGRAD_INPUT_PX = 128
# The transforms are bound by memory, so large maps go a few at a time to stay in the cache.
PIXELS_AT_ONCE = 56 * 56

# Winograd's F(4, 3), from interpolation at 0, ±1, ±2 and infinity.
_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))
_POINT_ONE_ONE = 7  # the one term of 36 that every output adds once


def speed_up_convolutions(network: nn.Module, input_px: int = 224) -> None:
    """In place. Assumes that a batch norm declared right after a convolution also runs there."""
    for parent in list(network.modules()):
        children = list(parent.named_children())
        for (name, layer), (next_name, following) in pairwise(children):
            if type(layer) is nn.Conv2d and type(following) is nn.BatchNorm2d:
                fused = fuse_conv_bn_eval(layer, following)
                fused.weight.data = fused.weight.data.contiguous(memory_format=torch.channels_last)
                suits = input_px >= MIN_WINOGRAD_INPUT_PX and _suits(fused)
                setattr(parent, name, WinogradConvolution(fused) if suits else fused)
                setattr(parent, next_name, nn.Identity())


def _suits(layer: nn.Conv2d) -> bool:
    shape = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups)
    plain = shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1)
    return plain and layer.in_channels >= MIN_WINOGRAD_CHANNELS


class WinogradConvolution(nn.Module):
    """A 3 x 3 convolution that makes each 4 x 4 output block with 36 products in place of 144.

    PyTorch's own convolution already runs at the CPU's peak rate, so only fewer products help.
    """

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        kernel = torch.tensor(_KERNEL, dtype=torch.float64)
        weight = torch.einsum("ai,bj,ocij->abco", kernel, kernel, layer.weight.detach().double())
        self.weight = weight.flatten(0, 1).float().contiguous()  # (36, in, out)
        self.bias = torch.zeros(()) if layer.bias is None else layer.bias.detach()
        self.transform = torch.tensor(_INPUT, dtype=torch.float32)
        output = torch.tensor(_OUTPUT, dtype=torch.float32)
        self.inverse = torch.kron(output, output)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        at_once = max(PIXELS_AT_ONCE // math.prod(images.shape[2:]), 1)
        parts = [self._convolve(part) for part in images.split(at_once)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _convolve(self, images: torch.Tensor) -> torch.Tensor:
        count, channels, height, width = images.shape
        rows, columns = math.ceil(height / 4), math.ceil(width / 4)
        margins = (0, 0, 1, 4 * columns - width + 1, 1, 4 * rows - height + 1)
        padded = functional.pad(images.permute(0, 2, 3, 1), margins)
        blocks = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3).reshape(6, -1)
        terms = self.transform @ (self.transform @ blocks).view(6, 6, -1)
        products = torch.bmm(terms.view(36, -1, channels), self.weight)
        products[_POINT_ONE_ONE] += self.bias
        blocks = (self.inverse @ products.view(36, -1)).view(4, 4, count, rows, columns, -1)
        output = blocks.permute(2, 3, 0, 4, 1, 5).reshape(count, 4 * rows, 4 * columns, -1)
        return output[:, :height, :width].permute(0, 3, 1, 2)
