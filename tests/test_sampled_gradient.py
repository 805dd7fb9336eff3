import pytest
import torch

from pcmil.mil.backbones.abmil import ABMIL, PlainABMIL
from pcmil.mil.sampled_gradient import logits_with_sampled_gradient


def gradient_of(backbone, logits):
    found = torch.autograd.grad(logits.square().sum(), list(backbone.parameters()))
    return torch.cat([each.flatten() for each in found])


@pytest.mark.parametrize("kind", [ABMIL, PlainABMIL])
def test_the_output_is_exact_and_the_mean_gradient_is_the_exact_one(kind, monkeypatch):
    torch.manual_seed(0)
    backbone, inputs = kind(8, 2, 0.25), torch.randn(200, 8)
    torch.manual_seed(1)
    exact = backbone(inputs)[0]
    wanted, found = gradient_of(backbone, exact), []
    for start in torch.linspace(0.005, 0.995, 100):  # the whole range of its one random number
        monkeypatch.setattr(torch, "rand", lambda *_, start=start, **__: start)
        torch.manual_seed(1)  # the same dropout
        logits = logits_with_sampled_gradient(backbone, inputs)
        assert torch.allclose(logits, exact, atol=1e-5)
        found.append(gradient_of(backbone, logits))
    single, mean = ((each - wanted).norm() / wanted.norm() for each in (found[0], sum(found) / 100))
    assert mean < 0.01 < single / 5
