"""Turn uint8 tiles into float16 features, on one device."""

import re
import threading
import warnings

import numpy as np
import torch
from torch import nn

from pcmil.errors import EncoderError, reason_for
from pcmil.features.checkpoints import load_network
from pcmil.features.cpu_convolutions import speed_up_convolutions
from pcmil.features.encoder import Encoder
from pcmil.features.networks import pooled
from pcmil.features.preprocessing import Preprocessing
from pcmil.features.recipe import Recipe
from pcmil.features.remote_code import require_trust
from pcmil.features.vit_blocks import speed_up_blocks
from pcmil.features.weights import encoder_of, weights_of
from pcmil.grid import TILE_PX
from pcmil.matrices import speed_up_linear_layers
from pcmil.storage import PathLike, location

# On a CPU a small batch stays in the cache.
PLAIN_BATCH_TILES, OF_INPUT_PX = 8, 224
TUNED_BATCH_TILES = 128
# GPU libraries plan anew for each shape, so a short batch is filled up to a multiple of this.
TUNED_BATCH_STEP = 16
# Tiles times millions of parameters. Below this, compiling is reckoned to cost more than it saves.
WORK_WORTH_COMPILING = 30e6


def load_embedder(
    recipe: Recipe,
    weights: PathLike | None = None,
    device: str = "cpu",
    trust_remote_code: bool = False,
    *,
    expected_tiles: int = 0,
) -> "Embedder":
    """The very encoder that `recipe` describes, or an EncoderError.

    `weights` is a local file or folder, in place of the hub's. Give `expected_tiles` for a long
    job, so that a GPU compiles the network if that will pay.
    """
    encoder = encoder_of(recipe)
    require_trust(encoder, trust_remote_code)  # before anything is downloaded
    path = weights_of(recipe, location(weights, follow_link=False) if weights else None)
    network = load_network(encoder, path, trust_remote_code)
    tuned = device != "cpu"
    embedder = Embedder(encoder, network, recipe.input_px or encoder.input_px, device, tuned)
    if tuned and expected_tiles * encoder.million_parameters >= WORK_WORTH_COMPILING:
        embedder.compile()
    return embedder


class Embedder:
    """Takes over `network`, which it moves to `device` (`cpu` or `cuda`) and may rewrite.

    Threads may share it. If `tuned`, one's tiles reach the GPU while another's are embedded.
    """

    def __init__(
        self, encoder: Encoder, network: nn.Module, input_px: int, device: str, tuned: bool = False
    ) -> None:
        self._encoder, self._input_px, self._device = encoder, input_px, torch.device(device)
        self._on_gpu = self._device.type == "cuda"
        self._precision = getattr(torch, encoder.gpu_precision if self._on_gpu else "float32")
        self._batch_tiles = TUNED_BATCH_TILES
        if not tuned:  # smaller images would spend their time fetching the weights
            self._batch_tiles = PLAIN_BATCH_TILES * max((OF_INPUT_PX // input_px) ** 2, 1)
        self._batch_step, self._turn = TUNED_BATCH_STEP if tuned else 1, threading.Lock()
        self._copying = torch.cuda.Stream(self._device) if tuned and self._on_gpu else None
        self._prepare = Preprocessing(encoder, input_px).to(device)
        self._blocks = speed_up_blocks(network, encoder.pooling == "class token")
        if not self._on_gpu and re.fullmatch(r"resnet\d*(\..*)?", encoder.architecture):
            self._batch_tiles = speed_up_convolutions(network, input_px) or self._batch_tiles
        # Autocast would convert these for every batch. Norms and sums stay in float32.
        for layer in network.modules():
            if tuned and type(layer) is nn.Linear:
                layer.to(device).to(self._precision)
        if not self._on_gpu:
            speed_up_linear_layers(network)
        self._network = network.to(device)
        if input_px != encoder.input_px:
            self._require_size_to_fit()

    def __call__(self, tiles: np.ndarray) -> np.ndarray:
        """(n, side, side, 3) uint8 to (n, width) float16."""
        if not len(tiles):
            return np.empty((0, self._encoder.width), np.float16)
        # Ray's arrays are read-only, and we only read. `catch_warnings` is not for threads.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)
        pixels = torch.from_numpy(np.ascontiguousarray(tiles))
        features = (
            self._overlapped(pixels) if self._copying is not None else self._in_turn(pixels)
        ).numpy()
        if not np.isfinite(features).all():
            raise EncoderError(
                f"{self._encoder} gave values that are undefined or too large for float16. Check "
                "that --weights is whole and belongs to --encoder."
            )
        return features

    def compile(self) -> bool:
        """Fuse a timm ViT's small kernels, and say whether that could be done."""
        if self._blocks is None:
            return False
        self._blocks.set_compiled(True)
        try:
            self._embed(self._blank(self._batch_tiles))
        except Exception as error:  # most often, there is no C compiler
            warnings.warn(f"The encoder runs uncompiled. {reason_for(error)}", stacklevel=2)
            self._blocks.set_compiled(False)
            return False
        return True

    def _in_turn(self, pixels: torch.Tensor) -> torch.Tensor:
        with self._turn:
            return self._embed(pixels.to(self._device)).cpu()

    def _overlapped(self, pixels: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(self._copying):  # waits for this copy, and not for other work
            pixels = pixels.to(self._device)
        done = torch.cuda.Event(blocking=True)
        with self._turn, torch.cuda.device(self._device):
            features = self._embed(pixels).to("cpu", non_blocking=True)
            done.record()
        done.synchronize()
        return features.clone()  # the caller may keep it, and pinned memory is scarce

    @torch.inference_mode()
    def _embed(self, pixels: torch.Tensor) -> torch.Tensor:
        while True:
            try:
                return torch.cat([self._batch(tiles) for tiles in pixels.split(self._batch_tiles)])
            except torch.OutOfMemoryError:
                if self._batch_tiles == 1:
                    raise
                self._batch_tiles //= 2

    def _batch(self, tiles: torch.Tensor) -> torch.Tensor:
        count, step = len(tiles), min(self._batch_step, self._batch_tiles)
        if short := -count % step:
            tiles = torch.cat([tiles, tiles[-1:].expand(short, -1, -1, -1)])
        images = self._prepare(tiles)
        with torch.autocast(self._device.type, self._precision, self._precision != torch.float32):
            return pooled(self._encoder, self._network, images)[:count].half()

    def _blank(self, count: int) -> torch.Tensor:
        return torch.zeros((count, TILE_PX, TILE_PX, 3), dtype=torch.uint8, device=self._device)

    def _require_size_to_fit(self) -> None:
        try:
            if (width := self._embed(self._blank(1)).shape[1]) != self._encoder.width:
                raise ValueError(f"its features would be {width} wide")
        except (AssertionError, RuntimeError, ValueError) as error:
            raise EncoderError(
                f"{self._encoder} cannot be fed {self._input_px} px ({reason_for(error)}). Leave "
                f"out --input-px, or give {self._encoder.input_px}."
            ) from error
