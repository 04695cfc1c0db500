"""The rules for `linear`, and for `addmm`, by which GPT-2's layers spell it."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from sparsenn_kernels.lang import target

from .._calls import Call
from .products import Gradients, Product, multiply
from .verdicts import Declined

_FEWEST_PRODUCTS = 24e6  # multiplications, whose time dwarfs that of a glance for zeros
_LARGE = 10  # times that
_FEWEST_ROWS = 8


@cache
def _slowness() -> float:
    """Of PyTorch's multiplies. MKL uses only half of a Zen 5's vector width."""
    is_at_half_width = target.cpu()[1] == "znver5" and target.vector_bytes() == 64 and torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
    return 1.7 if is_at_half_width else 0.9


def _gradients(dy: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> Gradients:
    rows = dy.reshape(-1, dy.shape[-1])
    dx = rows.mm(weight).view(x.shape) if wanted[0] else None
    dweight = None
    if wanted[1]:  # in the weight's own order, which saves autograd a copy
        inputs = x.reshape(-1, x.shape[-1])
        dweight = inputs.t().mm(rows).t() if weight.stride(0) == 1 else rows.t().mm(inputs)
    return [dx, dweight, rows.sum(0) if wanted[2] else None]


def size(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> float:
    multiple = input.numel() * weight.shape[0] / _FEWEST_PRODUCTS
    if multiple >= 1 and input.numel() < _FEWEST_ROWS * input.shape[-1]:
        raise Declined("it has too few rows to repay reading the weight for its zeros")
    return multiple


def run(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise Declined("its weight isn't a matrix, or its bias isn't a row")
    # PyTorch saves views of these, so giving one other `.data` before the backward pass changes no gradient.
    weight = weight[...]
    if input.dim() != 2:
        input = input[...]
    tensors = (input, weight) if bias is None else (input, weight, bias)
    call = Call("linear", ("x", "weight", "bias")[: len(tensors)], {})
    rows = math.prod(input.shape[:-1])
    multiplies = _slowness() * rows * weight.numel() * input.element_size() / 4
    moved_bytes = (input.numel() + weight.numel() + rows * len(weight)) * input.element_size()
    product = Product(call, linear, _gradients, multiplies, moved_bytes, may_be_full=_slowness() > 1)
    return multiply(product, tensors, is_large=size(input, weight) >= _LARGE)


def addmm_size(input: Tensor, mat1: Tensor, mat2: Tensor, **others: Any) -> float:
    return size(mat1, mat2.t()) if mat2.dim() == 2 else 0


def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1, out: Any = None
) -> Tensor | None:
    if beta != 1 or alpha != 1 or out is not None or mat1.dim() != 2:
        raise Declined("it is more than a linear layer")
    return run(mat1, mat2.t(), input)
