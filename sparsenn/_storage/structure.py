"""Checks a SciPy array's structure, and brings it to canonical CSR without changing it.

SciPy builds malformed arrays without complaint, and its conversions then read and write out of bounds.
Its `check_format` misses cases and edits the array, and `has_canonical_format` can be stale. So nothing
here trusts SciPy's view of an array until its buffers have been checked.
"""

import math
from typing import Any

import numpy as np
import scipy.sparse

from sparsenn_kernels import csr as kernels
from sparsenn_kernels.csr import Csr

from .._runtime.memory import require_memory
from .halves import is_half
from .sparse import INT64_MAX, Array, Sparse, csr_bytes, index_type, layout_of, positions_of

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
_PLAIN_LAYOUTS = {
    (np.dtype(value), (np.dtype(value).itemsize,), index, (index.itemsize,), index)
    for value in (np.float32, np.float64)
    for index in (_INT32, _INT64)
}


class _MalformedError(Exception):
    pass


def _require_copy(x: Any, entries: int, dtype: np.dtype[Any]) -> None:
    """Before a conversion. SciPy's row pointers, of 4 or 8 bytes, are held beside our own."""
    rows = layout_of(x.shape)[0]
    nbytes = csr_bytes(rows, entries, dtype) + (4 * rows if index_type(max(entries, *x.shape)) is np.int32 else 0)
    require_memory(f"a CSR copy of a {x.format.upper()} array of shape {x.shape}", nbytes)


def _indices(name: str, value: Any) -> Array:
    array = np.asarray(value)
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size):
        raise _MalformedError(f"{name} must be a 1-D integer array, got {array.dtype} of shape {array.shape}")
    return np.ascontiguousarray(array, _INT32 if array.dtype == _INT32 else _INT64)


def _values(value: Any, ndim: int = 1) -> Array:
    array = np.asarray(value)
    if array.ndim != ndim:
        raise _MalformedError(f"data must be {ndim}-D, got shape {array.shape}")
    if not array.dtype.isnative or is_half(array.dtype):  # SciPy can hold these, but not work on them
        return array.astype(np.float32 if is_half(array.dtype) else array.dtype.newbyteorder("="))
    return np.ascontiguousarray(array)


def _compressed(x: Any, data: Array, major: int, minor: int) -> tuple[Csr, bool]:
    """Checks indptr and indices. Returns them without unused room, and whether they are canonical."""
    indptr, indices = _indices("indptr", x.indptr).astype(_INT64, copy=False), _indices("indices", x.indices)
    if len(indptr) != major + 1:
        raise _MalformedError(f"indptr must have {major + 1} elements, got {len(indptr)}")
    if len(indices) != len(data):
        raise _MalformedError(f"it has {len(indices)} indices but {len(data)} values")
    verdict = kernels.inspect_structure(indptr, indices, major, minor, len(indices))
    if verdict == kernels.BAD_INDPTR:
        raise _MalformedError(f"indptr must start at 0, never decrease, and end within the {len(indices)} indices")
    count = indptr[major]
    if count < len(data):
        indices, data = indices[:count], data[:count]
    if verdict == kernels.BAD_INDEX:
        raise _MalformedError(f"indices must be from 0 to {minor - 1}, got {indices.min()} to {indices.max()}")
    return Csr(indptr, indices, data, major, minor), verdict == kernels.CANONICAL


def _from_compressed(x: Any, rows: int, columns: int) -> Csr:
    csr, is_canonical = _compressed(x, _values(x.data), rows, columns)
    if is_canonical:
        return csr
    _require_copy(x, len(csr.data), csr.data.dtype)
    copy = scipy.sparse.csr_array((csr.data, csr.indices, csr.indptr), shape=(rows, columns), copy=True)
    copy.sum_duplicates()
    return Csr(copy.indptr.astype(_INT64, copy=False), copy.indices, copy.data, rows, columns)


def _from_scipy_csr(x: Any) -> Csr:
    return _from_compressed(x, *layout_of(x.shape))


def _from_csc(x: Any) -> Csr:
    """The transpose."""
    return _from_compressed(x, x.shape[1], x.shape[0])


def _from_bsr(x: Any) -> Csr:
    data = _values(x.data, 3)
    if 0 in data.shape[1:] or x.shape[0] % data.shape[1] or x.shape[1] % data.shape[2]:
        raise _MalformedError(f"blocks of shape {data.shape[1:]} don't tile the shape {x.shape}")
    bsr, _ = _compressed(x, data, x.shape[0] // data.shape[1], x.shape[1] // data.shape[2])
    _require_copy(x, bsr.data.size, data.dtype)
    return _from_scipy_csr(scipy.sparse.bsr_array((bsr.data, bsr.indices, bsr.indptr), shape=x.shape).tocsr())


def _from_coo(x: Any) -> Csr:
    data, coords = _values(x.data), tuple(_indices("coords", axis) for axis in x.coords)
    if len(coords) != len(x.shape) or any(len(axis) != len(data) for axis in coords):
        raise _MalformedError(f"it has {len(data)} values but coordinates of lengths {list(map(len, coords))}")
    for axis, size in zip(coords, x.shape, strict=True):
        if len(axis) and not 0 <= axis.min() <= axis.max() < size:
            raise _MalformedError(f"indices must be from 0 to {size - 1}, got {axis.min()} to {axis.max()}")
    _require_copy(x, len(data), data.dtype)
    if len(coords) != 2:
        if math.prod(x.shape) > INT64_MAX:
            raise _MalformedError(f"the shape {x.shape} has more than 2**63 positions")
        positions = np.zeros(len(data), _INT64)
        for axis, size in zip(coords, x.shape, strict=True):  # NumPy's `ravel_multi_index` takes fewer axes than SciPy
            positions *= size
            positions += axis
        coords = (np.zeros(len(data), _INT32), positions.astype(index_type(math.prod(x.shape))))
    return _from_scipy_csr(scipy.sparse.coo_array((data, coords), shape=layout_of(x.shape)).tocsr())


def _from_dia(x: Any) -> Csr:
    data, offsets = _values(x.data, 2), _indices("offsets", x.offsets)
    if len(offsets) != len(data) or len(np.unique(offsets)) != len(offsets):
        raise _MalformedError(f"its {len(data)} diagonals need as many distinct offsets, got {offsets}")
    inside = (offsets > -x.shape[0]) & (offsets < x.shape[1])
    _require_copy(x, int(inside.sum()) * min(data.shape[1], *x.shape), data.dtype)
    return _from_scipy_csr(scipy.sparse.dia_array((data[inside], offsets[inside]), shape=x.shape).tocsr())


def _from_lil(x: Any) -> Csr:
    if len(x.rows) != x.shape[0] or list(map(len, x.rows)) != list(map(len, x.data)):
        raise _MalformedError("its rows and data must be lists of equal lengths, one for each row")
    _require_copy(x, sum(map(len, x.rows)), x.dtype)
    return _from_scipy_csr(x.tocsr())


_READERS = {
    "csr": _from_scipy_csr,
    "csc": _from_csc,
    "bsr": _from_bsr,
    "coo": _from_coo,
    "dia": _from_dia,
    "lil": _from_lil,
}


def _malformed(name: str, x: Any, error: _MalformedError) -> ValueError:
    return ValueError(f"{name} is a malformed {x.format.upper()} array: {error}")


def read_structure(name: str, x: Any, container: type | None, held: tuple[Any, ...]) -> Sparse:
    """`x` has the attributes of a SciPy array of its `format`. `held` are the caller's buffers."""
    layout = x.format
    try:
        reader = _READERS.get(layout)
        csr = reader(x) if reader else _from_coo(x.tocoo())
    except _MalformedError as error:
        raise _malformed(name, x, error) from None
    is_in_place = layout in ("csr", "csc") and (csr.data is x.data or np.may_share_memory(csr.data, x.data))
    return Sparse(csr, tuple(map(int, x.shape)), container, held, layout == "csc", not is_in_place)


def read_plain_csr(x: Any) -> Sparse | None:
    """The usual case in few steps: a canonical float CSR matrix, as SciPy makes them. None for any other `x`."""
    container = None if type(x) is scipy.sparse.csr_array else type(x)
    if container is not None and not (container.__name__ == "csr_matrix" and container is scipy.sparse.csr_matrix):
        return None
    data, indices, indptr, shape = x.data, x.indices, x.indptr, x.shape
    if not (type(data) is type(indices) is type(indptr) is np.ndarray) or len(shape) != 2:
        return None
    if (data.dtype, data.strides, indices.dtype, indices.strides, indptr.dtype) not in _PLAIN_LAYOUTS:
        return None
    (rows, columns), entries = shape, len(data)
    if len(indices) != entries or indptr.shape != (rows + 1,) or type(rows) is not int or type(columns) is not int:
        return None
    wide = indptr.astype(_INT64)
    if kernels.inspect_structure(wide, indices, rows, columns, entries) != kernels.CANONICAL or wide[rows] != entries:
        return None
    return Sparse(Csr(wide, indices, data, rows, columns), shape, container, (data, indices, indptr))


def read_sparse(name: str, x: Any) -> Sparse:
    held = (
        getattr(x, "data", None),
        getattr(x, "indices", None),
        getattr(x, "indptr", None),
        *getattr(x, "coords", ()),
    )
    return read_structure(name, x, None if isinstance(x, scipy.sparse.sparray) else scipy.sparse.csr_matrix, held)


def compressed_positions(name: str, x: Any, sizes: list[int], row_axes: int) -> tuple[Array, Array]:
    """The row-major positions and the values of a tensor of `sizes`, stored as CSR with its first axes as the rows."""
    try:
        if math.prod(sizes) > INT64_MAX:
            raise _MalformedError(f"the shape {x.shape} has more than 2**63 positions")
        csr, _ = _compressed(x, _values(x.data), math.prod(sizes[:row_axes]), math.prod(sizes[row_axes:]))
    except _MalformedError as error:
        raise _malformed(name, x, error) from None
    return positions_of(csr), csr.data
