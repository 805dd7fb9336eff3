"""Turn uint8 tiles into float16 features, on one device."""

import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from pcmil.features.cpu_convolutions import speed_up_convolutions
from pcmil.features.encoders import Encoder
from pcmil.features.networks import pooled

# On a CPU a small batch stays in the cache.
BATCH_TILES = {"cpu": 8, "cuda": 64}


class Embedder:
    """Takes over `network`, which it moves to `device` and may rewrite."""

    def __init__(self, encoder: Encoder, network: nn.Module, input_px: int, device: str) -> None:
        self._encoder, self._input_px, self._device = encoder, input_px, device
        self._precision = getattr(torch, encoder.gpu_precision if device == "cuda" else "float32")
        if device == "cpu":
            speed_up_convolutions(network)
        self._network = network.to(device)
        self._mean, self._std = (
            255 * torch.tensor(values, device=device).view(3, 1, 1)
            for values in (encoder.mean, encoder.std)
        )

    @torch.inference_mode()
    def __call__(self, tiles: np.ndarray) -> np.ndarray:
        """(n, side, side, 3) uint8 to (n, width) float16."""
        if not len(tiles):
            return np.empty((0, self._encoder.width), np.float16)
        with warnings.catch_warnings(action="ignore"):  # Ray's arrays are read-only; we only read
            batches = torch.from_numpy(tiles).split(BATCH_TILES[self._device])
        with torch.autocast(self._device, self._precision, self._precision != torch.float32):
            features = [
                pooled(self._encoder, self._network, self._prepare(batch)).half()
                for batch in batches
            ]
        return torch.cat(features).cpu().numpy()

    def _prepare(self, tiles: torch.Tensor) -> torch.Tensor:
        images = tiles.to(self._device).permute(0, 3, 1, 2)
        side = round(self._input_px / self._encoder.crop_share)
        if side != images.shape[-1]:
            # Only the CPU resizes uint8, and there it is both faster and what Pillow gives.
            images = images if self._device == "cpu" else images.float()
            images = functional.interpolate(
                images, side, mode=self._encoder.interpolation, antialias=True
            ).clamp(0, 255)
        kept = slice((side - self._input_px) // 2, (side + self._input_px) // 2)
        return (images[..., kept, kept] - self._mean) / self._std
