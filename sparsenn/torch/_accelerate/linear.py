"""The rules for `linear`, and for `addmm`, by which GPT-2's layers spell it."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sparsenn_kernels.lang import target

from .._calls import Call
from .products import Gradients, Product, multiply
from .verdicts import Declined

_LARGE = 2  # times the least that is worth a look


class _Rival(NamedTuple):
    """How PyTorch's dense product compares with ours."""

    fewest_products: float  # multiplications, whose time dwarfs that of a look for zeros
    handicap: float  # these two as in `Product`
    densest: float


@cache
def _rival() -> _Rival:
    """MKL uses only half of a Zen 5's vector width, so fewer zeros are enough there."""
    is_at_half_width = target.cpu()[1] == "znver5" and target.vector_bytes() == 64 and torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
    return _Rival(96e6, 1.7, 0.8) if is_at_half_width else _Rival(128e6, 0.9, 0.35)


def _gradients(dy: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> Gradients:
    rows = dy.reshape(-1, dy.shape[-1])
    dx = rows.mm(weight).view(x.shape) if wanted[0] else None
    dweight = None
    if wanted[1]:  # in the weight's own order, which saves autograd a copy
        inputs = x.reshape(-1, x.shape[-1])
        dweight = inputs.t().mm(rows).t() if weight.stride(0) == 1 else rows.t().mm(inputs)
    return [dx, dweight, rows.sum(0) if wanted[2] else None]


def size(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> float:
    return input.numel() * weight.shape[0] / _rival().fewest_products if input.numel() >= 8 * input.shape[-1] else 0


def run(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise Declined("its weight isn't a matrix, or its bias isn't a row")
    tensors = (input, weight) if bias is None else (input, weight, bias)
    call = Call("linear", ("x", "weight", "bias")[: len(tensors)], {})
    product = Product(call, functional.linear, _gradients, _rival().handicap, _rival().densest)
    return multiply(product, tensors, is_large=size(input, weight) >= _LARGE)


def addmm_size(input: Tensor, mat1: Tensor, mat2: Tensor, **others: Any) -> float:
    return mat1.numel() * mat2.shape[1] / _rival().fewest_products if len(mat1) >= 8 else 0


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1, out: Any = None) -> Tensor:
    if beta != 1 or alpha != 1 or out is not None or mat1.dim() != 2:
        raise Declined("it is more than a linear layer")
    return run(mat1, mat2.t(), input)
