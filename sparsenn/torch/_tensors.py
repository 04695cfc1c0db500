"""Tensors as arrays and back, sharing memory wherever the type allows."""

import functools
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

_LAYOUTS = (torch.strided, torch.sparse_csr, torch.sparse_coo)


def check(op: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(value).__name__}; arrays go to sparsenn.{op}")
    if not value.is_cpu:
        raise ValueError(f"{op}: {name} is on {value.device}, and sparsenn runs on the CPU only; pass {name}.cpu()")
    if value.layout not in _LAYOUTS or value.is_nested or value.is_quantized:
        raise TypeError(
            f"{op}: {name} must be a plain dense, CSR or COO tensor, got layout {value.layout}; convert it first"
        )
    if value.layout != torch.strided and value.sparse_dim() != value.dim():
        raise TypeError(
            f"{op}: {name} of shape {tuple(value.shape)} has batch or dense axes; make it a fully sparse COO tensor"
        )


def _values(tensor: Tensor) -> Any:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def to_array(tensor: Tensor) -> Any:
    if tensor.layout == torch.strided:
        return _values(tensor)
    tensor, shape = tensor.detach(), tuple(tensor.shape)
    # The buffers are attached after construction, so that SciPy neither copies nor trusts them.
    if tensor.layout == torch.sparse_csr:
        array = scipy.sparse.csr_array(shape)
        array.data, array.indices, array.indptr = map(
            _values, (tensor.values(), tensor.col_indices(), tensor.crow_indices())
        )
    else:
        array = scipy.sparse.coo_array(shape)
        array.data, array.coords = _values(tensor._values()), tuple(tensor._indices().numpy())
    return array


def to_tensor(array: Any, dtype: torch.dtype, layout: torch.layout | None = None) -> Tensor:
    """A result in `layout`, or if none is given, dense or COO as the array is dense or sparse."""
    if not scipy.sparse.issparse(array):
        tensor = torch.from_numpy(array).to(dtype)
        return tensor if layout in (None, torch.strided) else tensor.to_sparse(layout=layout)
    if layout == torch.strided:
        return torch.from_numpy(array.toarray()).to(dtype)
    values = torch.from_numpy(array.data).to(dtype)
    if layout == torch.sparse_csr:
        indptr, indices = (torch.from_numpy(part).long() for part in (array.indptr, array.indices))
        return torch.sparse_csr_tensor(indptr, indices, values, array.shape, check_invariants=False)
    coords = torch.from_numpy(np.array(array.tocoo().coords, np.int64))
    return torch.sparse_coo_tensor(coords, values, array.shape, is_coalesced=True, check_invariants=False)


def result_type(tensors: list[Tensor], keeps_integers: bool) -> torch.dtype:
    floats = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    if not floats:
        return tensors[0].dtype if keeps_integers else torch.float32
    return functools.reduce(torch.promote_types, floats)


def to_gradient(array: Any, shape: torch.Size, dtype: torch.dtype, layout: torch.layout) -> Tensor:
    """In the form that autograd wants for an input of this kind. Only a bias can have been broadcast."""
    gradient = to_tensor(array, dtype, layout)
    return gradient if gradient.shape == shape else gradient.sum_to_size(shape)
