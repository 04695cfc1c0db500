"""What a call returns. That follows from its input types and its `out` and `out_format`, never from the data."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.sparse

from sparsenn_kernels.csr import Csr

from .convert import copy_into, csr_bytes, expand_into, has_zeros, to_csr, without_zeros
from .forms import Form
from .halves import is_half
from .operands import FLOAT32, DType, compute_type
from .sparse import Array, Shape, empty_csr, layout_of, on_copied_pattern, to_container

OutFormat = Literal["dense", "csr"] | None


def _check_format(out_format: Any, shape: Shape, has_out: bool) -> None:
    if not isinstance(out_format, str) or out_format not in ("dense", "csr"):
        raise ValueError(f"out_format must be None, 'dense' or 'csr', got {out_format!r}")
    if out_format == "csr" and has_out:
        raise ValueError("out is a dense array, so it can't go with out_format='csr'; leave one out")
    if out_format == "csr" and len(shape) not in (1, 2):
        raise ValueError(f"out_format='csr' needs a 1-D or 2-D result, got shape {shape}; reshape the input")


def _check_out(out: Form, shape: Shape, dtype: DType) -> None:
    if out.shape != shape:
        raise ValueError(f"out must have the result's shape, {shape}, got {out.shape}")
    if out.dtype != dtype:
        raise ValueError(f"out must have the result's dtype, {dtype}, got {out.dtype}")


class Result(NamedTuple):
    """One result of a plan. Its methods take the running call's `out`, which is a plain array or None."""

    shape: Shape
    size: int
    dtype: DType  # what the caller gets
    compute: DType  # what the kernels use
    is_sparse: bool
    container: type | None  # the class of a sparse result, if not one of SciPy's array classes
    has_out: bool
    takes_halves: bool = False  # whether its kernel reads and writes half precision itself

    @classmethod
    def of(
        cls,
        shape: Shape,
        dtype: DType,
        inputs: Sequence[Form | None] = (),
        sparse: bool = False,
        out: Form | None = None,
        out_format: Any = None,
    ) -> "Result":
        """`sparse` is the op's own rule, which `out` and `out_format` override."""
        containers = [x.container for x in inputs if x is not None and x.is_sparse]
        if containers[:1] == [np.ndarray]:  # a sparse frame, which counts as dense
            sparse = False
        if out_format is not None:
            _check_format(out_format, shape, out is not None)
            sparse = out_format == "csr"
        if out is not None:
            _check_out(out, shape, dtype)
            sparse = False
        compute = compute_type(dtype)
        container = next((kind for kind in containers if kind is not np.ndarray), None)
        returned = compute if sparse else dtype  # SciPy has no float16
        return cls(shape, math.prod(shape), returned, compute, sparse, container, out is not None)

    @property
    def is_matrix(self) -> bool:
        return self.container is scipy.sparse.csr_matrix

    @property
    def is_direct(self) -> bool:
        """Whether dense kernels can write the result itself."""
        return not self.is_sparse and (self.takes_halves or self.dtype == self.compute)

    def with_halves(self) -> "Result":
        """For `in_blocks`, with a kernel that converts half precision in its registers."""
        return self._replace(takes_halves=self.compute == FLOAT32)

    def reads(self, x: Form) -> bool:
        """Whether its dense kernel can read `x` as it is."""
        is_native_half = self.takes_halves and is_half(x.dtype) and x.dtype.isnative
        return x.is_ready(x.dtype if is_native_half else self.compute)

    def nbytes(self, entries: float) -> float:
        """What the result takes if it has this many nonzeros. A sparse one is made in parts, then joined."""
        if self.is_sparse:
            return 2 * csr_bytes(layout_of(self.shape)[0], min(entries, self.size), self.dtype)
        return 0 if self.has_out else self.size * self.dtype.itemsize

    @property
    def buffered_nbytes(self) -> float:
        """What `buffer` and `from_buffer` take together."""
        return self.nbytes(self.size) + (0 if self.is_direct else self.size * self.compute.itemsize)

    def allocate(self, out: Array | None) -> Array:
        """The dense result, to be filled."""
        return np.empty(self.shape, self.dtype) if out is None else out

    def buffer(self, out: Array | None) -> Array:
        """A dense array in the compute type, to be filled and passed to `from_buffer`."""
        return out if out is not None and self.is_direct else np.empty(self.shape, self.compute)

    def from_buffer(self, buffer: Array, out: Array | None) -> Any:
        if self.is_sparse:
            return self.from_csr(to_csr(buffer, self.dtype), out)
        if self.is_direct:
            return buffer
        copy_into(array := self.allocate(out), buffer)
        return array

    def from_csr(self, csr: Csr, out: Array | None) -> Any:
        """`csr` has the result's row-major positions, in any layout, and shares nothing with an input."""
        if self.is_sparse:
            return to_container(csr, self.shape, self.container)
        return expand_into(self.allocate(out), csr)

    def from_pattern(self, pattern: Csr, values: Array, out: Array | None) -> Any:
        csr = on_copied_pattern(pattern, values) if self.is_sparse else pattern._replace(data=values)
        return self.from_csr(csr, out)

    def from_nonzeros(self, pattern: Csr, values: Array, out: Array | None) -> Any:
        """Like `from_pattern`, for an op whose sparse result stores no zeros."""
        if self.is_sparse and has_zeros(values):
            return self.from_csr(without_zeros(pattern._replace(data=values)), out)
        return self.from_pattern(pattern, values, out)

    def zeros(self, out: Array | None) -> Any:
        return self.from_csr(empty_csr(*layout_of(self.shape), self.compute), out) if self.size else self.empty(out)

    def empty(self, out: Array | None, *unused: Any) -> Any:
        """The whole run of a plan whose result has no elements."""
        if self.is_sparse:
            return self.from_csr(empty_csr(*layout_of(self.shape), self.dtype), out)
        return self.allocate(out)
