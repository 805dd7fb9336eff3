"""The tile encoders, as data: how each is built and fed."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pcmil.errors import EncoderError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Encoder:
    repository: str  # on the Hugging Face hub
    library: Literal["timm", "transformers"]
    architecture: str
    width: int
    pooling: Literal["class token", "mean"]
    arguments: dict[str, Any] = field(default_factory=dict)
    weights_file: str = "model.safetensors"
    weights_gb: float = 0.1
    gated: bool = False
    input_px: int = 224
    crop_share: float = 1.0  # of the resized tile's side, kept about its centre
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    gpu_precision: Literal["float32", "float16", "bfloat16"] = "float32"


DEFAULT_ENCODER = "uni2-h"
ENCODERS = {
    "uni2-h": Encoder(
        "MahmoodLab/UNI2-h",
        "timm",
        "vit_giant_patch14_224",
        width=1536,
        pooling="class token",
        arguments={
            "img_size": 224,
            "patch_size": 14,
            "depth": 24,
            "num_heads": 24,
            "embed_dim": 1536,
            "init_values": 1e-5,
            "mlp_ratio": 5.33334,
            "no_embed_class": True,
            "reg_tokens": 8,
            "mlp_layer": "SwiGLUPacked",
            "act_layer": "silu",
            "dynamic_img_size": True,
        },
        weights_file="pytorch_model.bin",
        weights_gb=2.8,
        gated=True,
        gpu_precision="bfloat16",
    ),
    "resnet18": Encoder("timm/resnet18.a1_in1k", "timm", "resnet18", width=512, pooling="mean"),
    "dinov2-small": Encoder(
        "facebook/dinov2-small",
        "transformers",
        "dinov2",
        width=384,
        pooling="class token",
        arguments={"hidden_size": 384, "num_attention_heads": 6, "image_size": 518},
        crop_share=224 / 256,
        interpolation="bicubic",
    ),
}


def encoder_named(name: str) -> Encoder:
    if name not in ENCODERS:
        raise EncoderError(f"There is no encoder {name!r}. Choose from {', '.join(ENCODERS)}.")
    return ENCODERS[name]
