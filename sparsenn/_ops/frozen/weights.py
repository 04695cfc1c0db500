"""A weight that is held only as the engine reads it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from sparsenn_kernels.conv.geometry import Gather
from sparsenn_kernels.conv.packing import Packing
from sparsenn_kernels.csr import Csr
from sparsenn_kernels.lang.memory import CACHE_LINE
from sparsenn_kernels.targets import tuning

from ..._storage.convert import to_csr, to_dense
from ..._storage.forms import Form
from ..._storage.operands import FLOAT32, FLOAT64, DType
from ..._storage.sampling import count_nonzeros
from ..._storage.sparse import Array, Operand, Shape, Sparse
from ..conv import engine, gathering
from ..conv.geometry import Convolution, one_window, windows_of
from ..conv.method import Method
from ..conv.packing import chunk_outputs, packer, packing_of
from ..conv.tiling import with_long_lines
from ..products.corrupt import all_finite
from ..products.views import View, c_steps, steps_in_order

STRIPS, TAPS_FIRST, ENTRIES = range(3)  # how a weight is held: packed, plain for narrow groups, or as CSR
_DENSEST_ENTRIES = 0.27  # the share of nonzeros up to which following them beats the register tiles
_LIKENESS = 0.7  # of neighbouring pixels' zeros, in a trained network


class Filters(NamedTuple):
    """What a plan may know of a packed weight. It is all integers, and so makes a quick key."""

    shape: Shape  # (out, in / groups, *kernel), with one tap for a linear layer
    groups: int
    storage: int
    entries: int
    itemsize: int
    is_finite: bool = True  # otherwise skipping an input's zeros would hide the weight's NaN or inf

    @property
    def dtype(self) -> DType:
        return FLOAT32 if self.itemsize == 4 else FLOAT64

    @property
    def order(self) -> Shape:
        """Of the axes in memory, unless it is in strips."""
        axes = tuple(range(len(self.shape)))
        return (*axes[2:], 0, 1) if self.storage == TAPS_FIRST else axes

    @property
    def steps(self) -> Shape:
        return steps_in_order(self.shape, self.order)

    @property
    def given_shape(self) -> Shape:
        """As the op takes the weight."""
        return self.shape

    def gathers(self, convolution: Convolution, x_steps: Shape, y_steps: Shape, stride: Shape) -> Any:
        return convolution.forward(x_steps, y_steps, self.steps)

    def packing(self, gather: Gather) -> Packing:
        return packing_of(gather, self.dtype)

    @property
    def needs_adjacent_channels(self) -> bool:
        return self.storage == TAPS_FIRST and self.shape[1] > 1

    @property
    def is_pruned(self) -> bool:
        """Whether it is held as CSR, so that even `methods` take the sparse path."""
        return self.storage == ENTRIES

    @property
    def may_skip_zeros(self) -> bool:
        """Whether it has `skipping_methods` that may run unless the caller has asked for the sparse path."""
        return self.storage == STRIPS and self.is_finite

    def methods(self, gather: Any) -> Iterator[Method]:
        """Those that take no notice of the source's zeros."""
        if self.storage == TAPS_FIRST:
            yield from gathering.across_groups(gather, self.dtype)
        elif self.storage == ENTRIES:
            yield gathering.by_weight_entries(with_long_lines(gather), self.dtype, self.entries / math.prod(self.shape))
        else:
            yield engine.by_lists(with_long_lines(gather), self.packing(gather), self.dtype)

    def skipping_methods(self, gather: Any, density: float) -> Iterator[Method]:
        """By shared lists; and row by row, if there are the outputs to repay finding each nonzero."""
        if self.storage == STRIPS:
            gather, share = with_long_lines(gather), engine.live_share(density, windows_of(gather), _LIKENESS)
            yield engine.by_lists(gather, self.packing(gather), self.dtype, share)
            if windows_of(gather) > tuning().tile_rows and gather.channels.outputs >= chunk_outputs(self.dtype):
                yield engine.by_rows(gather, self.packing(gather), self.dtype, density)


def is_worth_compressing(entries: int, size: int) -> bool:
    """Return whether a weight has so few nonzeros that it is held as CSR."""
    return entries <= _DENSEST_ENTRIES * size


def storage_for(shape: Shape, groups: int, entries: int, dtype: DType, channels_last: bool) -> int:
    if 0 in shape:
        return ENTRIES
    gather = one_window(shape, groups, c_steps(shape))
    if gathering.is_depthwise(gather):
        return TAPS_FIRST
    if is_worth_compressing(entries, math.prod(shape)):
        return ENTRIES
    return TAPS_FIRST if channels_last and gathering.has_narrow_groups(gather, dtype) else STRIPS


class PackedWeight(NamedTuple):
    filters: Filters
    data: Any

    @classmethod
    def of(
        cls, weight: Operand, shape: Shape, groups: int, dtype: DType, channels_last: bool, storage: int | None = None
    ) -> "PackedWeight":
        """It shares no memory with `weight`, which has the elements of `shape` in row-major order."""
        values = weight.csr.data if isinstance(weight, Sparse) else weight
        entries = count_nonzeros(values)
        storage = storage_for(shape, groups, entries, dtype, channels_last) if storage is None else storage
        filters = Filters(shape, groups, storage, entries, dtype.itemsize, is_finite=all_finite(values))
        if filters.storage == ENTRIES:
            csr = to_csr(weight, dtype, (shape[0], math.prod(shape[1:])))
            return cls(filters, Csr(csr.indptr.copy(), csr.indices.copy(), csr.data.copy(), csr.rows, csr.columns))
        dense = (to_dense(weight, dtype) if isinstance(weight, Sparse) else weight).reshape(shape)
        if filters.storage == TAPS_FIRST:
            return cls(filters, np.array(dense.transpose(filters.order), dtype, order="C"))
        view = View.of(Form.of(dense), dtype)
        gather = one_window(shape, groups, view.steps)
        return cls(filters, packer(gather, filters.packing(gather), dtype).pack(view.read([dense])))

    @property
    def nbytes(self) -> int:
        return sum([array.nbytes for array in (self.data[:3] if self.filters.storage == ENTRIES else [self.data])])

    def rows(self, numbers: Array) -> Array:
        """Some outputs' weights, `(len(numbers), in / groups, *kernel)`."""
        filters, (outputs, inputs, *kernel) = self.filters, self.filters.shape
        if filters.storage == ENTRIES:
            picked: Array = self.as_scipy()[numbers].toarray()
            return picked.reshape(len(numbers), inputs, *kernel)
        if filters.storage == TAPS_FIRST:
            picked = self.data.transpose(np.argsort(filters.order))[numbers]
            return np.ascontiguousarray(picked)
        _, _, depth, width, chunks, _ = filters.packing(one_window(filters.shape, filters.groups, filters.steps))
        cells = self.data[-self.data.ctypes.data % CACHE_LINE // filters.itemsize :][
            : filters.groups * chunks * depth * width
        ]
        group, output = np.divmod(numbers, outputs // filters.groups)
        picked = cells.reshape(filters.groups, chunks, depth, width)[group, output // width, :, output % width]
        return np.ascontiguousarray(np.moveaxis(picked.reshape(len(numbers), *kernel, inputs), -1, 1))

    def as_scipy(self) -> Any:
        indptr, indices, data, *shape = self.data
        return scipy.sparse.csr_array((data, indices, indptr), shape=shape)

    def unpacked(self) -> Any:
        """A new array of the filters' shape, or if it is held as entries, CSR that is flattened after `out`."""
        return (
            self.as_scipy().copy() if self.filters.storage == ENTRIES else self.rows(np.arange(self.filters.shape[0]))
        )
