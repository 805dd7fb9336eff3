"""A backbone, behind the standardisation that it was trained with."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from pcmil.mil.backbones.base import dropout
from pcmil.mil.backbones.registry import backbone_class
from pcmil.mil.regions import Bags
from pcmil.mil.settings import TrainSettings


class Network(nn.Module):
    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, width: int, settings: TrainSettings) -> None:
        super().__init__()
        self.backbone = backbone_class(settings.backbone)(width, 1, settings.dropout)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))
        self._input_dropout = settings.input_dropout

    def forward(self, features: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """One bag's stored features to its logit, and one attention value a tile."""
        inputs = dropout(self._standardized(features), self._input_dropout, self.training)
        return self.backbone(inputs)

    @torch.inference_mode()
    def score_slide(self, features: np.ndarray, bags: Mapping[str, Bags]) -> dict[str, np.ndarray]:
        """The logit of every bag of one slide, by context."""
        self.eval()
        groupings = [(torch.tensor(each.member), len(each)) for each in bags.values()]
        logits = self.backbone.score_bags(self._standardized(features), groupings)
        return {context: each.numpy()[:, 0] for context, each in zip(bags, logits, strict=True)}

    def _standardized(self, features: np.ndarray) -> torch.Tensor:
        values = torch.tensor(features, device=self.mean.device).float()
        return values.sub_(self.mean).div_(self.scale)
