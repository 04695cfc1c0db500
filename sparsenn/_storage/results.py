"""What a call returns. That follows from its input types and its `out` and `out_format`, never from the data."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import numpy as np

from sparsenn_kernels.csr import Csr

from .._dispatch import Route, choose, is_tracing, record
from .._runtime.memory import get_memory_limit
from .convert import copy_into, csr_bytes, expand_into, to_csr
from .operands import FLOAT32, FLOAT64, DType, compute_type, likeness_of
from .sparse import Array, Operand, Shape, Sparse, empty_csr, layout_of, on_copied_pattern, to_scipy

OutFormat = Literal["dense", "csr"] | None


def is_plain(x: Any, path: Any) -> bool:
    """Whether `x` is a nonempty float array that needs no checks, and nobody asks for a decision."""
    return (
        type(x) is np.ndarray
        and type(path) is str
        and (path == "auto" or path == "dense")
        and (x.dtype is FLOAT32 or x.dtype is FLOAT64)
        and x.size > 0
        and not is_tracing()
    )


def is_usual(x: Any, path: Any, out: Any, out_format: Any) -> bool:
    """Whether this is the plainest dense call, which needs no planning."""
    return out is None and out_format is None and is_plain(x, path) and x.flags.c_contiguous


def shortcut(x: Any, path: Any, out: Any, out_format: Any, largest: float = math.inf) -> Array | None:
    """An empty result like `x` for a usual call. Above `largest` bytes, looking for the zeros of `x` might pay."""
    is_allowed = is_usual(x, path, out, out_format) and largest >= x.nbytes <= get_memory_limit()
    return np.empty(x.shape, x.dtype) if is_allowed else None


def is_alike(other: Any, x: Array, shape: Shape | None = None) -> bool:
    """Whether a second operand may take the shortcut beside `x`, whose shape it needs unless one is given."""
    is_same_kind = type(other) is np.ndarray and other.dtype is x.dtype
    return is_same_kind and other.shape == (shape or x.shape) and other.flags.c_contiguous


def _is_same_array(first: Array, second: Array) -> bool:
    return first.flags.c_contiguous and first.dtype == second.dtype and first.ctypes.data == second.ctypes.data


def _check_out(out: Any, shape: Shape, dtype: DType, inputs: Sequence[Operand | None], in_place: bool) -> None:
    if not isinstance(out, np.ndarray) or isinstance(out, np.ma.MaskedArray):
        raise TypeError(f"out must be a NumPy array, got {type(out).__name__}")
    if out.shape != shape:
        raise ValueError(f"out must have the result's shape, {shape}, got {out.shape}")
    if out.dtype != dtype:
        raise ValueError(f"out must have the result's dtype, {dtype}, got {out.dtype}")
    if not out.flags.c_contiguous or not out.flags.writeable:
        raise ValueError("out must be writable and C-contiguous, like the array that np.empty makes")
    for number, x in enumerate(inputs):
        if number == 0 and in_place and isinstance(x, np.ndarray) and _is_same_array(x, out):
            continue
        for buffer in x.buffers if isinstance(x, Sparse) else (x,):
            if isinstance(buffer, np.ndarray) and np.shares_memory(buffer, out):
                allowed = "the first argument itself or " if in_place else ""
                raise ValueError(f"out overlaps an input; it must be {allowed}an array of its own")


class Result:
    """The first result of a call. `dtype` is what the caller gets, and `compute` what the kernels use."""

    __slots__ = ("_as_matrix", "_buffer", "_inputs", "_out", "compute", "dtype", "is_sparse", "shape", "size")

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        inputs: Sequence[Operand | None],
        *,
        sparse: bool = False,
        out: Any = None,
        out_format: Any = None,
        in_place: bool = False,
    ) -> None:
        if out_format is not None:
            if not isinstance(out_format, str) or out_format not in ("dense", "csr"):
                raise ValueError(f"out_format must be None, 'dense' or 'csr', got {out_format!r}")
            sparse = out_format == "csr"
            if sparse and out is not None:
                raise ValueError("out is a dense array, so it can't go with out_format='csr'; leave one out")
            if sparse and len(shape) not in (1, 2):
                raise ValueError(f"out_format='csr' needs a 1-D or 2-D result, got shape {shape}; reshape the input")
        if out is not None:
            _check_out(out, shape, dtype, inputs, in_place)
        self.shape, self.size, self._out = shape, math.prod(shape), out
        self._inputs = inputs
        self._buffer: Array | None = None
        self.is_sparse, self.compute = sparse and out is None, compute_type(dtype)
        self.dtype = self.compute if self.is_sparse else dtype  # SciPy has no float16
        self._as_matrix = self.is_sparse and next((x.is_matrix for x in inputs if isinstance(x, Sparse)), False)

    def nbytes(self, entries: float) -> float:
        """What the result takes if it has this many nonzeros. A sparse one is made in parts, then joined."""
        if self.is_sparse:
            return 2 * csr_bytes(layout_of(self.shape)[0], min(entries, self.size), self.dtype)
        return 0 if self._out is not None else self.size * self.dtype.itemsize

    @property
    def is_direct(self) -> bool:
        """Whether dense kernels can write the result itself."""
        return not self.is_sparse and self.dtype == self.compute

    @property
    def buffered_nbytes(self) -> float:
        """What `buffer` and `from_buffer` take together."""
        return self.nbytes(self.size) + (0 if self.is_direct else self.size * self.compute.itemsize)

    def allocate(self) -> Array:
        """The dense result, to be filled and passed to `finish`."""
        return np.empty(self.shape, self.dtype) if self._out is None else np.asarray(self._out)

    def finish(self, array: Array) -> Any:
        return array if self._out is None else self._out

    def buffer(self) -> Array:
        """The one dense array in the compute type, to be filled and passed to `from_buffer`."""
        if self._buffer is None:
            self._buffer = self.allocate() if self.is_direct else np.empty(self.shape, self.compute)
        return self._buffer

    def from_buffer(self) -> Any:
        buffer = self.buffer()
        if self.is_sparse:
            return self.from_csr(to_csr(buffer, self.dtype))
        if not self.is_direct:
            copy_into(array := self.allocate(), buffer)
            return self.finish(array)
        return self.finish(buffer)

    def from_csr(self, csr: Csr) -> Any:
        """`csr` has the result's row-major positions, in any layout, and shares nothing with an input."""
        if self.is_sparse:
            return to_scipy(csr, self.shape, self._as_matrix)
        return self.finish(expand_into(self.allocate(), csr))

    def from_pattern(self, pattern: Csr, values: Array) -> Any:
        if self.is_sparse:
            return self.from_csr(on_copied_pattern(pattern, values))
        return self.from_csr(pattern._replace(data=values))

    def produce(
        self, op: str, path: str, *routes: Route, advice: str = "", options: Hashable = None, is_exact: bool = False
    ) -> Any:
        """Dispatches among routes that each return this result. They never see an empty one.

        `options` are whatever bears on their work besides the operands and the result.
        """
        likeness = (op, options, self.is_sparse, self.dtype, *map(likeness_of, self._inputs))
        choice = choose(path, routes, self.shape, advice, likeness, is_exact)
        record(op, choice)
        if self.size:
            return choice.run()
        if self.is_sparse:
            return self.from_csr(empty_csr(*layout_of(self.shape), self.dtype))
        return self.finish(self.allocate())
