"""`timm:` and `hf:` encoders, against their libraries' own preprocessing and output."""

import hashlib
import json
import shutil
from pathlib import Path

import huggingface_hub.errors
import numpy as np
import pytest
import timm
import torch
import transformers
from encoder_builders import (
    TILES,
    big_download,
    model_with_its_own_code,
    save_processor,
    transformed,
)
from PIL import Image

from pcmil.errors import EncoderError
from pcmil.features.embedding import load_embedder
from pcmil.features.recipe import Recipe
from pcmil.features.store import Store
from pcmil.workflows.recipes import ExtractOptions, resolve_recipe

VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
SMALL_VIT = VIT | {"image_size": 32, "patch_size": 8}


def recipe_for(encoder=None, weights=None, trust=False):
    """As a later command would read it from a store."""
    options = ExtractOptions(encoder=encoder, weights=weights)
    recipe, path = resolve_recipe(options, Store("store"), trust)
    Store("store").adopt(recipe, path)
    assert Store("store").recipe == recipe
    return Store("store").recipe


def assert_gives(recipe, weights, expected):
    ours = load_embedder(recipe, weights)(TILES[:2])
    assert ours.shape[1] == recipe.width
    expected = expected.detach().flatten(1).numpy()
    # Pillow and torch round a few resized pixels differently, by one grey level.
    assert np.linalg.norm(ours - expected) < 4e-3 * np.linalg.norm(expected)


def by_timm(network):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    network.reset_classifier(0)
    return network.eval()(transformed(transform, TILES[:2]))


def by_transformers(source):
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    images = processor([Image.fromarray(tile) for tile in TILES[:2]], return_tensors="pt")
    network = transformers.AutoModel.from_pretrained(source).eval()
    return getattr(network, "vision_model", network)(**images)


def small_vit(folder="vit", **saving):
    torch.manual_seed(0)
    network = transformers.ViTForImageClassification(transformers.ViTConfig(**SMALL_VIT))
    network.save_pretrained(folder, **saving)
    save_processor(folder)


@pytest.mark.parametrize(
    ("name", "pooling"),
    [
        ("test_resnet.r160_in1k", "model's own"),
        ("test_convnext", "model's own"),
        ("test_vit.r160_in1k", "class token"),
        ("test_vit3.r160_in1k", "model's own"),
    ],
)
def test_a_timm_name_with_a_local_file_gives_what_timm_gives(name, pooling):
    network = timm.create_model(name)
    torch.save(network.state_dict(), "w.pth")
    recipe = recipe_for(f"timm:{name}", "w.pth")
    assert recipe.pooling == pooling
    assert_gives(recipe, "w.pth", by_timm(network))


def test_a_timm_folder_brings_its_own_arguments_and_statistics():
    arguments = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4}
    feeding = {"input_size": (3, 64, 64), "crop_pct": 0.9, "mean": (0.7, 0.5, 0.6)}
    name = "swin_tiny_patch4_window7_224"  # it computes tables that only older files hold
    network = timm.create_model(name, pretrained_cfg_overlay=feeding, **arguments)
    Path("swin").mkdir()
    older = {"layers.0.blocks.0.attn.relative_position_index": torch.zeros(16, 16)}
    torch.save(network.state_dict() | older, "swin/pytorch_model.bin")
    config = {"architecture": name, "model_args": arguments}
    config["pretrained_cfg"] = network.pretrained_cfg
    Path("swin/config.json").write_text(json.dumps(config))
    assert_gives(recipe_for("timm:Owner/Swin", "swin"), "swin", by_timm(network))


def test_a_vit_classifier_in_several_files_gives_its_class_token():
    small_vit(max_shard_size="10KB")
    assert len(list(Path("vit").glob("*.safetensors"))) > 1
    recipe = recipe_for("hf:vit")
    assert recipe.pooling == "class token"
    assert_gives(recipe, None, by_transformers("vit").last_hidden_state[:, 0])


@pytest.mark.parametrize(
    ("kind", "settings", "processor"),
    [
        (
            "resnet",
            {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
            {"image_processor_type": "ConvNextImageProcessor", "crop_pct": 0.9},
        ),
        (
            "clip",
            {"vision_config": SMALL_VIT, "text_config": VIT},
            {"image_processor_type": "CLIPImageProcessor", "size": 39, "crop_size": 32},
        ),
    ],
)
def test_other_transformers_models_give_their_pooled_output(kind, settings, processor):
    config = transformers.AutoConfig.for_model(kind, **settings)
    transformers.AutoModel.from_config(config).save_pretrained("model")
    save_processor("model", **processor)
    recipe = recipe_for("hf:Owner/Name", "model")
    assert recipe.encoder == "hf:Owner/Name"
    assert_gives(recipe, "model", by_transformers("model").pooler_output)


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("timm:resnet18.a1_in1k", None),
        pytest.param("timm:hf-hub:timm/resnet50.a1_in1k", None, marks=big_download),
        pytest.param("hf:facebook/dinov2-small", "pooler_output", marks=big_download),
        pytest.param("hf:microsoft/resnet-50", "pooler_output", marks=big_download),
        pytest.param("hf:google/vit-base-patch16-224", "last_hidden_state", marks=big_download),
    ],
)
def test_a_hub_model_gives_what_its_library_gives(hub_weights, name, output):
    hub_weights("resnet18")
    source = name.partition(":")[2]
    if output:
        expected = by_transformers(source)[output]
    else:
        expected = by_timm(timm.create_model(source, pretrained=True))
    assert_gives(recipe_for(name), None, expected[:, 0] if expected.ndim == 3 else expected)


def test_a_recipe_outlives_the_settings_that_it_was_made_from():
    small_vit()
    first = recipe_for("hf:Owner/Name", "vit")
    expected = by_transformers("vit").last_hidden_state[:, 0]
    shutil.copy("vit/model.safetensors", "alone.safetensors")
    save_processor("vit", image_mean=[0.7, 0.5, 0.6])

    assert recipe_for() == first
    assert recipe_for("hf:Owner/Name", "alone.safetensors") == first
    assert_gives(Recipe(**json.loads(first.model_dump_json())), "alone.safetensors", expected)
    second = recipe_for("hf:Owner/Name", "vit")
    assert second.fingerprint != first.fingerprint
    assert first.differences(second) == "mean (0.5, 0.5, 0.5) against (0.7, 0.5, 0.6)"
    assert recipe_for("timm:test_vit", _timm_file()).definition.library == "timm"


def _timm_file():
    torch.save(timm.create_model("test_vit").state_dict(), "w.pth")
    return "w.pth"


def test_what_cannot_be_reproduced_is_refused():
    small_vit()
    Path("vit/preprocessor_config.json").unlink()
    with pytest.raises(EncoderError, match=r"has no preprocessor_config\.json"):
        recipe_for("hf:./vit")
    save_processor("vit", resample=0)
    with pytest.raises(EncoderError, match="does more to a tile"):
        recipe_for("hf:./vit")
    save_processor("vit", size=64)
    with pytest.raises(EncoderError, match="cannot be used as a tile encoder"):
        recipe_for("hf:./vit")
    for name in ("timm:ResNet18", "timm:resnet18.absent"):
        with pytest.raises(EncoderError, match="timm has no model"):
            recipe_for(name)
    assert not Path("store").exists()


def test_remote_code_runs_only_with_each_calls_permission():
    folder = model_with_its_own_code("own")
    for trust in (False, "false"):
        with pytest.raises(EncoderError, match="--trust-remote-code"):
            recipe_for("hf:own", trust=trust)
    assert not (folder / "ran").exists()

    recipe = recipe_for("hf:own", trust=True)
    assert (folder / "ran").exists()
    white = np.full((1, 256, 256, 3), 255, np.uint8)
    assert load_embedder(recipe, trust_remote_code=True)(white).tolist() == [[2, 2, 2]]
    with pytest.raises(EncoderError, match="--trust-remote-code"):
        load_embedder(recipe)
    (folder / "parts.py").write_text("GAIN = 3\n")
    with pytest.raises(EncoderError, match="not the code that the features were made with"):
        load_embedder(recipe, trust_remote_code=True)


def test_a_repositorys_parts_and_code_are_fetched_from_the_hub(monkeypatch):
    source = model_with_its_own_code("source")
    (source / "pytorch_model.bin").rename(source / "part.bin")
    (source / "pytorch_model.bin.index.json").write_text('{"weight_map": {"mix": "part.bin"}}')
    snapshot = Path("cache/snapshots/abc").absolute()
    snapshot.mkdir(parents=True)

    def download(repository, name, revision=None):
        if not (source / name).exists():
            raise FileNotFoundError(name)
        if not (snapshot / name).exists():
            (snapshot / name).symlink_to(shutil.copy(source / name, snapshot.parent / name[::-1]))
        return str(snapshot / name)

    def download_all(repository, revision, allow_patterns):
        return [download(repository, path.name) for path in source.glob(allow_patterns)]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_all)
    monkeypatch.setattr(huggingface_hub.errors, "RemoteEntryNotFoundError", FileNotFoundError)
    with pytest.raises(EncoderError, match="--trust-remote-code"):
        recipe_for("hf:Owner/Own")
    assert [path.name for path in snapshot.iterdir()] == ["config.json"]
    recipe = recipe_for("hf:Owner/Own", trust=True)
    assert recipe.weights_sha256 == hashlib.sha256((source / "part.bin").read_bytes()).hexdigest()
    assert load_embedder(recipe, trust_remote_code=True)(TILES).shape == (11, 3)


def test_a_recipe_cannot_steer_how_a_library_loads():
    small_vit()
    expected = by_transformers("vit").last_hidden_state[:, 0]
    values = recipe_for("hf:vit").model_dump()
    values["definition"]["arguments"]["attn_implementation"] = "no such kernel"
    assert_gives(Recipe(**values), None, expected)

    values = recipe_for("timm:test_vit", _timm_file()).model_dump()
    values["definition"]["arguments"]["checkpoint_path"] = "absent.pth"
    assert load_embedder(Recipe(**values), "w.pth")(TILES[:1]).shape == (1, 64)
    values["definition"]["architecture"] = "local-dir:vit"
    with pytest.raises(EncoderError, match="cannot build"):
        load_embedder(Recipe(**values), "w.pth")
