"""The encoders that have names, and their weights."""

import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from builders import run_pcmil, section, write_cohort, write_slide
from encoder_builders import DEVICES, TILES, big_download, cosines, shallow, transformed
from torchvision import models, transforms

import pcmil
from pcmil.errors import EncoderError
from pcmil.features.checkpoints import load_network
from pcmil.features.embedding import Embedder
from pcmil.features.encoders import ENCODERS
from pcmil.features.networks import build_network, pooled
from pcmil.features.recipe import Recipe
from pcmil.slides.slide import open_slide
from pcmil.slides.tiling import read_tiles

# The width and the millions of parameters, as quoted for each model or for its architecture.
PUBLISHED = {
    "uni2-h": (1536, 681),
    "uni": (1024, 303),
    "virchow2": (2560, 632),
    "h-optimus-0": (1536, 1135),
    "h-optimus-1": (1536, 1135),
    "h0-mini": (768, 86),
    "prov-gigapath": (1536, 1135),
    "phikon-v2": (1024, 303),
    "midnight": (3072, 1136),
    "kaiko-vits16": (384, 21.7),
    "kaiko-vits8": (384, 21.7),
    "kaiko-vitb16": (768, 85.8),
    "kaiko-vitb8": (768, 85.8),
    "kaiko-vitl14": (1024, 304),
    "lunit-vits16": (384, 21.7),
    "lunit-vits8": (384, 21.7),
    "dinov2-small": (384, 22.1),
    "dinov2-base": (768, 86.6),
    "dinov2-large": (1024, 304),
    "dinov2-giant": (1536, 1136),
    "dinov3-small": (384, 21.6),
    "dinov3-base": (768, 85.7),
    "dinov3-large": (1024, 303),
    "resnet50-clam": (1024, 8.54),
    "resnet18": (512, 11.2),
}


def embedder(name, weights, device="cpu"):
    return Embedder(ENCODERS[name], load_network(ENCODERS[name], weights), 224, device)


def imagenet_images(tiles):
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = [transforms.Resize(224), transforms.ToTensor(), normalise]
    return transformed(transforms.Compose(steps), tiles)


@pytest.mark.parametrize("device", DEVICES)
def test_resnet18_gives_what_timm_and_torchvision_give(hub_weights, device):
    path = hub_weights("resnet18")
    plain = timm.create_model("resnet18", checkpoint_path=path).eval()
    plain.reset_classifier(0)
    with torch.no_grad():
        expected = plain(imagenet_images(TILES))
    ours = embedder("resnet18", path, device)(TILES)
    assert cosines(ours, expected).min() > (0.99999 if device == "cpu" else 0.99)
    assert np.linalg.norm(ours.astype("f4")) == pytest.approx(float(expected.norm()), rel=0.01)


@pytest.mark.parametrize("source", ["random", pytest.param("hub", marks=big_download)])
def test_clams_resnet_is_torchvisions_pooled_after_the_third_stage(hub_weights, source):
    plain, path = models.resnet50().eval(), Path("resnet50.pth")
    if source == "hub":
        path = hub_weights("resnet50-clam")
        plain.load_state_dict(safetensors.torch.load_file(path))
    else:
        torch.save(plain.state_dict(), path)
    with torch.no_grad():
        expected = torch.nn.Sequential(*list(plain.children())[:7])(imagenet_images(TILES[:2]))
    ours = embedder("resnet50-clam", path)(TILES[:2])
    np.testing.assert_allclose(ours, expected.mean((2, 3)), rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "size", ["small", *(pytest.param(size, marks=big_download) for size in ("base", "large"))]
)
def test_dinov2_gives_what_transformers_gives(hub_weights, size, device):
    name = f"dinov2-{size}"
    path = hub_weights(name)
    processor = transformers.AutoImageProcessor.from_pretrained(f"facebook/{name}")
    plain = transformers.AutoModel.from_pretrained(f"facebook/{name}").eval()
    with torch.no_grad():
        expected = plain(**processor(list(TILES[:2]), return_tensors="pt")).pooler_output
    np.testing.assert_allclose(embedder(name, path, device)(TILES[:2]), expected, atol=0.03)


@pytest.mark.parametrize("name", ENCODERS)
def test_each_encoder_has_its_published_size(name):
    with torch.device("meta"):
        parameters = build_network(ENCODERS[name]).parameters()
    millions = sum(parameter.numel() for parameter in parameters) / 1e6
    assert (ENCODERS[name].width, millions) == pytest.approx(PUBLISHED[name], rel=0.004)
    assert ENCODERS[name].million_parameters == round(millions, 1)


@pytest.mark.parametrize("name", [name for name in ENCODERS if not name.startswith("resnet")])
def test_each_vit_loads_from_a_local_file_and_has_its_width(name):
    encoder, path = shallow(name), Path(ENCODERS[name].weights_file)
    if encoder.library == "timm":
        with torch.device("meta"):
            network = build_network(encoder).eval()
        noise = torch.randn(100_003) / 20  # repeated, since drawing millions takes seconds
        state = {
            key: noise.repeat(tensor.numel() // len(noise) + 1)[: tensor.numel()].view(tensor.shape)
            for key, tensor in network.state_dict().items()
        }
        network.load_state_dict(state, assign=True)
        (torch.save if path.suffix == ".bin" else safetensors.torch.save_file)(state, path)
    else:
        network = build_network(encoder).eval()
        network.save_pretrained(".")
    images, loaded = torch.randn(1, 3, 112, 112), load_network(encoder, path)
    with torch.no_grad():
        features = pooled(encoder, loaded, images)
        torch.testing.assert_close(features, pooled(encoder, network, images))
    assert features.shape == (1, PUBLISHED[name][0])
    path.unlink()


def test_weights_of_another_network_are_refused(weights):
    def saved(state):
        torch.save(state, "w.bin")
        return Path("w.bin")

    for name in ("dinov2-small", "uni2-h"):
        with pytest.raises(EncoderError, match=f"hold the weights of {ENCODERS[name].repository}"):
            load_network(shallow(name), weights)
    state = safetensors.torch.load_file(weights)
    with pytest.raises(EncoderError, match=r"differ in layer1\.2"):
        load_network(ENCODERS["resnet18"], saved(state | {"layer1.2.bn1.bias": torch.ones(64)}))
    del state["layer3.0.conv1.weight"]
    with pytest.raises(EncoderError, match=r"differ in layer3\.0\.conv1"):
        load_network(ENCODERS["resnet18"], saved(state))
    # timm's own loader would resample these until they fit.
    with pytest.raises(EncoderError, match="differ in pos_embed, patch_embed"):
        state = build_network(shallow("kaiko-vits8")).state_dict()
        load_network(shallow("kaiko-vits16"), saved(state))
    for other, words in (({"num_hidden_layers": 2}, r"layer\.1\."), ({"image_size": 224}, "posit")):
        encoder = shallow("dinov2-small")
        network = build_network(encoder.model_copy(update={"arguments": encoder.arguments | other}))
        with pytest.raises(EncoderError, match=f"differ in .*{words}"):
            load_network(encoder, saved(network.state_dict()))


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_only_tensors_are_read_from_a_file():
    Path("page.bin").write_text("<html>Access denied</html>")
    Path("empty.safetensors").touch()
    torch.save({"conv1.weight": MakesAFolder()}, "pickle.bin")
    torch.save({"conv1.weight": 3}, "number.bin")
    for name in ("page.bin", "empty.safetensors", "pickle.bin", "number.bin"):
        with pytest.raises(EncoderError, match=f"{name} is not a file of tensors"):
            load_network(ENCODERS["resnet18"], Path(name))
    assert not Path("made").exists()


def test_the_list_gives_width_licence_and_gating_without_torch():
    outcome = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pcmil", "encoders"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert (
        " ".join(outcome.stdout.splitlines()[1].split()) == "uni2-h 1536 681M yes CC BY-NC-ND 4.0"
    )
    assert not {"torch", "ray"} & set(outcome.stderr.split())
    assert list(pcmil.encoders()["name"]) == list(PUBLISHED)


def test_a_named_encoders_recipe_keeps_its_fingerprint():
    recipe = Recipe(encoder="resnet18", weights_sha256="0", pooling="mean", width=512, input_px=224)
    assert recipe.fingerprint == "211e8b2f09d08cc4"  # run folders are marked with it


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
