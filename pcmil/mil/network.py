"""A backbone, behind the standardisation that it was trained with."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import nn

from pcmil.matrices import speed_up_linear_layers
from pcmil.mil.backbones.abmil import ABMIL, PlainABMIL
from pcmil.mil.backbones.base import dropout
from pcmil.mil.backbones.registry import backbone_class
from pcmil.mil.gpu import Features, full_precision, on_device
from pcmil.mil.regions import Bags
from pcmil.mil.sampled_gradient import logits_with_sampled_gradient
from pcmil.mil.settings import TrainSettings


class Network(nn.Module):
    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, width: int, outputs: int, settings: TrainSettings) -> None:
        super().__init__()
        self.backbone = backbone_class(settings.backbone)(width, outputs, settings.dropout)
        speed_up_linear_layers(self.backbone)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))
        self._outputs, self._input_dropout = outputs, settings.input_dropout
        self._is_sampled = settings.gradient == "sampled"

    @full_precision()
    def forward(self, features: Features) -> tuple[torch.Tensor, torch.Tensor]:
        """One bag's stored features to its logits, and one attention value a tile."""
        return self.backbone(self.inputs(features))

    def training_loss(
        self,
        features: Features,
        bag_loss: Callable[[torch.Tensor], torch.Tensor],
        label: int | None,
    ) -> torch.Tensor:
        inputs, backbone = self.inputs(features), self.backbone
        # Not their subclasses, which may pool in another way or add a loss.
        if self._is_sampled and inputs.is_cpu and type(backbone) in (ABMIL, PlainABMIL):
            assert isinstance(backbone, ABMIL)
            return bag_loss(logits_with_sampled_gradient(backbone, inputs))
        return backbone.training_loss(inputs, bag_loss, label)

    @torch.inference_mode()
    @full_precision()
    def score_slide(self, features: Features, bags: Mapping[str, Bags]) -> dict[str, np.ndarray]:
        """The (bags, outputs) logits of one slide, by context."""
        self.eval()
        found = {c: (torch.tensor(each.member), len(each)) for c, each in bags.items() if len(each)}
        logits = self.backbone.score_bags(self.inputs(features), list(found.values()))
        scored = {c: each.double().numpy() for c, each in zip(found, logits, strict=True)}
        return {context: scored.get(context, np.empty((0, self._outputs))) for context in bags}

    def inputs(self, features: Features) -> torch.Tensor:
        """What the backbone is given."""
        if isinstance(features, np.ndarray) and self.mean.is_cpu:
            values = torch.tensor(features, dtype=torch.float32)  # copied once, and not twice
        else:
            values = on_device(features, self.mean.device).to(torch.float32, copy=True)
        return self.thinned(values.sub_(self.mean).div_(self.scale))

    def thinned(self, standardised: torch.Tensor) -> torch.Tensor:
        return dropout(standardised, self._input_dropout, self.training)
