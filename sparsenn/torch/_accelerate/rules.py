"""For each of PyTorch's functions that we can do: how large a call must be to win, and how to take it.

A taken call returns what PyTorch's would, down to the strides. Each size is where ours was measured to draw ahead, the
cost of taking the call included.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import _context, _layers, _pools, _products
from . import convolution, linear
from .convolution import each
from .layouts import is_laid_out, require_compact, require_contiguous, require_images
from .verdicts import Declined, Rule

RULES: dict[Any, Rule] = {}


def _add(op: str, size: Callable[..., float], run: Callable[..., Any], *others: Any) -> None:
    for function in (getattr(functional, op), *others):
        RULES[function] = Rule(op, size, run)


def _by_elements(fewest: float) -> Callable[..., float]:
    return lambda input, *args, **kwargs: input.numel() / fewest


def _as_fast(*args: Any, **kwargs: Any) -> Any:
    raise Declined("it is bound by memory, and PyTorch's is as fast")


def _gelu_size(input: Tensor, *, approximate: str = "none") -> float:
    if approximate == "none":
        raise Declined("PyTorch's exact GELU is as fast")
    return input.numel() / 130e3


def _gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    require_compact(input)
    return _layers.gelu(input, approximate)


def _silu(input: Tensor, inplace: bool = False) -> Tensor:
    if inplace:
        raise Declined("it is in place")
    require_compact(input)
    return _layers.silu(input)


def _norm(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(input: Tensor, normalized_shape: Any, *args: Any, **kwargs: Any) -> Tensor:
        require_contiguous(input)
        return function(input, tuple(normalized_shape), *args, **kwargs)

    return run


def _cross_entropy(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if target.dtype is not (input.dtype if target.shape == input.shape else torch.int64):
        raise Declined("its target is neither int64 classes nor probabilities")
    require_contiguous(input)
    require_contiguous(target)
    return _layers.cross_entropy(input, target, *args, **kwargs)


def _dropout_size(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> float:
    if not training:
        raise Declined("it drops nothing")
    return input.numel() / 24e3


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if p == 0:
        raise Declined("it drops nothing")
    if 1 in input.shape:
        require_compact(input)
    return _layers.dropout(input, p, training, inplace, memory_format=torch.preserve_format)


def _along(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(input: Tensor, dim: int | None = None, _stacklevel: Any = 3, dtype: torch.dtype | None = None) -> Tensor:
        dtype = _stacklevel if isinstance(_stacklevel, torch.dtype) else dtype  # as `torch.softmax` takes it
        if dim is None or dtype not in (None, input.dtype):
            raise Declined("it has no dim, or changes the type")
        require_contiguous(input)
        return function(input, dim)

    return run


def _pool(axes: int, function: Callable[..., Any], keeps_layout: bool = True) -> Callable[..., Any]:
    def run(input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, *args: Any, **kwargs: Any) -> Any:
        if input.dim() - axes not in (1, 2):
            raise Declined("its input has the wrong number of axes")
        sizes = zip(each(padding, axes), each(kernel_size, axes), input.shape[-axes:], strict=True)
        if any(type(side) is not int or 2 * side > kernel or kernel > length for side, kernel, length in sizes):
            raise Declined("its padding is over half its window, or its window is larger than its input")
        require_images(axes, input)
        if not keeps_layout:  # PyTorch's result is then contiguous
            require_contiguous(input)
        return function(input, kernel_size, stride, padding, *args, **kwargs)

    return run


def _attention_size(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **kwargs: Any
) -> float:
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    if dropout_p or (attn_mask is not None and attn_mask.requires_grad):  # PyTorch then holds every score
        return scores / 24e3
    is_biased = attn_mask is not None and attn_mask.is_floating_point()
    return scores * (query.shape[-1] + value.shape[-1]) / (400e6 if is_biased else 64e6)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **kwargs: Any
) -> Tensor:
    if attn_mask is not None and (args[0] if args else kwargs.get("is_causal")):
        raise Declined("it has both a mask and is_causal")
    scale = kwargs.get("scale")
    if (attn_mask is not None and attn_mask.dim() < 2) or (scale is not None and scale <= 0):
        raise Declined("its mask has under two axes, or its scale isn't positive")
    y = _products.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, *args, **kwargs)
    if dropout_p or is_laid_out(query) or not _context.fuses_attention(query, key, value, attn_mask, kwargs):
        return y
    return torch.empty_like(query).copy_(y)  # as PyTorch's fused kernel lays it out


_add("linear", linear.size, linear.run)
RULES[torch.addmm] = Rule("linear", linear.addmm_size, linear.addmm)
_add("scaled_dot_product_attention", _attention_size, _attention)
_add("dropout", _dropout_size, _dropout, torch.dropout)
_add("relu", _as_fast, _as_fast, torch.relu, Tensor.relu)
_add("gelu", _gelu_size, _gelu)
_add("silu", _by_elements(1e6), _silu)
_add("softmax", _by_elements(1e6), _along(_layers.softmax), torch.softmax, Tensor.softmax)
_add("log_softmax", _by_elements(1e6), _along(_layers.log_softmax), torch.log_softmax, Tensor.log_softmax)
_add("cross_entropy", _by_elements(700e3), _cross_entropy)
_add("layer_norm", _by_elements(3e6), _norm(_layers.layer_norm))
_add("rms_norm", _by_elements(130e3), _norm(_layers.rms_norm))
GELU, RMS_NORM = RULES[functional.gelu], RULES[functional.rms_norm]
for _axes in (1, 2, 3):
    _max_pool = partial(getattr(_pools, f"max_pool{_axes}d"), memory_format=torch.preserve_format)
    _fewest = 250e3 if _axes == 1 else 64e3
    _add(f"max_pool{_axes}d", _by_elements(_fewest), _pool(_axes, _max_pool), getattr(torch, f"max_pool{_axes}d"))
    _avg_pool = _pool(_axes, getattr(_pools, f"avg_pool{_axes}d"), keeps_layout=_axes < 3)
    _add(f"avg_pool{_axes}d", _by_elements(_fewest), _avg_pool)
    _add(f"conv{_axes}d", convolution.size, partial(convolution.run, _axes))
