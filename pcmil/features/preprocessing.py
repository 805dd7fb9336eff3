"""From uint8 tiles to what a network is fed, as the encoder's own library would make it."""

import torch
from torch import nn
from torch.nn import functional

from pcmil.features.encoder import Encoder


class Preprocessing(nn.Module):
    """(n, side, side, 3) uint8 to (n, 3, input_px, input_px) float32."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, encoder: Encoder, input_px: int) -> None:
        super().__init__()
        self._side, self._method = round(input_px / encoder.crop_share), encoder.interpolation
        # The two libraries split an odd margin differently.
        margin = (self._side - input_px) / 2
        start = round(margin) if encoder.library == "timm" else int(margin)
        self._kept = slice(start, start + input_px)
        self.register_buffer("mean", 255 * torch.tensor(encoder.mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(encoder.std).view(3, 1, 1))

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        images = tiles.permute(0, 3, 1, 2)
        if images.shape[-1] != self._side:
            images = self._resized(images)
        return (images[..., self._kept, self._kept] - self.mean) / self.std

    def _resized(self, images: torch.Tensor) -> torch.Tensor:
        if images.is_cpu:  # only the CPU resizes uint8, and there it is what Pillow gives
            return functional.interpolate(images, self._side, mode=self._method, antialias=True)
        return resized_in_float(images, self._side, self._method)


def resized_in_float(images: torch.Tensor, side: int, method: str) -> torch.Tensor:
    """Rounded after each axis as Pillow does, because convolutional networks can tell."""
    images = images.to(torch.float32, memory_format=torch.contiguous_format)
    for size in ((images.shape[-2], side), (side, side)):
        images = functional.interpolate(images, size, mode=method, antialias=True)
        images = images.add_(0.5).floor_().clamp_(0, 255)
    return images
