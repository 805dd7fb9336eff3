"""A tile encoder as data: how its network is built, fed and pooled."""

from typing import Any, Literal

from pydantic import Field

from pcmil.settings import Settings

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

Pooling = Literal["class token", "class token and mean", "mean", "model's own", "4 x 4 grid"]
GRID: Pooling = "4 x 4 grid"


class Encoder(Settings):
    repository: str  # on the Hugging Face hub, or an absolute folder; empty if there is none
    weights_file: str = "model.safetensors"  # the first name to try
    library: Literal["timm", "transformers"] = "timm"
    architecture: str
    arguments: dict[str, Any] = {}
    code_sha256: str | None = None  # of the repository's own Python, if it is needed
    million_parameters: float
    width: int
    pooling: Pooling = "class token"
    input_px: int = 224
    crop_share: float = Field(default=1, ge=0.25, le=1)  # of the resized tile's side
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[float, float, float] = IMAGENET_STD
    gpu_precision: Literal["float32", "float16", "bfloat16"] = "float32"
    has_readout: bool = False  # its features pass through the head that it was adapted with

    def __str__(self) -> str:
        return self.repository or self.architecture

    @property
    def needs_remote_code(self) -> bool:
        return "auto_map" in self.arguments


class NamedEncoder(Encoder):
    """One that pcmil lists. A recipe holds only its name, so its values must never change."""

    licence: str
    gated: bool = False
    unused_layers: tuple[str, ...] = ()  # that its file holds beyond the point of pooling
