"""The training that predictors and adapted encoders share: one slide a step, scored by MSE."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from pcmil.cohort.entry import Slide
from pcmil.distillation.settings import Student
from pcmil.errors import PcmilError
from pcmil.mil.feature_bank import FeatureBank
from pcmil.mil.gpu import full_precision
from pcmil.mil.training import seeded

Curve = list[dict[str, float]]  # an entry an epoch, from the untrained epoch 0


@dataclass(frozen=True)
class Lesson:
    """Complete 5x tiles, and what the teacher says of each."""

    inputs: FeatureBank
    targets: FeatureBank  # the mean, and then any other vectors
    width: int
    train: Sequence[Slide]
    val: Sequence[Slide]
    device: str

    def sample(self, slide: Slide, most: int, rng: np.random.Generator) -> np.ndarray:
        return np.sort(rng.permutation(len(self.inputs[slide.slide_id]))[:most])

    def target(self, slide: Slide, rows: np.ndarray) -> torch.Tensor:
        """(tiles, vectors, width)."""
        return self.tensor(self.targets[slide.slide_id][rows]).unflatten(1, (-1, self.width))

    def tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values).to(self.device).float()

    def statistics(self, bank: FeatureBank) -> tuple[torch.Tensor, float]:
        mean, sd = bank.statistics([slide.slide_id for slide in self.train])
        return torch.tensor(mean), sd


def fit(
    rates: Mapping[torch.Tensor, float],
    loss: Callable[[Slide, np.random.Generator, bool], torch.Tensor],
    lesson: Lesson,
    student: Student,
) -> Curve:
    """Leave the parameters as they were at the best epoch on validation.

    `loss` is told whether it is training. On validation it gets the same draws in each epoch.
    """

    @torch.no_grad()
    def validate() -> float:
        rng = np.random.default_rng(0)
        losses = [float(loss(slide, rng, False)) for slide in lesson.val]
        if not math.isfinite(error := float(_weights(lesson.val) @ losses)):
            raise PcmilError("Distillation diverged: its error is not finite. Lower `lr`.")
        return error

    groups = [
        {"params": [parameter for parameter in rates if rates[parameter] == rate], "lr": rate}
        for rate in dict.fromkeys(rates.values())
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    steps = student.epochs * len(lesson.train)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    with full_precision():
        curve: Curve = [{"val_mse": validate()}]
        kept = [parameter.detach().clone() for parameter in rates]
        for epoch in range(1, student.epochs + 1):
            losses = []
            with seeded(student.seed, epoch, lesson.device) as rng:
                for index in draw_slides(lesson.train, rng):
                    step = loss(lesson.train[index], rng, True)
                    step.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    schedule.step()
                    losses.append(step.detach())
            curve.append({"train_loss": fmean(map(float, losses)), "val_mse": validate()})
            if (best := best_epoch(curve)) == epoch:
                kept = [parameter.detach().clone() for parameter in rates]
            elif epoch - best >= student.patience:
                break
    for parameter, value in zip(rates, kept, strict=True):
        parameter.data = value
    return curve


def best_epoch(curve: Curve) -> int:
    return min(range(len(curve)), key=lambda epoch: curve[epoch]["val_mse"])


def draw_slides(slides: Sequence[Slide], rng: np.random.Generator) -> list[int]:
    """As many as there are, with each dataset as often as any other."""
    order = rng.permutation(len(slides))
    marks = (np.arange(len(slides)) + rng.random()) / len(slides)
    picks = np.searchsorted(_weights(slides)[order].cumsum()[:-1], marks)
    return rng.permutation(order[picks]).tolist()


def _weights(slides: Sequence[Slide]) -> np.ndarray:
    counts = Counter(slide.dataset for slide in slides)
    return np.array([1 / (counts[slide.dataset] * len(counts)) for slide in slides])
