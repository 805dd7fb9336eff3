"""Networks that predict the teacher's summary of each 5x tile from the slide's 5x features."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from pcmil.cohort.entry import Slide
from pcmil.distillation.fitting import Curve, Lesson, fit
from pcmil.distillation.settings import Student
from pcmil.errors import CohortError
from pcmil.features.inputs import SPATIAL_MODES
from pcmil.matrices import speed_up_linear_layers
from pcmil.mil.backbones.attention import Attention
from pcmil.mil.backbones.base import HIDDEN, dropout
from pcmil.mil.gpu import full_precision
from pcmil.mil.training import seeded
from pcmil.storage import fingerprint

BLOCKS, HEADS, DROPOUT = 2, 8, 0.1
TILES_A_STEP = 512
CORRECTING_SHARE = 1 / 3  # of the training patients, whom the base then never sees


class Predictor(nn.Module):
    mean: torch.Tensor
    scale: torch.Tensor
    gain: torch.Tensor
    offset: torch.Tensor

    def __init__(self, name: str, inputs: int, width: int) -> None:
        """The first `width` of a tile's `inputs` are its native vector."""
        super().__init__()
        self.words, self._width = name.split("-"), width
        outputs = width * (1 + SPATIAL_MODES * ("spatial" in self.words))
        shape = (
            inputs,
            outputs,
            min(HIDDEN, 4 * HEADS * -(-width // HEADS)),
            "mlp" not in self.words,
        )
        self.base = _regressor(*shape, starts_at_zero="random" not in self.words)
        self.correction = _regressor(*shape, True) if "corrected" in self.words else None
        speed_up_linear_layers(self)
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("gain", torch.ones(()))  # so that any encoder's units train alike
        self.register_buffer("offset", torch.zeros(outputs))

    @classmethod
    def load(cls, name: str, width: int, tensors: Mapping[str, torch.Tensor]) -> "Predictor":
        with torch.device("meta"):
            predictor = cls(name, len(tensors["mean"]), width)
        predictor.load_state_dict(tensors, assign=True)
        return predictor

    def forward(self, inputs: torch.Tensor, corrected: bool = True) -> torch.Tensor:
        """A slide's (tiles, inputs) to (tiles, vectors, width), of which the first is the mean."""
        standard = ((inputs - self.mean) / self.scale)[None]
        outputs = self.base(standard)
        if corrected and self.correction is not None:
            outputs = outputs + self.correction(standard)
        outputs = self.gain * outputs[0] + self.offset
        if self.words[0] == "residual":
            outputs[:, : self._width] += inputs[:, : self._width]
        return outputs.unflatten(1, (-1, self._width))

    @torch.inference_mode()
    @full_precision()
    def predict(self, inputs: np.ndarray, corrected: bool = True) -> np.ndarray:
        values = torch.tensor(inputs).to(self.mean.device).float()
        return self.eval()(values, corrected).cpu().numpy()


def untrained(student: Student, lesson: Lesson) -> Predictor:
    with seeded(student.seed, 0, "cpu"):
        predictor = Predictor(student.name, lesson.inputs.width, lesson.width)
    mean, sd = lesson.statistics(lesson.inputs)
    predictor.mean.copy_(mean)
    predictor.scale.fill_(sd)
    is_residual = predictor.words[0] == "residual"
    predictor.gain.fill_(sd if is_residual else lesson.statistics(lesson.targets)[1])
    return predictor.to(lesson.device)


def train_predictor(student: Student, lesson: Lesson) -> tuple[Predictor, Curve]:
    """The curve of a corrected predictor is its base's, and then its correction's."""
    predictor = untrained(student, lesson)
    if "untrained" in predictor.words:
        return predictor, []
    # The mean target is far larger than what varies, and small steps would spend epochs on it.
    predictor.offset.copy_(lesson.statistics(lesson.targets)[0])
    if predictor.words[0] == "residual":
        predictor.offset[: lesson.width] -= predictor.mean[: lesson.width]
    if predictor.correction is None:
        return predictor, _fit(predictor, predictor.base, lesson, student)
    patients = sorted({slide.patient for slide in lesson.train}, key=fingerprint)
    if len(patients) < 2:
        raise CohortError("A correction needs other training patients than its base. Add some.")
    held = set(patients[: max(round(CORRECTING_SHARE * len(patients)), 1)])
    curve = []
    for part, is_held in ((predictor.base, False), (predictor.correction, True)):
        own = [slide for slide in lesson.train if (slide.patient in held) == is_held]
        curve += _fit(predictor, part, replace(lesson, train=own), student)
    return predictor, curve


def _fit(predictor: Predictor, part: nn.Module, lesson: Lesson, student: Student) -> Curve:
    def loss(slide: Slide, rng: np.random.Generator, is_training: bool) -> torch.Tensor:
        part.train(is_training)
        rows = lesson.sample(slide, TILES_A_STEP, rng)
        inputs = lesson.tensor(lesson.inputs[slide.slide_id][rows])
        predicted = predictor(inputs, corrected=part is predictor.correction)
        return nn.functional.mse_loss(predicted, lesson.target(slide, rows))

    predictor.eval().requires_grad_(False)
    part.requires_grad_(True)
    return fit(dict.fromkeys(part.parameters(), student.lr), loss, lesson, student)


def _regressor(
    inputs: int, outputs: int, hidden: int, has_context: bool, starts_at_zero: bool
) -> nn.Sequential:
    blocks, last = (_Block(hidden, has_context) for _ in range(BLOCKS)), nn.Linear(hidden, outputs)
    for parameter in last.parameters() if starts_at_zero else ():
        nn.init.zeros_(parameter)
    return nn.Sequential(nn.Linear(inputs, hidden), *blocks, nn.LayerNorm(hidden), last)


class _Block(nn.Module):
    def __init__(self, hidden: int, has_context: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(hidden) if has_context else None
        self.attention = Attention.as_torch_starts(hidden, HEADS) if has_context else None
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, hidden)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        if self.norm is not None and self.attention is not None:
            normed = self.norm(tokens)
            update = self.attention(normed, normed, normed)
            tokens = tokens + dropout(update, DROPOUT, self.training)
        return tokens + dropout(self.mlp(tokens), DROPOUT, self.training)
