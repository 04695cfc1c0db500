"""Other libraries' containers. No one holds one unless its library is imported, so we never import it to ask."""

import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._runtime.memory import require_memory
from .sparse import Array, Sparse, index_type
from .structure import compressed_positions, read_structure

# The operands whose storage has no bearing on what an op means. A frame given as another, such as a weight or a mask,
# is made dense.
_MAY_BE_FRAMES = frozenset({"x", "dy", "target", "query", "key", "value"})


def _is_instance(value: Any, module: str, *names: str) -> bool:
    found = [getattr(sys.modules.get(module), name, None) for name in names]
    return any(isinstance(kind, type) and isinstance(value, kind) for kind in found)


def _gcxs_coordinates(name: str, x: Any) -> tuple[tuple[Array, ...], Array]:
    """A GCXS is a CSR matrix whose rows are its compressed axes, and whose columns are the rest."""
    if x.ndim == 1:
        return (x.indices,), x.data
    order = [*x.compressed_axes, *[axis for axis in range(x.ndim) if axis not in x.compressed_axes]]
    sizes = [x.shape[axis] for axis in order]
    positions, data = compressed_positions(name, x, sizes, len(x.compressed_axes))
    coordinates = np.unravel_index(positions, sizes) if len(data) else (positions,) * x.ndim
    return tuple(coordinates[order.index(axis)] for axis in range(x.ndim)), data


def _read_pydata(name: str, x: Any) -> Sparse | Array:
    if x.fill_value != 0:
        raise ValueError(
            f"{name} has the fill value {x.fill_value}, but an unstored entry must be 0; pass {name}.todense()"
        )
    if x.ndim == 0:
        return np.asarray(x.todense())
    if _is_instance(x, "sparse", "GCXS"):
        held = (x.data, x.indices, x.indptr)
        if x.ndim == 2:
            layout = "csr" if tuple(x.compressed_axes) == (0,) else "csc"
            parts = SimpleNamespace(format=layout, shape=x.shape, data=x.data, indices=x.indices, indptr=x.indptr)
            return read_structure(name, parts, type(x), held)
        coords, data = _gcxs_coordinates(name, x)
    else:
        listed = x if _is_instance(x, "sparse", "COO") else x.asformat("coo")
        coords, data, held = tuple(listed.coords), listed.data, (listed.data, listed.coords)  # type: ignore[assignment]
    return read_structure(name, SimpleNamespace(format="coo", shape=x.shape, coords=coords, data=data), type(x), held)


def _has_zero_fill(dtype: Any) -> bool:
    if not _is_instance(dtype, "pandas", "SparseDtype") or dtype.subtype.kind not in "biuf":
        return False
    return isinstance(dtype.fill_value, int | float | np.number | np.bool_) and bool(dtype.fill_value == 0)


def _read_frame(name: str, frame: Any) -> Sparse | None:
    """None unless each column is sparse with fill value 0."""
    dtypes = list(frame.dtypes)
    if not dtypes or not all(map(_has_zero_fill, dtypes)):
        return None
    subtypes = {dtype.subtype for dtype in dtypes}
    common = np.result_type(*subtypes)
    # pandas gives objects for booleans beside numbers, and SciPy holds no float16.
    if common.char in "eg" or (len(subtypes) > 1 and np.dtype(bool) in subtypes):
        return None
    columns = [column.array for _, column in frame.items()]
    indptr = np.cumsum([0, *[len(column.sp_values) for column in columns]])
    require_memory(f"a copy of the entries of {name}", int(indptr[-1]) * (8 + common.itemsize))
    rows = [column.sp_index.to_int_index().indices for column in columns]
    indices = np.concatenate(rows, dtype=index_type(len(frame)))
    data = np.concatenate([column.sp_values for column in columns], dtype=common)
    parts = SimpleNamespace(format="csc", shape=frame.shape, data=data, indices=indices, indptr=indptr)
    return read_structure(name, parts, np.ndarray, ())


def is_pydata(value: Any) -> bool:
    return _is_instance(value, "sparse", "SparseArray")


def read_container(name: str, value: Any) -> Any:
    """A `Sparse` for a sparse container, or else something for `np.asarray`."""
    if is_pydata(value):
        return _read_pydata(name, value)
    if _is_instance(value, "pandas", "DataFrame"):
        read = _read_frame(name, value) if name.rpartition(" ")[2] in _MAY_BE_FRAMES else None
        if read is None and any(_is_instance(dtype, "pandas", "SparseDtype") for dtype in value.dtypes):
            itemsize = max(getattr(dtype, "subtype", np.dtype(float)).itemsize for dtype in value.dtypes)
            require_memory(f"a dense copy of the frame {name}", value.shape[0] * value.shape[1] * itemsize)
        return value if read is None else read
    if _is_instance(value, "anndata.abc", "CSRDataset", "CSCDataset"):
        raise TypeError(
            f"{name} is a backed AnnData matrix, which is still on disk; pass a slice such as {name}[:10_000], "
            "or a Dask array of it"
        )
    return value


def unreadable(name: str, value: Any, error: Exception) -> Exception:
    """For a `value` on which `np.asarray` raised `error`."""
    kind = TypeError if isinstance(error, TypeError) else ValueError
    if _is_instance(value, "torch", "Tensor"):
        return kind(f"{name} is a tensor that NumPy can't view ({error}); use sparsenn.torch, which takes tensors")
    return kind(f"{name} can't be read as an array: {error}")
