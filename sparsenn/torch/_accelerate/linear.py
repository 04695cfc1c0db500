"""The rules for `linear`, and for `addmm`, by which GPT-2's layers spell it."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from .._calls import Call
from .products import Gradients, Product, multiply
from .verdicts import Declined

_FEWEST_PRODUCTS = 128e6  # multiplications, whose time dwarfs that of a look for zeros
_HANDICAP, _DENSEST = 0.9, 0.35


def _gradients(dy: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> Gradients:
    rows = dy.reshape(-1, dy.shape[-1])
    dx = rows.mm(weight).view(x.shape) if wanted[0] else None
    dweight = None
    if wanted[1]:  # in the weight's own order, which saves autograd a copy
        inputs = x.reshape(-1, x.shape[-1])
        dweight = inputs.t().mm(rows).t() if weight.stride(0) == 1 else rows.t().mm(inputs)
    return [dx, dweight, rows.sum(0) if wanted[2] else None]


def size(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> float:
    return input.numel() * weight.shape[0] / _FEWEST_PRODUCTS if input.numel() >= 8 * input.shape[-1] else 0


def run(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise Declined("its weight isn't a matrix, or its bias isn't a row")
    tensors = (input, weight) if bias is None else (input, weight, bias)
    call = Call("linear", ("x", "weight", "bias")[: len(tensors)], {})
    return multiply(Product(call, functional.linear, _gradients, _HANDICAP, _DENSEST), tensors)


def addmm_size(input: Tensor, mat1: Tensor, mat2: Tensor, **others: Any) -> float:
    return mat1.numel() * mat2.shape[1] / _FEWEST_PRODUCTS if len(mat1) >= 8 else 0


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1, out: Any = None) -> Tensor:
    if beta != 1 or alpha != 1 or out is not None or mat1.dim() != 2:
        raise Declined("it is more than a linear layer")
    return run(mat1, mat2.t(), input)
