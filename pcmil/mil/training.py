"""Training, as a generator of epochs."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from pcmil.evaluation.metrics import Scores
from pcmil.evaluation.selection import rank
from pcmil.mil.bags import SlideBags
from pcmil.mil.feature_bank import FeatureBank
from pcmil.mil.network import Network
from pcmil.mil.sampling import TrainingBags
from pcmil.mil.scoring import score
from pcmil.mil.settings import TrainSettings


@dataclass(frozen=True)
class Epoch:
    number: int  # from 1
    train_loss: float
    validation: dict[str, Scores]
    best_number: int
    best: Network


def train_epochs(
    bags: TrainingBags,
    validation: Sequence[SlideBags],
    bank: FeatureBank,
    settings: TrainSettings,
    device: str,
) -> Iterator[Epoch]:
    """Yield after each epoch, until early stopping or the last. No test slide comes in here."""
    with _seeded(settings.seed, 0, device):
        network = Network(bank.width, settings)
    if settings.standardize:
        network.mean.copy_(torch.tensor(bank.mean))
        network.scale.fill_(bank.sd)
    network.to(device)
    optimizer = torch.optim.AdamW(
        network.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=True
    )
    best, best_number, best_rank, updates = network, 0, (-math.inf, -math.inf), 0
    for number in range(1, settings.epochs + 1):
        with _seeded(settings.seed, number, device) as rng:
            drawn = bags.draw(settings.balance, rng)
            progress = (number - 1 + np.arange(len(drawn)) / len(drawn)) / settings.epochs
            rates = settings.lr * (1 + np.cos(np.pi * progress)) / 2
            loss = _train_on(network, optimizer, bags, drawn, rates, bank)
        updates += len(drawn)
        metrics = score(network, validation, bank.__getitem__).metrics()
        # Only the contexts that were trained on, so a slide-only model sees no region's label.
        standing = rank([metrics], bags.contexts)
        # With no validation bag in any of them, the last epoch stands.
        if standing > best_rank or not any(metrics[context]["bags"] for context in bags.contexts):
            best, best_number, best_rank = copy.deepcopy(network), number, standing
        yield Epoch(number, loss, metrics, best_number, best)
        may_stop = number >= settings.min_epochs and updates >= settings.min_updates
        if may_stop and number - best_number >= settings.patience:
            return


def _train_on(
    network: Network,
    optimizer: torch.optim.Optimizer,
    bags: TrainingBags,
    drawn: np.ndarray,
    rates: np.ndarray,
    bank: FeatureBank,
) -> float:
    """One update a bag. Return the mean loss."""
    network.train()
    targets = torch.tensor(bags.label[drawn], dtype=torch.float32, device=network.mean.device)
    total = targets.new_zeros(())
    for index, target, rate in zip(drawn.tolist(), targets, rates.tolist(), strict=True):
        slide, context = bags.slides[bags.slide[index]], bags.slide_contexts[bags.slide[index]]
        features = bank[slide.slide.slide_id]
        if context != "slide":
            features = features[slide.bags[context].tiles_of(bags.bag[index])]
        loss = binary_cross_entropy_with_logits(network(features)[0][0], target)
        loss.backward()
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        total += loss.detach()
    return float(total) / len(drawn)


@contextmanager
def _seeded(seed: int, epoch: int, device: str) -> Iterator[np.random.Generator]:
    """Randomness that depends on the seed and epoch alone, and leaves the caller's as it was."""
    rng = np.random.default_rng([seed, epoch, 1])
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if device == "cuda" else []):
        torch.manual_seed(int(rng.integers(2**63)))
        # A confident model's gradients fall to subnormal numbers, which slow a CPU many times over.
        torch.set_flush_denormal(True)
        try:
            yield rng
        finally:
            torch.set_flush_denormal(False)
