"""`torch.nn.functional`'s functions, run by sparsenn on CPU tensors, with autograd. Needs PyTorch.

The signatures are PyTorch's, so changing the import ports a call. Extra arguments are keyword-only.
"""

import warnings
from collections.abc import Sequence
from typing import Any

try:
    import torch
except ImportError as error:
    raise ImportError("sparsenn.torch needs PyTorch; install sparsenn's torch extra, or torch itself") from error
from torch import Tensor

from .._dispatch import Path as _Path
from ._autograd import apply as _apply
from ._autograd import seed_for as _seed_for

__all__ = [
    "dropout",
    "linear",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "relu",
    "scaled_dot_product_attention",
    "softmax",
]

_Sizes = int | Sequence[int]


def _copy_back(name: str, input: Tensor, result: Tensor) -> Tensor:
    if input.layout != torch.strided:
        raise ValueError(f"{name}: inplace=True would change the pattern of a sparse input; use inplace=False")
    return input.copy_(result)


def relu(input: Tensor, inplace: bool = False, *, path: _Path = "auto") -> Tensor:
    """As `sparsenn.relu`. A CSR or COO tensor gives one of the same layout."""
    result: Tensor = _apply("relu", {"x": input}, path=path)
    return _copy_back("relu", input, result) if inplace else result


def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    seed: int | None = None,
    path: _Path = "auto",
) -> Tensor:
    """As `sparsenn.dropout`. With no `seed`, one is drawn from PyTorch's generator."""
    if not training and isinstance(input, Tensor) and input.is_cpu and isinstance(p, float | int) and 0 <= p <= 1:
        return input
    result: Tensor = _apply(
        "dropout", {"x": input, "seed": _seed_for(p, seed)}, p=p, training=training, seed=seed, path=path
    )
    return _copy_back("dropout", input, result) if inplace else result


def softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    path: _Path = "auto",
) -> Tensor:
    """As `sparsenn.softmax`: a sparse tensor's unstored zeros get weight too, and the result is dense."""
    if dim is None:
        dim = 0 if input.dim() in (0, 1, 3) else 1
        warnings.warn(f"softmax: with no dim, PyTorch's old rule picks dim={dim}; pass it", stacklevel=_stacklevel - 1)
    result: Tensor = _apply("softmax", {"x": input if dtype is None else input.to(dtype)}, axis=dim, path=path)
    return result


def _pool(axes: int, input: Tensor, *settings: Any) -> Any:
    names = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices", "input_shape", "path")
    return _apply(f"max_pool{axes}d", {"x": input}, **dict(zip(names, settings, strict=True)))


def max_pool1d(
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    input_shape: Sequence[int] | None = None,
    path: _Path = "auto",
) -> Any:
    """As `sparsenn.max_pool1d`."""
    return _pool(1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices, input_shape, path)


def max_pool2d(
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    input_shape: Sequence[int] | None = None,
    path: _Path = "auto",
) -> Any:
    """As `sparsenn.max_pool2d`."""
    return _pool(2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices, input_shape, path)


def max_pool3d(
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    input_shape: Sequence[int] | None = None,
    path: _Path = "auto",
) -> Any:
    """As `sparsenn.max_pool3d`."""
    return _pool(3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices, input_shape, path)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: tuple[int | None, int | None] | None = None,
    query_offset: int | Tensor = 0,
    seed: int | None = None,
    path: _Path = "auto",
) -> Tensor:
    """As `sparsenn.scaled_dot_product_attention`. It stays fused under dropout, and takes a sparse mask."""
    if isinstance(attn_mask, Tensor) and attn_mask.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "scaled_dot_product_attention: attn_mask requires a gradient, which sparsenn doesn't compute; "
            "pass attn_mask.detach(), or use PyTorch's function for a learned bias"
        )
    tensors: dict[str, Any] = {
        "query": query,
        "key": key,
        "value": value,
        "attn_mask": attn_mask,
        "seed": _seed_for(dropout_p, seed),
    }
    options: dict[str, Any] = {
        "dropout_p": dropout_p,
        "is_causal": is_causal,
        "scale": scale,
        "enable_gqa": enable_gqa,
        "window": window,
    }
    (tensors if isinstance(query_offset, Tensor) else options)["query_offset"] = query_offset
    result: Tensor = _apply("scaled_dot_product_attention", tensors, **options, seed=seed, path=path)
    return result


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, path: _Path = "auto") -> Tensor:
    """As `sparsenn.linear`. A sparse weight gets a sparse gradient on its own pattern."""
    result: Tensor = _apply("linear", {"x": input, "weight": weight, "bias": bias}, path=path)
    return result
