"""The two moves of training, a bag's gradient and an update: plainly, and as CUDA graphs."""

import gc
from collections.abc import Callable, Hashable, Mapping
from functools import cache, partial
from typing import Any

import torch

from pcmil.mil.backbones.abmil import ABMIL, PlainABMIL
from pcmil.mil.gpu import Features, FeaturesOf, on_device
from pcmil.mil.network import Network
from pcmil.mil.sampling import TrainingBags
from pcmil.mil.settings import TrainSettings

SIZES_AN_OCTAVE, SMALLEST_SIZE = 8, 256  # that bags are padded to


def learner_for(
    network: Network, bags: TrainingBags, features_of: FeaturesOf, settings: TrainSettings
) -> "Learner":
    # Not their subclasses, which may pool in another way or add a loss.
    is_abmil = type(network.backbone) in (ABMIL, PlainABMIL)
    if is_abmil and network.mean.is_cuda and torch.cuda.is_bf16_supported(False):
        return GraphedLearner(network, bags, features_of, settings)
    return Learner(network, bags, features_of, settings)


class Learner:
    """For any backbone and device, in float32."""

    def __init__(
        self,
        network: Network,
        bags: TrainingBags,
        features_of: FeaturesOf,
        settings: TrainSettings,
        **adamw_options: Any,
    ) -> None:
        self._network, self._bags, self._clip_norm = network, bags, settings.clip_norm
        self._device = network.mean.device
        self._optimizer = torch.optim.AdamW(
            network.parameters(), weight_decay=settings.weight_decay, fused=True, **adamw_options
        )
        self._targets = torch.tensor(
            bags.task.targets(bags.label), dtype=torch.float32, device=self._device
        )
        self._total = self._targets.new_zeros(())
        self._slides = [features_of(each.slide.slide_id) for each in bags.slides]
        self._tiles = [self._tiles_of(index) for index in range(len(bags.label))]

    def add_gradient(self, index: int, batch_size: int) -> None:
        task = self._bags.task
        label = int(self._bags.label[index]) if task.classes else None
        bag_loss = partial(task.loss, target=self._targets[index])
        self._add(self._network.training_loss(self._features(index), bag_loss, label), batch_size)

    def update(self, rate: float) -> None:
        self._optimizer.param_groups[0]["lr"] = rate
        self._step()
        self._optimizer.zero_grad()

    def take_loss(self) -> float:
        """The sum since the last call. Only this waits for a GPU that holds the features."""
        total = float(self._total)
        self._total.zero_()
        return total

    def moments(self) -> dict[str, torch.Tensor]:
        """All that AdamW carries from one update to the next, as `parameter/kind`."""
        return {
            f"{name}/{kind}": value
            for name, parameter in self._network.named_parameters()
            for kind, value in self._optimizer.state.get(parameter, {}).items()
        }

    def restore(self, moments: Mapping[str, torch.Tensor]) -> None:
        """Before the first update. `load_state_dict` would replace the rate that graphs read."""
        for key, value in moments.items():
            name, _, kind = key.rpartition("/")
            state = self._optimizer.state[self._network.get_parameter(name)]
            state[kind] = value.to(self._device, copy=True)

    def _add(self, loss: torch.Tensor, batch_size: int) -> None:
        (loss / batch_size).backward()
        self._total += loss.detach()

    def _step(self) -> None:
        if self._clip_norm:
            torch.nn.utils.clip_grad_norm_(self._network.parameters(), self._clip_norm)
        self._optimizer.step()

    def _features(self, index: int) -> Features:
        return self._slides[self._bags.slide[index]][self._tiles[index]]

    def _tiles_of(self, index: int) -> Any:
        """What picks a bag from its slide's features, kept where they are."""
        slide = self._bags.slide[index]
        context, features = self._bags.slide_contexts[slide], self._slides[slide]
        if context == "slide":
            return slice(None)
        tiles = self._bags.slides[slide].bags[context].tiles_of(self._bags.bag[index])
        return on_device(tiles, self._device) if isinstance(features, torch.Tensor) else tiles


class GraphedLearner(Learner):
    """ABMIL with bfloat16 products. Launching its kernels takes longer than running them.

    A graph has fixed shapes and addresses, so each bag is written to one buffer and padded to one
    of a few sizes. The padding is what earlier bags left there, and gets exactly no attention.
    """

    precision = torch.bfloat16

    def __init__(
        self, network: Network, bags: TrainingBags, features_of: FeaturesOf, settings: TrainSettings
    ) -> None:
        device = network.mean.device
        self._rate = torch.zeros((), device=device)
        super().__init__(
            network, bags, features_of, settings, lr=self._rate, capturable=device.type == "cuda"
        )
        sizes = [
            len(self._slides[slide] if isinstance(tiles, slice) else tiles)
            for slide, tiles in zip(bags.slide, self._tiles, strict=True)
        ]
        most = padded(max(sizes))
        self._sizes = torch.tensor(sizes, device=device)
        self._rows = torch.arange(most, device=device)
        self._inputs = torch.zeros(most, len(network.mean), dtype=self.precision, device=device)
        self._index = torch.zeros(1, dtype=torch.int64, device=device)
        self._gain, self._shift = 1 / network.scale, -network.mean / network.scale
        self._graphs = Graphs()

    def add_gradient(self, index: int, batch_size: int) -> None:
        features = on_device(self._features(index), self._device)
        # Standardises in float32 and rounds once, in a single pass over the bag.
        torch.addcmul(self._shift, features, self._gain, out=self._inputs[: len(features)])
        self._index.fill_(index)
        size = padded(len(features))
        self._graphs.run((size, batch_size), partial(self._add_padded, size, batch_size))

    def update(self, rate: float) -> None:
        self._rate.fill_(rate)
        self._graphs.run("update", self._step_and_clear)

    def _add_padded(self, size: int, batch_size: int) -> None:
        backbone = self._network.backbone
        assert isinstance(backbone, ABMIL)
        is_padding = self._rows[:size] >= self._sizes[self._index]
        is_half = self.precision != torch.float32
        with torch.autocast(self._device.type, self.precision, is_half, cache_enabled=False):
            hidden, scores = backbone.embed_and_score(self._network.thinned(self._inputs[:size]))
            logits, _ = backbone.pool(hidden, scores.masked_fill(is_padding, -torch.inf))
        self._add(self._bags.task.loss(logits.float(), self._targets[self._index][0]), batch_size)

    def _step_and_clear(self) -> None:
        self._step()
        self._optimizer.zero_grad(set_to_none=False)  # every graph adds to these same tensors


def padded(tiles: int) -> int:
    step = max(2 ** (tiles.bit_length() - 1) // SIZES_AN_OCTAVE, SMALLEST_SIZE)
    return -(-tiles // step) * step


class Graphs:
    """Runs work plainly the first time that its key is seen, and replays it after that."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        if key in self._graphs:
            self._graphs[key].replay()
            return
        if not self._graphs:  # only this returns the memory of an earlier trial's graphs
            gc.collect()
            torch.cuda.empty_cache()
        # They share their scratch memory, in which none leaves a result.
        pool = next((each.pool() for each in self._graphs.values()), None)
        graph, stream = torch.cuda.CUDAGraph(), _capturing_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()  # also makes all that is made on first use, which a graph must not hold
            graph.capture_begin(pool)
            try:
                work()  # recorded, and not run
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        self._graphs[key] = graph


@cache
def _capturing_stream() -> torch.cuda.Stream:
    """One for the process, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream()
