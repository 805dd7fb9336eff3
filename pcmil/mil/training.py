"""Training, as a generator of epochs."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from pcmil.evaluation.metrics import Scores
from pcmil.evaluation.selection import rank
from pcmil.mil.bags import SlideBags
from pcmil.mil.feature_bank import FeatureBank
from pcmil.mil.gpu import features_on, full_precision
from pcmil.mil.learners import Learner, learner_for
from pcmil.mil.network import Network
from pcmil.mil.predictions import Predictions
from pcmil.mil.sampling import TrainingBags
from pcmil.mil.scoring import score
from pcmil.mil.settings import TrainSettings


@dataclass(frozen=True)
class Checkpoint:
    number: int
    network: Network
    validation: Predictions
    standing: tuple[float, float]


@dataclass(frozen=True)
class Progress:
    """All that the next epoch depends on. The tensors are live, so save them before it starts."""

    epoch: int
    updates: int
    best_epoch: int
    may_be_kept: bool
    weights: Mapping[str, torch.Tensor]
    best_weights: Mapping[str, torch.Tensor]
    moments: Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Epoch:
    number: int  # from 1
    train_loss: float
    validation: dict[str, Scores]
    best: Checkpoint
    progress: Progress | None  # None after the last


def train_epochs(
    bags: TrainingBags,
    validation: Sequence[SlideBags],
    bank: FeatureBank,
    settings: TrainSettings,
    device: str,
    pretrained: Path | None = None,
    resumed: Progress | None = None,
) -> Iterator[Epoch]:
    """Yield after each epoch, until early stopping or the last. No test slide comes in here."""

    def validate() -> tuple[Predictions, dict[str, Scores], tuple[float, float]]:
        predictions = score(network, bags.task, validation, features_of)
        scores = predictions.scores(patients=False)
        # Only the contexts that were trained on, so a slide-only model sees no region's label.
        return predictions, scores, rank([scores], bags.contexts, settings.metric)

    network = _untrained(bags, bank, settings, pretrained).to(device)
    features_of = features_on(device, bank)
    learner = learner_for(network, bags, features_of, settings)
    best, may_be_kept, updates, done = None, False, 0, 0
    # A plug-in's layers may have been edited since.
    if resumed and _shapes(resumed.weights) == _shapes(network.state_dict()):
        network.load_state_dict(resumed.best_weights)
        predictions, _, standing = validate()
        best = Checkpoint(resumed.best_epoch, copy.deepcopy(network), predictions, standing)
        network.load_state_dict(resumed.weights)
        learner.restore(resumed.moments)
        may_be_kept, updates, done = resumed.may_be_kept, resumed.updates, resumed.epoch
    for number in range(done + 1, settings.epochs + 1):
        with seeded(settings.seed, number, device) as rng, full_precision():
            network.train()
            drawn = bags.draw(settings.balance, rng)
            batches = np.split(drawn, range(settings.accumulate, len(drawn), settings.accumulate))
            rates = learning_rates(settings, number, len(batches))
            loss = _train_on(learner, batches, rates)
        updates += len(batches)
        predictions, scores, standing = validate()
        if not (best and may_be_kept) or standing > best.standing:
            best = Checkpoint(number, copy.deepcopy(network), predictions, standing)
            # A few validation bags are often classed best by a model that has barely been trained.
            is_trained = updates >= settings.min_updates or 2 * number >= settings.epochs
            # With none in the contexts that are trained on, the last epoch stands.
            may_be_kept = is_trained and any(scores[c]["bags"] for c in bags.contexts)
        may_stop = number >= settings.min_epochs and updates >= settings.min_updates
        if number == settings.epochs or (may_stop and number - best.number >= settings.patience):
            yield Epoch(number, loss, scores, best, None)
            return
        tensors = network.state_dict(), best.network.state_dict(), learner.moments()
        progress = Progress(number, updates, best.number, may_be_kept, *tensors)
        yield Epoch(number, loss, scores, best, progress)


def learning_rates(settings: TrainSettings, epoch: int, updates: int) -> np.ndarray:
    """For each update of an epoch: a linear warm-up, then a cosine to 0."""
    progress = (epoch - 1 + np.arange(updates + 1) / updates) / settings.epochs
    rising = progress[1:] / settings.warmup if settings.warmup else 1
    falling = (progress[:-1] - settings.warmup).clip(0) / (1 - settings.warmup)
    return settings.lr * np.minimum(rising, (1 + np.cos(np.pi * falling)) / 2)


def _untrained(
    bags: TrainingBags, bank: FeatureBank, settings: TrainSettings, pretrained: Path | None
) -> Network:
    with seeded(settings.seed, 0, "cpu"):
        network = Network(bank.width, bags.task.outputs, settings)
    if pretrained:  # they were learnt on features as the encoder gives them
        from pcmil.mil.backbones.feather import start_from_feather

        start_from_feather(network.backbone, pretrained)
    elif settings.standardize:
        mean, sd = bank.statistics([each.slide.slide_id for each in bags.slides])
        network.mean.copy_(torch.tensor(mean))
        network.scale.fill_(sd)
    return network


def _shapes(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}


def _train_on(learner: Learner, batches: Sequence[np.ndarray], rates: np.ndarray) -> float:
    """One update a batch, whose bags go through one at a time. Return the mean loss."""
    for batch, rate in zip(batches, rates.tolist(), strict=True):
        for index in batch.tolist():
            learner.add_gradient(index, len(batch))
        learner.update(rate)
    return learner.take_loss() / sum(map(len, batches))


@contextmanager
def seeded(seed: int, epoch: int, device: str) -> Iterator[np.random.Generator]:
    """Randomness that depends on the seed and epoch alone, and leaves the caller's as it was."""
    rng = np.random.default_rng([seed, epoch, 1])
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if device == "cuda" else []):
        start = int(rng.integers(2**63))
        torch.default_generator.manual_seed(start)  # torch.manual_seed would reach every GPU
        if device == "cuda":
            torch.cuda.manual_seed(start)
        # A confident model's gradients fall to subnormal numbers, which slow a CPU many times over.
        torch.set_flush_denormal(True)
        try:
            yield rng
        finally:
            torch.set_flush_denormal(False)
