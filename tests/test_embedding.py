"""The Embedder's fast paths against the plain network. Nothing here needs a download."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from encoder_builders import (
    DEVICES,
    TILES,
    cosines,
    lively_network,
    needs_gpu,
    plainly_prepared,
    shallow,
)
from PIL import Image
from torch import nn

from pcmil.errors import EncoderError
from pcmil.features import embedding
from pcmil.features.cpu_convolutions import POINTS, WinogradConvolution
from pcmil.features.embedding import Embedder
from pcmil.features.encoders import ENCODERS
from pcmil.features.networks import pooled
from pcmil.features.preprocessing import resized_in_float

# The relative error that each precision allows. Features are float16 in any case.
ERRORS = {"float32": 2e-3, "float16": 4e-3, "bfloat16": 2e-2}


def small_vit(**values):
    encoder = ENCODERS["uni2-h"]
    arguments = encoder.arguments | {"embed_dim": 96, "num_heads": 3, "depth": 3}
    return encoder.model_copy(update={"arguments": arguments, "width": 96, **values})


def plain_features(encoder, network, tiles):
    with torch.inference_mode():
        return pooled(encoder, network, plainly_prepared(encoder, tiles)).numpy()


def error(ours, expected):
    return (np.linalg.norm(ours - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.parametrize(("height", "width"), [(1, 1), (7, 7), (14, 9), (28, 28), (40, 37)])
@pytest.mark.parametrize("side", POINTS)
def test_winograd_convolution_is_the_plain_convolution(height, width, side):
    torch.manual_seed(0)
    plain, images = nn.Conv2d(5, 6, 3, padding=1), torch.randn(3, 5, height, width)
    ours, expected = WinogradConvolution(plain, side)(images), plain(images)
    assert ours.shape == expected.shape
    assert (ours - expected).norm() / expected.norm() < 1e-4  # a fifth of float16's rounding


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
def test_the_resizing_for_gpus_gives_pillows_pixels(method, device):
    tile = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    expected = np.asarray(
        Image.fromarray(tile).resize((224, 224), Image.Resampling[method.upper()])
    )
    ours = resized_in_float(torch.from_numpy(tile).to(device).permute(2, 0, 1)[None], 224, method)
    assert abs(ours[0].permute(1, 2, 0).cpu().numpy() - expected).mean() < 0.1  # ties


@pytest.mark.parametrize("device", DEVICES)
def test_a_vits_shortcuts_give_timms_class_token(device):
    encoder = small_vit(gpu_precision="float32")
    network = lively_network(encoder)
    with torch.inference_mode():
        expected = network(plainly_prepared(encoder, TILES)).numpy()
        without_last = copy.deepcopy(network)
        without_last.blocks[-1].mlp.fc2.weight.zero_()
        assert error(plain_features(encoder, without_last, TILES), expected) > 0.02
    assert error(Embedder(encoder, network, 224, device)(TILES), expected) < ERRORS["float32"]


@pytest.mark.parametrize("device", DEVICES)
def test_the_mean_of_patches_leaves_out_the_registers(device):
    encoder = small_vit(pooling="class token and mean", width=192, gpu_precision="float32")
    network = lively_network(encoder)
    with torch.inference_mode():
        tokens = network.forward_features(plainly_prepared(encoder, TILES))
    expected = torch.cat([tokens[:, 0], tokens[:, -16 * 16 :].mean(1)], 1).numpy()
    assert error(Embedder(encoder, network, 224, device)(TILES), expected) < ERRORS["float32"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tuned", [False, True])
def test_a_feature_does_not_depend_on_other_tiles_or_threads(device, tuned):
    encoder = small_vit(gpu_precision="float32")
    embed = Embedder(encoder, lively_network(encoder), 112, device, tuned)
    alone = np.concatenate([embed(tile[None]) for tile in TILES]).astype("f4")
    sizes = (3, 9, 20, 1) if device == "cpu" else (300, 17, 256, 1, 129, 256, 256, 40)
    picks = [np.random.default_rng(size).integers(len(TILES), size=size) for size in sizes]
    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(lambda pick: embed(TILES[pick]), picks))
    assert error(np.concatenate(together), alone[np.concatenate(picks)]) < 1e-3
    assert error(alone[1:], alone[:-1]) > 1e-2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layer", ["norm", "blocks.0.mlp.fc1"])
def test_overflow_is_refused(device, layer):
    encoder = small_vit(gpu_precision="float16")
    network = lively_network(encoder)
    network.get_submodule(layer).weight.mul_(1e6 if layer == "norm" or device == "cuda" else 1e30)
    with pytest.raises(EncoderError, match="too large for float16"):
        Embedder(encoder, network, 224, device)(TILES[:2])


def test_an_input_size_that_the_network_cannot_take_is_refused():
    with pytest.raises(EncoderError, match=r"cannot be fed 100 px.*Leave out --input-px"):
        Embedder(small_vit(), lively_network(small_vit()), 100, "cpu")


def test_batches_shrink_until_they_fit_in_memory(monkeypatch):
    def with_little_memory(encoder, network, images):
        if len(images) > 2:
            raise torch.OutOfMemoryError
        return pooled(encoder, network, images)

    embed = Embedder(small_vit(), lively_network(small_vit()), 56, "cpu")
    expected = embed(TILES).astype("f4")
    monkeypatch.setattr(embedding, "pooled", with_little_memory)
    assert error(embed(TILES), expected) < 1e-3


def test_where_compiling_fails_the_network_runs_as_it_is(monkeypatch):
    def without_a_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    embed = Embedder(small_vit(), lively_network(small_vit()), 56, "cpu")
    expected = embed(TILES)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: without_a_compiler)
    with pytest.warns(UserWarning, match="runs uncompiled.*C compiler"):
        assert not embed.compile()
    assert (embed(TILES) == expected).all()


@needs_gpu
@pytest.mark.parametrize(
    "name",
    ["uni2-h", "uni", "virchow2", "midnight", "kaiko-vits8", "dinov3-small", "resnet50-clam"],
)
@pytest.mark.parametrize("tuned", [False, True])
def test_a_gpu_gives_what_a_cpu_gives_in_float32(name, tuned):
    encoder = shallow(name, depth=2)
    network = lively_network(encoder)
    expected = plain_features(encoder, network, TILES)
    ours = Embedder(encoder, network, 224, "cuda", tuned)(TILES)
    print(f"{name}: error {error(ours, expected):.5f}, cosine {cosines(ours, expected).min():.6f}")
    assert error(ours, expected) < ERRORS[encoder.gpu_precision]


@needs_gpu
@pytest.mark.parametrize("name", ["uni2-h", "virchow2"])
def test_compiled_blocks_give_what_a_cpu_gives_at_any_batch_size(name):
    encoder = shallow(name, depth=3)
    network = lively_network(encoder)
    expected = plain_features(encoder, network, TILES)
    embed = Embedder(encoder, network, 224, "cuda", tuned=True)
    assert embed.compile()
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in (1, 40, 300):
            pick = np.arange(size) % len(TILES)
            assert error(embed(TILES[pick]), expected[pick]) < ERRORS[encoder.gpu_precision]
