"""oneDNN's products against torch's own. They are forced on, so that any x86 CPU tests them."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from pcmil import matrices

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def always(monkeypatch):
    monkeypatch.setattr(matrices, "USE_ONEDNN", True)
    monkeypatch.setattr(matrices, "MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(matrices, "MIN_IN_A_BATCH", 1)
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(24,), (1, 24), (37, 24), (3, 5, 24), (0, 24)])
@pytest.mark.parametrize(("outputs", "bias"), [(1, True), (19, True), (19, False)])
def test_a_layer_keeps_its_outputs_and_gradients(shape, outputs, bias):
    layer = nn.Linear(24, outputs, bias)
    whole = torch.randn(*shape[:-1], 48, requires_grad=True)
    wanted = torch.randn(*shape[:-1], outputs)

    def results():
        output = layer(whole[..., ::2]).relu_()
        return output, torch.autograd.grad(output, [whole, *layer.parameters()], wanted)

    plain = results()
    matrices.speed_up_linear_layers(layer)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast = results()
    torch.testing.assert_close(fast, plain)
    assert any("mkldnn" in event.name for event in profile.events()) == bool(whole.numel())


def test_onednn_is_never_given_a_matrix_with_gaps(monkeypatch):
    multiply, given = torch.ops.mkldnn._linear_pointwise, []

    def watched(inputs, weight, *rest):
        given.append(weight.is_contiguous() or weight.T.is_contiguous())
        return multiply(inputs, weight, *rest)

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", watched)
    inputs, weight = (torch.randn(8, 32, requires_grad=True)[:, :16] for _ in range(2))
    matrices.product(inputs, weight).sum().backward()
    assert given == [True] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_sizes_of_bag_seen():
    def megabytes_after(sizes):
        for size in sizes:
            matrices.product(torch.zeros(size, 64), torch.zeros(64, 64))
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1000

    filled = megabytes_after(range(1000, 1100))
    assert megabytes_after(range(1100, 1500)) - filled < 100


def test_a_batch_of_products_is_bmms():
    inputs, weights = torch.randn(4, 7, 16), torch.randn(4, 16, 9)
    torch.testing.assert_close(matrices.products(inputs, weights), inputs @ weights)


def test_other_precisions_are_left_to_torch():
    inputs, weight = torch.randn(7, 16), torch.randn(9, 16)
    assert matrices.product(inputs.double(), weight.double()).dtype == torch.float64
    with torch.autocast("cpu", torch.bfloat16):
        assert matrices.product(inputs, weight).dtype == torch.bfloat16
