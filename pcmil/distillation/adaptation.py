"""Fine-tune an encoder's last blocks, with a head, to give the teacher's mean from 5x pixels."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

from pcmil.cohort.entry import Slide
from pcmil.distillation.fitting import Curve, Lesson, fit
from pcmil.distillation.settings import Student
from pcmil.errors import EncoderError
from pcmil.features.adapted import READOUT
from pcmil.features.checkpoints import load_network
from pcmil.features.encoder import Encoder
from pcmil.features.networks import pooled
from pcmil.features.preprocessing import Preprocessing
from pcmil.grid import CHILDREN
from pcmil.mil.backbones.base import HIDDEN
from pcmil.mil.gpu import full_precision
from pcmil.mil.training import seeded

TUNED_BLOCKS, TILES_A_STEP = 2, 32
NEW_LAYERS_FASTER = 100  # times the blocks' learning rate

Pixels = Callable[[Slide, np.ndarray], np.ndarray]  # the uint8 tiles of these rows of a slide


class Adapted(nn.Module):
    """It stays in evaluation mode: statistics of one slide's tiles would spoil a batch norm."""

    centre: torch.Tensor

    def __init__(self, encoder: Encoder, weights: Path) -> None:
        super().__init__()
        self._encoder, self.prepare = encoder, Preprocessing(encoder, encoder.input_px)
        self.network = load_network(encoder, weights)
        self.head = nn.Linear(encoder.width, encoder.width)
        nn.init.eye_(self.head.weight)
        # The head learns from centred features, or each step would move all its outputs at once.
        self.register_buffer("centre", torch.zeros(encoder.width))

    def forward(self, tiles: np.ndarray) -> torch.Tensor:
        """The encoder's own features, centred for the head."""
        images = self.prepare(torch.from_numpy(tiles).to(self.head.weight.device))
        return pooled(self._encoder, self.network, images) - self.centre

    @torch.inference_mode()
    @full_precision()
    def predict(self, tiles: np.ndarray) -> np.ndarray:
        return self.head(self(tiles))[:, None].cpu().numpy()

    def as_bytes(self) -> bytes:
        weight = self.head.weight.detach()
        head = {"weight": weight, "bias": self.head.bias.detach() - weight @ self.centre}
        state = self.network.state_dict() | {f"{READOUT}.{key}": v for key, v in head.items()}
        return safetensors.torch.save({k: v.cpu().contiguous().clone() for k, v in state.items()})


class Flow(nn.Module):
    """Conditional flow matching: the velocity that carries noise to a target, given the tile."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.velocity = nn.Sequential(
            nn.Linear(2 * width + 1, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, width)
        )

    def loss(self, features: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        noise, time = torch.randn_like(targets), torch.rand_like(targets[:, :1])
        between = (1 - time) * noise + time * targets
        guess = self.velocity(torch.cat([between, time, features], dim=1))
        return nn.functional.mse_loss(guess, targets - noise)


def adapt(
    encoder: Encoder, weights: Path, student: Student, lesson: Lesson, pixels: Pixels
) -> tuple[Adapted, Curve]:
    with seeded(student.seed, 0, "cpu"):
        adapted, flow = Adapted(encoder, weights), Flow(encoder.width)
    (native, sd), (taught, _) = map(lesson.statistics, (lesson.inputs, lesson.targets))
    taught = taught[: lesson.width]
    adapted.centre, adapted.head.bias.data = native, taught.clone()
    for each in (adapted, flow):
        each.to(lesson.device)
    taught = taught.to(lesson.device)

    def loss(slide: Slide, rng: np.random.Generator, is_training: bool) -> torch.Tensor:
        rows = lesson.sample(slide, TILES_A_STEP, rng)
        features, targets = adapted(pixels(slide, rows)), lesson.target(slide, rows)
        error = nn.functional.mse_loss(adapted.head(features), targets[:, 0])
        if not (is_training and "flow" in student.name):
            return error
        # Toward the mean, or toward one of the children, which follow it.
        which = rng.integers(1, 1 + CHILDREN, len(rows)) if targets.shape[1] > 1 else 0
        toward = targets[torch.arange(len(rows)), which]
        # In standard units both, so that their balance is the same for any encoder.
        return error + sd**2 * flow.loss(features / sd, (toward - taught) / sd)

    rates = {p.requires_grad_(): student.lr for p in _last_parameters(adapted.network, encoder)}
    new = [*adapted.head.parameters(), *flow.parameters()]
    rates |= dict.fromkeys(new, min(NEW_LAYERS_FASTER * student.lr, 1e-2))
    return adapted, fit(rates, loss, lesson, student)


def _last_parameters(network: nn.Module, encoder: Encoder) -> list[nn.Parameter]:
    """Those of the last blocks, and of what follows them."""
    blocks = list(_blocks(network))[-TUNED_BLOCKS:]
    if not blocks:
        raise EncoderError(f"{encoder} is not made of blocks, so it cannot be adapted.")
    first, every = next(blocks[0].parameters()), list(network.parameters())
    return every[next(index for index, each in enumerate(every) if each is first) :]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of lists that have layers of their own."""
    for child in module.children():
        is_listed = isinstance(module, nn.Sequential | nn.ModuleList)
        if not is_listed or isinstance(child, nn.Sequential | nn.ModuleList):
            yield from _blocks(child)
        elif any(True for _ in child.children()) and any(True for _ in child.parameters()):
            yield child
