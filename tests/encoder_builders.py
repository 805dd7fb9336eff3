"""Small networks with random weights, and the plain way to feed them."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import texture, write_text
from PIL import Image
from torchvision import transforms

from pcmil.features.encoders import ENCODERS
from pcmil.features.networks import build_network

TILES = np.stack([texture(256, 256, seed=seed) for seed in range(11)])
big_download = pytest.mark.skipif(
    "PCMIL_TEST_DOWNLOADS" not in os.environ, reason="PCMIL_TEST_DOWNLOADS is not set"
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def cosines(a, b):
    return torch.cosine_similarity(torch.as_tensor(a).float(), torch.as_tensor(b).float()).numpy()


def shallow(name, depth=1):
    encoder = ENCODERS[name]
    if name.startswith("resnet"):
        return encoder
    key = "depth" if encoder.library == "timm" else "num_hidden_layers"
    return encoder.model_copy(update={"arguments": encoder.arguments | {key: depth}})


def lively_network(encoder):
    """One in which every layer counts: a new LayerScale, of 1e-5, would hide a block's errors."""
    torch.manual_seed(0)
    with torch.device("meta" if encoder.architecture.startswith("vit_") else "cpu"):
        network = build_network(encoder).eval().requires_grad_(False)
    if next(network.parameters()).is_meta:
        network.to_empty(device="cpu")
    for name, tensor in network.named_parameters():
        if tensor.ndim == 1 and not name.endswith("bias"):
            tensor.uniform_(0.2, 1)
        else:
            bound = (3 / tensor[0].numel()) ** 0.5 if tensor.ndim in (2, 4) else 0.1
            tensor.uniform_(-bound, bound)
    return network


def transformed(transform, tiles):
    return torch.stack([transform(Image.fromarray(tile)) for tile in tiles])


def plainly_prepared(encoder, tiles):
    method = transforms.InterpolationMode(encoder.interpolation)
    steps = [transforms.Resize(round(224 / encoder.crop_share), method), transforms.CenterCrop(224)]
    steps += [transforms.ToTensor(), transforms.Normalize(encoder.mean, encoder.std)]
    return transformed(transforms.Compose(steps), tiles)


def save_processor(folder, **settings):
    settings = {"image_processor_type": "ViTImageProcessor", "size": 32} | settings
    write_text(f"{folder}/preprocessor_config.json", json.dumps(settings))


def model_with_its_own_code(folder):
    """Its code leaves a file called `ran` in the folder whenever it is imported."""
    folder = Path(folder).absolute()
    write_text(folder / "parts.py", "GAIN = 2\n")
    write_text(
        folder / "own.py",
        f"""
import pathlib, torch, transformers
from .parts import GAIN

pathlib.Path({str(folder / "ran")!r}).touch()

class Config(transformers.PreTrainedConfig):
    model_type = "own"

class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.mix = torch.nn.Linear(3, config.size, bias=False)

    def forward(self, pixel_values):
        return {{"pooler_output": GAIN * self.mix(pixel_values.mean((2, 3)))}}
""",
    )
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    config = {"model_type": "own", "size": 3, "auto_map": classes}
    write_text(folder / "config.json", json.dumps(config))
    save_processor(folder)
    torch.save({"mix.weight": torch.eye(3)}, folder / "pytorch_model.bin")
    return folder
