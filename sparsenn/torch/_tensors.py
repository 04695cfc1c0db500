"""Tensors as arrays and back, sharing memory wherever the type allows. Every copy counts against the memory limit."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .._runtime.memory import require_memory
from .._storage.operands import operand

_STRIDED = torch.strided
_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_IN_BLOCKS = (torch.sparse_bsr, torch.sparse_bsc)
_LAYOUTS = (_STRIDED, torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, *_IN_BLOCKS)
_INDEX_BYTES = 8


class Storage(NamedTuple):
    """How a tensor holds its values. A result or a gradient is given the storage of an input."""

    dtype: torch.dtype
    layout: torch.layout = _STRIDED
    block: tuple[int, ...] = ()

    @staticmethod
    def of(tensor: Tensor) -> "Storage":
        if tensor.layout is _STRIDED:
            return dense_storage(tensor.dtype)
        block = tuple(tensor.detach().values().shape[1:]) if tensor.layout in _IN_BLOCKS else ()
        return Storage(tensor.dtype, tensor.layout, block)


dense_storage = functools.cache(Storage)


def check(op: str, name: str, value: object) -> None:
    """Raise unless the value is a CPU tensor that the ops can read."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(value).__name__}; arrays go to sparsenn.{op}")
    if not value.is_cpu:
        raise ValueError(f"{op}: {name} is on {value.device}, and sparsenn runs on the CPU only; pass {name}.cpu()")
    if value.layout not in _LAYOUTS or value.is_nested or value.is_quantized:
        kind = "a nested tensor" if value.is_nested else f"{value.dtype} in layout {value.layout}"
        raise TypeError(f"{op}: {name} must be a plain dense or sparse tensor, got {kind}; convert it first")
    if value.layout != _STRIDED and value.sparse_dim() != value.dim():
        raise TypeError(
            f"{op}: {name} of shape {tuple(value.shape)} has batch or dense axes; make it a fully sparse COO tensor"
        )


def result_type(tensors: Iterable[Tensor], keeps_integers: bool) -> torch.dtype:
    dtypes = [tensor.dtype for tensor in tensors]
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    if not floats:
        return dtypes[0] if keeps_integers else torch.float32
    return functools.reduce(torch.promote_types, floats)


def _values(tensor: Tensor) -> Any:
    """Return a dense tensor as an array. NumPy lacks bfloat16, so that is copied to float32."""
    if tensor.dtype is not torch.bfloat16:
        return tensor.numpy(force=True)
    unbroadcast = tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    require_memory(f"a float32 copy of a bfloat16 tensor of shape {tuple(tensor.shape)}", 4 * unbroadcast.numel())
    return unbroadcast.float().expand(tensor.shape).numpy()


def _compressed(tensor: Tensor) -> Any:
    """View a compressed tensor as SciPy's. Its buffers are attached later, so it neither copies nor trusts them."""
    shape = tuple(tensor.shape)
    values = _values(tensor.values())
    if tensor.layout in _BY_ROWS:
        indptr = tensor.crow_indices()
        indices = tensor.col_indices()
    else:
        indptr = tensor.ccol_indices()
        indices = tensor.row_indices()
    if tensor.layout in _IN_BLOCKS:
        array = scipy.sparse.bsr_array(shape, blocksize=values.shape[1:])
    else:
        array = (scipy.sparse.csr_array if tensor.layout in _BY_ROWS else scipy.sparse.csc_array)(shape)
    array.data = values
    array.indices = indices.numpy()
    array.indptr = indptr.numpy()
    return array


def to_array(tensor: Tensor) -> Any:
    """Return a tensor as a NumPy array, or a sparse one as SciPy's."""
    if tensor.layout is _STRIDED:
        return _values(tensor)
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_bsc:  # which SciPy lacks. Its transpose is BSR, whose gate checks it.
        return _as_coo(_compressed(tensor.t())).T
    if tensor.layout != torch.sparse_coo:
        return _compressed(tensor)
    if tensor.sparse_dim() != tensor.dim():  # only a gradient gets here, such as a sparse embedding's
        require_memory(f"a dense gradient of shape {tuple(tensor.shape)}", tensor.numel() * tensor.element_size())
        return _values(tensor.to_dense())
    array = scipy.sparse.coo_array(tuple(tensor.shape))
    array.data = _values(tensor._values())
    array.coords = tuple(tensor._indices().numpy())
    return array


def _as_coo(blocks: Any) -> Any:
    _require_entries(blocks.shape, blocks.data.size, blocks.data.itemsize)
    operand("a BSC tensor", blocks)
    return blocks.tocoo()


def _require_entries(shape: tuple[int, ...], entries: int, itemsize: int, held: int = 0) -> None:
    """Check the memory for changing a sparse format: the entries twice over, their coordinates, and a permutation."""
    each = 2 * (itemsize + _INDEX_BYTES * len(shape)) + _INDEX_BYTES
    require_memory(f"a sparse tensor of shape {shape} with {entries} entries", held + entries * each)


def _cast(array: Any, dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(array)
    if tensor.dtype is dtype:
        return tensor
    require_memory(f"a result of shape {array.shape} as {dtype}", array.nbytes + array.size * dtype.itemsize)
    return tensor.to(dtype)


def _to_compressed(array: Any, storage: Storage) -> Tensor:
    if storage.layout == torch.sparse_bsc:
        return _to_compressed(array.T, Storage(storage.dtype, torch.sparse_bsr, storage.block[::-1])).t().detach()
    if storage.layout == torch.sparse_bsr:
        array = array.tobsr(storage.block)
        array.sort_indices()
    else:
        array = array.tocsr() if storage.layout == torch.sparse_csr else array.tocsc()
    indptr, indices = (torch.from_numpy(part).long() for part in (array.indptr, array.indices))
    values = _cast(array.data, storage.dtype)
    return torch.sparse_compressed_tensor(
        indptr, indices, values, array.shape, layout=storage.layout, check_invariants=False
    )


def to_tensor(array: Any, storage: Storage) -> Tensor:
    """Return an op's result, which is a dense array or a canonical sparse one, as a tensor of this storage."""
    is_dense = isinstance(array, np.ndarray)
    if storage.layout is _STRIDED:
        if not is_dense:
            require_memory(f"a dense gradient of shape {array.shape}", math.prod(array.shape) * array.dtype.itemsize)
        return _cast(array if is_dense else array.toarray(), storage.dtype)
    if is_dense:
        _require_entries(array.shape, int(np.count_nonzero(array)), array.itemsize, held=array.nbytes)
        array = scipy.sparse.coo_array(array.astype(np.float32) if array.dtype == np.float16 else array)
    elif storage.layout == torch.sparse_csr:
        widened = _INDEX_BYTES * (array.nnz + array.shape[0])
        require_memory(f"a CSR tensor of shape {array.shape}", array.data.nbytes + array.indices.nbytes + widened)
    else:
        _require_entries(array.shape, array.nnz, array.dtype.itemsize)
    if storage.layout != torch.sparse_coo:
        return _to_compressed(array, storage)
    coords = torch.from_numpy(np.array(array.tocoo().coords, np.int64))
    values = _cast(array.data, storage.dtype)
    return torch.sparse_coo_tensor(coords, values, array.shape, is_coalesced=True, check_invariants=False)


@functools.lru_cache(maxsize=256)
def stand_in(shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """Return zeros that take no memory, for an operand of which a backward op reads only the shape and type."""
    return np.broadcast_to(_values(torch.zeros((), dtype=dtype, device="cpu")), shape)
