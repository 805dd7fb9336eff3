import copy
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import timm
import torch
from builders import run_pcmil, section, texture, write_cohort, write_slide
from PIL import Image
from torch import nn
from torchvision import transforms

from pcmil.errors import EncoderError
from pcmil.features.cpu_convolutions import WinogradConvolution
from pcmil.features.embedding import Embedder
from pcmil.features.encoders import ENCODERS
from pcmil.features.networks import build_network, load_network
from pcmil.slides.slide import open_slide
from pcmil.slides.tiling import read_tiles

TILES = np.stack([texture(256, 256, seed=seed) for seed in range(11)])
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def embedder(name, weights, device="cpu"):
    return Embedder(ENCODERS[name], load_network(name, weights), 224, device)


def cosines(a, b):
    return torch.cosine_similarity(torch.as_tensor(a).float(), torch.as_tensor(b).float()).numpy()


@pytest.mark.parametrize(("height", "width"), [(1, 1), (7, 7), (14, 9), (28, 28), (40, 37)])
def test_winograd_convolution_is_the_plain_convolution(height, width):
    torch.manual_seed(0)
    plain, images = nn.Conv2d(5, 6, 3, padding=1), torch.randn(3, 5, height, width)
    torch.testing.assert_close(WinogradConvolution(plain)(images), plain(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_resnet18_gives_what_timm_and_torchvision_give(hub_weights, device):
    path = hub_weights("resnet18")
    plain = timm.create_model("resnet18", checkpoint_path=path).eval()
    plain.reset_classifier(0)
    normalise = transforms.Normalize(plain.pretrained_cfg["mean"], plain.pretrained_cfg["std"])
    prepare = transforms.Compose([transforms.Resize(224), transforms.ToTensor(), normalise])
    with torch.no_grad():
        expected = plain(torch.stack([prepare(Image.fromarray(tile)) for tile in TILES]))
    ours = embedder("resnet18", path, device)(TILES)
    assert cosines(ours, expected).min() > (0.99999 if device == "cpu" else 0.99)
    assert np.linalg.norm(ours.astype("f4")) == pytest.approx(float(expected.norm()), rel=0.01)


@pytest.mark.parametrize("device", DEVICES)
def test_dinov2_gives_what_transformers_gives(hub_weights, device):
    import transformers

    path = hub_weights("dinov2-small")
    processor = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small")
    plain = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
    with torch.no_grad():
        expected = plain(**processor(list(TILES[:3]), return_tensors="pt")).pooler_output
    np.testing.assert_allclose(
        embedder("dinov2-small", path, device)(TILES[:3]), expected, atol=0.03
    )


def test_uni2_h_has_its_published_size():
    with torch.device("meta"):
        network = build_network(ENCODERS["uni2-h"])
        assert network(torch.empty(1, 3, 224, 224)).shape == (1, 1536)
    assert round(sum(parameter.numel() for parameter in network.parameters()) / 1e6) == 681


def test_uni2_h_loads_from_a_torch_file(tmp_path, monkeypatch):
    one_block = copy.deepcopy(ENCODERS["uni2-h"])
    one_block.arguments["depth"] = 1
    monkeypatch.setitem(ENCODERS, "uni2-h", one_block)
    network = build_network(one_block).eval()
    torch.save(network.state_dict(), tmp_path / "pytorch_model.bin")
    expected = Embedder(one_block, network, 224, "cpu")(TILES[:2])
    assert (embedder("uni2-h", tmp_path / "pytorch_model.bin")(TILES[:2]) == expected).all()


def test_weights_of_another_network_are_refused(weights, tmp_path):
    (tmp_path / "page.bin").write_text("<html>Access denied</html>")
    for name in ("dinov2-small", "uni2-h"):
        with pytest.raises(EncoderError, match=f"does not hold the weights of {name}"):
            load_network(name, weights)
    torch.save(timm.create_model("resnet34").state_dict(), tmp_path / "deeper.bin")
    with pytest.raises(EncoderError, match=r"differ in layer1\.2"):
        load_network("resnet18", tmp_path / "deeper.bin")
    with pytest.raises(EncoderError, match="not a file of tensors"):
        load_network("resnet18", tmp_path / "page.bin")


def test_without_the_gated_weights_the_default_says_how_to_go_on(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    write_slide("a.tif", section())
    outcome = run_pcmil(
        "extract", write_cohort("c.csv", [{"slide_id": "a", "path": "a.tif"}]), "store"
    )
    assert outcome.returncode == 1
    for hint in ("huggingface.co/MahmoodLab/UNI2-h", "HF_TOKEN", "--weights", "--encoder resnet18"):
        assert hint in outcome.stderr
    assert "Traceback" not in outcome.stderr
    assert not Path("store").exists()


def test_features_agree_with_tridents_at_20x_and_40x(samples, hub_weights, tmp_path):
    mosaic = samples.parent / "tools/mosaic_cohort.py"
    subprocess.run([sys.executable, mosaic, tmp_path, "--slides", "8"], check=True)
    embed = embedder("resnet18", hub_weights("resnet18"))
    for name, at_least in (("001", 0.999), ("007", 0.995)):
        folder = samples / "features/trident/20x_256px_0px_overlap/features_resnet18"
        with h5py.File(folder / f"{name}.h5") as file:
            corners, theirs = file["coords"][::10], file["features"][::10]
        slide = open_slide(tmp_path / f"slides/{name}.svs")
        tiles, _ = read_tiles(slide.level_for(0.5 / slide.mpp), corners, 128 / slide.mpp, 256)
        assert np.median(cosines(embed(tiles), theirs)) >= at_least
