"""Features that stay on a GPU, and arithmetic there that agrees with a CPU's."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from pcmil.mil.feature_bank import FeatureBank

Features = np.ndarray | torch.Tensor  # (tiles, width), as stored
FeaturesOf = Callable[[str], Features]  # by slide id

# Left free for the work of this process, and of others that share the card.
SPARE_SHARE = 0.25
SPARE_BYTES_A_TILE = 100_000  # of the largest slide; the Transformer's step takes 77,000

_resident: dict[str, dict[str, torch.Tensor]] = {}  # by a bank's token; the last one used


def features_on(device: str, bank: FeatureBank) -> FeaturesOf:
    """A GPU keeps the slides that fit for later trials, and the others are read."""
    if device == "cpu":
        return bank.__getitem__
    if bank.token not in _resident:
        _release(*_resident)
        _resident[bank.token] = dict(_upload(bank, device))
        if bank.is_original:  # a worker's copy lasts for one trial only
            weakref.finalize(bank, _release, bank.token).atexit = False

    def features_of(slide_id: str) -> Features:
        kept = _resident.get(bank.token, {})
        return kept[slide_id] if slide_id in kept else bank[slide_id]

    return features_of


@contextmanager
def features_off_the_gpu(bank: FeatureBank) -> Iterator[None]:
    """Leave the whole card to the model. Features are read at each step, with the same result."""
    gc.collect()  # what ran out of memory may still hold some of them
    _release(*_resident)
    _resident[bank.token] = {}
    try:
        yield
    finally:
        _release(bank.token)


def _upload(bank: FeatureBank, device: str) -> Iterator[tuple[str, torch.Tensor]]:
    largest = max(span.stop - span.start for span in bank.spans.values())
    for slide_id in bank.spans:
        free, total = torch.cuda.mem_get_info()  # each time, since others may be uploading too
        if free - bank[slide_id].nbytes < max(SPARE_SHARE * total, SPARE_BYTES_A_TILE * largest):
            return
        yield slide_id, torch.tensor(bank[slide_id], device=device)


def _release(*tokens: str) -> None:
    for token in tokens:
        _resident.pop(token, None)
    torch.cuda.empty_cache()


def on_device(features: Features, device: torch.device) -> torch.Tensor:
    """The result may be the resident slide itself, so it must not be written to."""
    if isinstance(features, torch.Tensor):
        return features.to(device)
    return torch.tensor(features, device=device)


@contextmanager
def full_precision() -> Iterator[None]:
    """No TF32, which keeps ten bits: cuDNN uses it by default, and other code may turn it on."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    switches: list[tuple[object, str, object]]
    if hasattr(cudnn, "conv"):  # from torch 2.9, which may refuse to read the older switches
        switches = [(each, "fp32_precision", "ieee") for each in (matmul, cudnn.conv)]
    else:
        switches = [(each, "allow_tf32", False) for each in (matmul, cudnn)]
    with ExitStack() as stack:
        for owner, name, value in switches:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
