"""Activations, dropout, norms and losses."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from .._planning.dispatch import Path
from ._memory_format import is_preserved, memory_order
from ._routing import apply, given


def _copy_back(op: str, input: Tensor, result: Tensor) -> Tensor:
    if isinstance(input, Tensor) and input.layout != torch.strided:
        raise ValueError(f"{op}: inplace=True would change the pattern of a sparse input; use inplace=False")
    return input.copy_(result)


def relu(
    input: Tensor,
    inplace: bool = False,
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
    path: Path = "auto",
) -> Tensor:
    """As `sparsenn.relu`. A sparse tensor gives one of the same layout."""
    order = memory_order(input) if is_preserved("relu", memory_format) else None
    result: Tensor = apply("relu", {"x": input}, {"path": path}, order=order)
    return _copy_back("relu", input, result) if inplace else result


def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    seed: int | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
    path: Path = "auto",
) -> Tensor:
    """As `sparsenn.dropout`. With no `seed`, one is drawn from PyTorch's generator.

    With `torch.preserve_format`, the mask counts positions in the order of memory.
    """
    order = memory_order(input) if is_preserved("dropout", memory_format) else None
    if not training and isinstance(input, Tensor) and input.is_cpu and isinstance(p, (float, int)) and 0 <= p <= 1:
        return input
    options = {"p": p, "training": training, "seed": seed, "path": path}
    result: Tensor = apply("dropout", {"x": input}, options, p=p, order=order)
    return _copy_back("dropout", input, result) if inplace else result


def _along(op: str, input: Tensor, dim: int | None, stacklevel: int, dtype: torch.dtype | None, path: Path) -> Tensor:
    """Run one of the softmaxes along `dim`."""
    if dim is None:
        dim = 0 if input.dim() in (0, 1, 3) else 1
        warnings.warn(f"{op}: with no dim, PyTorch's old rule picks dim={dim}; pass it", stacklevel=stacklevel)
    result: Tensor = apply(op, {"x": input if dtype is None else input.to(dtype)}, {"axis": dim, "path": path})
    return result


def softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    path: Path = "auto",
) -> Tensor:
    """As `sparsenn.softmax`: a sparse tensor's unstored zeros get weight too, and the result is dense."""
    return _along("softmax", input, dim, _stacklevel, dtype, path)


def sparse_softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None, *, path: Path = "auto") -> Tensor:
    """As `sparsenn.sparse_softmax` and `torch.sparse.softmax`: over the stored entries only, on their pattern."""
    return _along("sparse_softmax", input, dim, stacklevel=3, dtype=dtype, path=path)


def log_softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    path: Path = "auto",
) -> Tensor:
    """As `sparsenn.log_softmax`."""
    return _along("log_softmax", input, dim, _stacklevel, dtype, path)


def gelu(input: Tensor, approximate: str = "none", *, path: Path = "auto") -> Tensor:
    """As `sparsenn.gelu`."""
    result: Tensor = apply("gelu", {"x": input}, {"approximate": approximate, "path": path}, order=memory_order(input))
    return result


def silu(input: Tensor, inplace: bool = False, *, path: Path = "auto") -> Tensor:
    """As `sparsenn.silu`."""
    source = input.clone() if inplace and input.requires_grad else input  # backward reads the values from before
    result: Tensor = apply("silu", {"x": source}, {"path": path}, order=memory_order(input))
    return _copy_back("silu", input, result) if inplace else result


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    path: Path = "auto",
) -> Tensor:
    """As `sparsenn.layer_norm`."""
    options = {"normalized_shape": normalized_shape, "eps": eps, "path": path}
    result: Tensor = apply("layer_norm", given({"x": input}, weight=weight, bias=bias), options)
    return result


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    path: Path = "auto",
) -> Tensor:
    """As `sparsenn.rms_norm`."""
    options = {"normalized_shape": normalized_shape, "eps": eps, "path": path}
    result: Tensor = apply("rms_norm", given({"x": input}, weight=weight), options)
    return result


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    path: Path = "auto",
) -> Tensor:
    """As `sparsenn.cross_entropy`. `size_average` and `reduce` are PyTorch's older spelling of `reduction`."""
    if size_average is not None or reduce is not None:
        reduction = "mean" if size_average in (None, True) else "sum"
        if reduce not in (None, True):
            reduction = "none"
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing, "path": path}
    tensors = given({"x": input, "target": target}, weight=weight)
    result: Tensor = apply("cross_entropy", tensors, options, heeds_autocast=True)
    return result
