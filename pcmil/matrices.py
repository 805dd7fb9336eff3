"""Float32 matrix products by oneDNN, on CPUs with AVX-512.

torch gives them to MKL, which uses only half that width on AMD's. It has no public way to choose,
so this is the operator that its own compiler calls.
"""

import os
from typing import Any

import torch
from torch import nn
from torch.nn import functional

USE_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
# oneDNN makes a kernel for each new shape, which fewer multiplications would not repay.
MIN_MULTIPLICATIONS, MIN_IN_A_BATCH = 50_000_000, 4_000_000

# It and torch would each keep 1,024 kernels, and bags of every size would fill gigabytes with them.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "64")


class Linear(nn.Linear):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return product(inputs, self.weight, self.bias)


def speed_up_linear_layers(network: nn.Module) -> None:
    """In place. They stay the same objects, since some networks read their weights directly."""
    for layer in network.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear


def product(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """What `functional.linear` gives."""
    if _suits(inputs, weight, MIN_MULTIPLICATIONS):
        rows = inputs.reshape(-1, weight.shape[1])
        return _Product.apply(rows, weight, bias).view(*inputs.shape[:-1], -1)
    return functional.linear(inputs, weight, bias)


def products(inputs: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """What `torch.bmm` gives."""
    if _suits(inputs[0], weights[0].T, MIN_IN_A_BATCH):
        pairs = zip(inputs, weights.mT, strict=True)
        return torch.stack([_Product.apply(rows, weight, None) for rows, weight in pairs])
    return torch.bmm(inputs, weights)


def _suits(inputs: torch.Tensor, weight: torch.Tensor, least: int) -> bool:
    return (
        USE_ONEDNN
        and inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and inputs.numel() * len(weight) >= least
        and not torch.is_autocast_enabled("cpu")
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.save_for_backward(inputs, weight)
        if not weight.T.is_contiguous():  # with gaps between its rows, it is 2,000 times slower
            weight = weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (inputs, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product(gradient, weight.T) if wanted[0] else None,
            product(gradient.T, inputs.T) if wanted[1] else None,
            gradient.sum(dim=0) if wanted[2] else None,
        )
