"""The encoders that have names. docs/encoders.md says how far each has been checked."""

import difflib
from typing import Any

from pcmil.errors import EncoderError
from pcmil.features.encoder import NamedEncoder

DEFAULT_ENCODER = "uni2-h"
PREFIXES = ("timm:", "hf:")

_NON_COMMERCIAL = "CC BY-NC-ND 4.0"
_TORCH_FILE = "pytorch_model.bin"
_HALVES = (0.5, 0.5, 0.5)
_AT_224 = {"img_size": 224, "dynamic_img_size": True}
_LAYER_SCALE = {"init_values": 1e-5}
_SWIGLU = {"mlp_layer": "SwiGLUPacked", "act_layer": "silu", "mlp_ratio": 5.33334}
_BIOPTIMUS: dict[str, Any] = {
    "mean": (0.707223, 0.578729, 0.703617),
    "std": (0.211883, 0.230117, 0.177517),
    "gpu_precision": "float16",
    "gated": True,
}
_H_OPTIMUS: dict[str, Any] = _BIOPTIMUS | {
    "architecture": "vit_giant_patch14_reg4_dinov2",
    "arguments": _AT_224,
    "million_parameters": 1134.8,
    "width": 1536,
}


def _kaiko(architecture: str, width: int, millions: float, img_size: int = 224) -> NamedEncoder:
    return NamedEncoder(
        repository=f"1aurent/{architecture}.kaiko_ai_towards_large_pathology_fms",
        architecture=architecture,
        arguments=_AT_224 | {"img_size": img_size},
        million_parameters=millions,
        width=width,
        mean=_HALVES,
        std=_HALVES,
        licence="Kaiko non-commercial",
    )


def _lunit(architecture: str) -> NamedEncoder:
    return NamedEncoder(
        repository=f"1aurent/{architecture}.lunit_dino",
        architecture=architecture,
        arguments=_AT_224,
        million_parameters=21.7,
        width=384,
        interpolation="bicubic",
        mean=(0.70322989, 0.53606487, 0.66096631),
        std=(0.21716536, 0.26081574, 0.20723464),
        licence="Lunit non-commercial",
    )


def _shape(width: int, depth: int, **others: Any) -> dict[str, Any]:
    """In transformers' words. All these ViTs have heads 64 wide."""
    heads = width // 64
    return {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": heads} | others


def _dinov2(size: str, width: int, depth: int, millions: float) -> NamedEncoder:
    return NamedEncoder(
        repository=f"facebook/dinov2-{size}",
        library="transformers",
        architecture="dinov2",
        arguments=_shape(width, depth, image_size=518, use_swiglu_ffn=size == "giant"),
        million_parameters=millions,
        width=width,
        crop_share=224 / 256,
        interpolation="bicubic",
        licence="Apache-2.0",
    )


def _dinov3(size: str, width: int, depth: int, millions: float) -> NamedEncoder:
    return NamedEncoder(
        repository=f"facebook/dinov3-{size}-pretrain-lvd1689m",
        library="transformers",
        architecture="dinov3_vit",
        arguments=_shape(width, depth, intermediate_size=4 * width, num_register_tokens=4),
        million_parameters=millions,
        width=width,
        licence="DINOv3 License",
        gated=True,
    )


ENCODERS = {
    "uni2-h": NamedEncoder(
        repository="MahmoodLab/UNI2-h",
        weights_file=_TORCH_FILE,
        architecture="vit_giant_patch14_224",
        arguments={"embed_dim": 1536, "depth": 24, "num_heads": 24, "reg_tokens": 8}
        | {"no_embed_class": True, **_AT_224, **_LAYER_SCALE, **_SWIGLU},
        million_parameters=681.4,
        width=1536,
        gpu_precision="bfloat16",
        licence=_NON_COMMERCIAL,
        gated=True,
    ),
    "uni": NamedEncoder(
        repository="MahmoodLab/UNI",
        weights_file=_TORCH_FILE,
        architecture="vit_large_patch16_224",
        arguments=_AT_224 | _LAYER_SCALE,
        million_parameters=303.4,
        width=1024,
        gpu_precision="float16",
        licence=_NON_COMMERCIAL,
        gated=True,
    ),
    "virchow2": NamedEncoder(
        repository="paige-ai/Virchow2",
        architecture="vit_huge_patch14_224",
        arguments=_AT_224 | _LAYER_SCALE | _SWIGLU | {"mlp_ratio": 5.3375, "reg_tokens": 4},
        million_parameters=631.2,
        width=2560,
        pooling="class token and mean",
        interpolation="bicubic",
        gpu_precision="float16",
        licence=_NON_COMMERCIAL,
        gated=True,
    ),
    "h-optimus-0": NamedEncoder(
        repository="bioptimus/H-optimus-0",
        weights_file=_TORCH_FILE,
        licence="Apache-2.0",
        **_H_OPTIMUS,
    ),
    "h-optimus-1": NamedEncoder(
        repository="bioptimus/H-optimus-1", licence=_NON_COMMERCIAL, **_H_OPTIMUS
    ),
    "h0-mini": NamedEncoder(
        repository="bioptimus/H0-mini",
        weights_file=_TORCH_FILE,
        architecture="vit_base_patch14_reg4_dinov2",
        arguments=_AT_224 | _SWIGLU,
        million_parameters=85.7,
        width=768,
        interpolation="bicubic",
        licence=_NON_COMMERCIAL,
        **_BIOPTIMUS,
    ),
    "prov-gigapath": NamedEncoder(
        repository="prov-gigapath/prov-gigapath",
        weights_file=_TORCH_FILE,
        architecture="vit_giant_patch14_dinov2",
        arguments=_AT_224 | {"patch_size": 16},
        million_parameters=1135.0,
        width=1536,
        crop_share=224 / 256,
        interpolation="bicubic",
        gpu_precision="float16",
        licence="Apache-2.0, with conditions of use",
        gated=True,
    ),
    "phikon-v2": NamedEncoder(
        repository="owkin/phikon-v2",
        library="transformers",
        architecture="dinov2",
        arguments=_shape(1024, 24, image_size=224, patch_size=16),
        million_parameters=303.4,
        width=1024,
        licence="Owkin non-commercial",
    ),
    "midnight": NamedEncoder(
        repository="kaiko-ai/midnight",
        library="transformers",
        architecture="dinov2",
        arguments=_shape(1536, 40, image_size=518, use_swiglu_ffn=True),
        million_parameters=1136.5,
        width=3072,
        pooling="class token and mean",
        mean=_HALVES,
        std=_HALVES,
        gpu_precision="float16",
        licence="MIT",
    ),
    "kaiko-vits16": _kaiko("vit_small_patch16_224", 384, 21.7),
    "kaiko-vits8": _kaiko("vit_small_patch8_224", 384, 21.7),
    "kaiko-vitb16": _kaiko("vit_base_patch16_224", 768, 85.8),
    "kaiko-vitb8": _kaiko("vit_base_patch8_224", 768, 85.8),
    "kaiko-vitl14": _kaiko("vit_large_patch14_reg4_dinov2", 1024, 304.4, img_size=518),
    "lunit-vits16": _lunit("vit_small_patch16_224"),
    "lunit-vits8": _lunit("vit_small_patch8_224"),
    "dinov2-small": _dinov2("small", 384, 12, 22.1),
    "dinov2-base": _dinov2("base", 768, 12, 86.6),
    "dinov2-large": _dinov2("large", 1024, 24, 304.4),
    "dinov2-giant": _dinov2("giant", 1536, 40, 1136.5),
    "dinov3-small": _dinov3("vits16", 384, 12, 21.6),
    "dinov3-base": _dinov3("vitb16", 768, 12, 85.7),
    "dinov3-large": _dinov3("vitl16", 1024, 24, 303.1),
    "resnet50-clam": NamedEncoder(
        repository="timm/resnet50.tv_in1k",
        architecture="resnet50",
        arguments={"features_only": True, "out_indices": [3]},
        unused_layers=("layer4.",),
        million_parameters=8.5,
        width=1024,
        pooling="mean",
        licence="BSD-3-Clause",
    ),
    "resnet18": NamedEncoder(
        repository="timm/resnet18.a1_in1k",
        architecture="resnet18",
        million_parameters=11.2,
        width=512,
        pooling="mean",
        licence="Apache-2.0",
    ),
}


def encoder_named(name: str) -> NamedEncoder:
    if name not in ENCODERS:
        close = difflib.get_close_matches(name, ENCODERS, n=2)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise EncoderError(
            f"There is no encoder {name!r}.{hint} `pcmil encoders` lists those that have names. "
            "For any other, write timm:NAME or hf:OWNER/NAME."
        )
    return ENCODERS[name]
