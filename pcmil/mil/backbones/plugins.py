"""Load another package's backbone, and hold it to the contract."""

import inspect
from collections.abc import Sequence
from importlib.metadata import EntryPoint
from typing import Any

import torch

from pcmil.errors import SettingsError, reason_for
from pcmil.mil.backbones.base import Backbone


def load_plugin(point: EntryPoint, subject: str) -> type[Backbone]:
    """`subject` names the plugin at the start of each error."""
    try:
        loaded = point.load()
    except Exception as error:  # importing runs the package's own code
        raise SettingsError(
            f"{subject} cannot be imported ({reason_for(error)}). Mend or reinstall its package."
        ) from error
    if not (isinstance(loaded, type) and issubclass(loaded, Backbone)):
        raise SettingsError(f"{subject} is no Backbone. Make it a subclass of pcmil.Backbone.")
    if loaded.forward is Backbone.forward:
        raise SettingsError(f"{subject} has no forward. Write one: see docs/backbones.md.")
    try:
        inspect.signature(loaded).bind("width", "outputs", "dropout_rate")
    except TypeError as error:
        raise SettingsError(
            f"{subject} cannot be built ({error}). Let it take (width, outputs, dropout_rate)."
        ) from error
    return _checked(loaded, subject)


def _checked(plugin: Any, subject: str) -> type[Backbone]:
    """Real answers are checked, since a trial run would have to guess a width that it accepts."""

    class Checked(plugin):
        def __init__(self, width: int, outputs: int, dropout_rate: float) -> None:
            super().__init__(width, outputs, dropout_rate)
            self._promised_outputs = outputs

        def forward(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            answer = super().forward(features)
            wanted = [(self._promised_outputs,), (len(features),)]
            _check_shapes(answer, wanted, f"{subject} must return logits and attention")
            if not self.training:  # reading values would make each training step wait for a GPU
                _check_attention(answer[1], subject)
            return answer

        def score_bags(
            self, features: torch.Tensor, groupings: Sequence[tuple[torch.Tensor, int]]
        ) -> list[torch.Tensor]:
            answer = super().score_bags(features, groupings)
            wanted = [(count, self._promised_outputs) for _, count in groupings]
            _check_shapes(answer, wanted, f"{subject} must return, from score_bags, logits")
            return answer

    Checked.__name__ = plugin.__name__
    return Checked


def _check_shapes(answer: object, wanted: Sequence[tuple[int, ...]], demand: str) -> None:
    parts = answer if isinstance(answer, tuple | list) else [answer]
    found = [tuple(x.shape) if isinstance(x, torch.Tensor) else type(x).__name__ for x in parts]
    if found != wanted:
        raise SettingsError(f"{demand} of shapes {wanted}, not {found}. See docs/backbones.md.")


def _check_attention(attention: torch.Tensor, subject: str) -> None:
    lowest, total = attention.min().item(), attention.float().sum().item()
    if lowest < 0 or abs(total - 1) > 0.02:  # wide enough for 16 bits
        raise SettingsError(
            f"{subject} gave attention that starts at {lowest:.3g} and sums to {total:.3g}. "
            "Make it non-negative with a sum of 1, as a softmax does."
        )
