"""A weight that is held only as the engine reads it."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from ..._storage.operands import FLOAT32, FLOAT64, DType
from ..._storage.sampling import count_nonzeros
from ..._storage.sparse import Array, Operand, Shape, Sparse
from ..conv import gathering
from ..conv.geometry import Convolution, one_window
from ..conv.method import Method
from ..products.corrupt import all_finite
from ..products.views import c_steps, steps_in_order
from . import formats, int16

Precision = Literal["float32", "int16"]

STRIPS, TAPS_FIRST, ENTRIES, INT16_STRIPS = range(4)
FORMATS: dict[int, formats.Format] = {
    STRIPS: formats.Strips(),
    TAPS_FIRST: formats.TapsFirst(),
    ENTRIES: formats.Entries(),
    INT16_STRIPS: formats.Int16Strips(),
}
_DENSEST_ENTRIES = 0.27  # the share of nonzeros up to which following them beats the register tiles


def check_precision(precision: object) -> None:
    if not isinstance(precision, str) or precision not in get_args(Precision):
        raise ValueError(f"precision must be {' or '.join(map(repr, get_args(Precision)))}, got {precision!r}")


class Filters(NamedTuple):
    """Describes a packed weight to plans. It is all integers, and so makes a quick key.

    `PhasedFilters`, for a transposed convolution, overrides `given_shape`, `gathers` and the methods.
    """

    shape: Shape  # (out, in / groups, *kernel), with one tap for a linear layer
    groups: int
    storage: int  # its key in `FORMATS`
    entries: int  # its nonzeros
    itemsize: int  # of the type that it computes in
    is_finite: bool = True  # otherwise skipping an input's zeros would hide the weight's NaN or inf

    @property
    def dtype(self) -> DType:
        return FLOAT32 if self.itemsize == 4 else FLOAT64

    @property
    def density(self) -> float:
        return self.entries / max(math.prod(self.shape), 1)

    @property
    def order(self) -> Shape:
        """The order of its axes in memory, unless it is in strips."""
        axes = tuple(range(len(self.shape)))
        return (*axes[2:], 0, 1) if self.storage == TAPS_FIRST else axes

    @property
    def steps(self) -> Shape:
        return steps_in_order(self.shape, self.order)

    @property
    def given_shape(self) -> Shape:
        """The shape in which the op takes the weight."""
        return self.shape

    @property
    def is_pruned(self) -> bool:
        """Whether it is held as CSR, so that even `methods` take the sparse path."""
        return self.storage == ENTRIES

    @property
    def is_rounded(self) -> bool:
        """Whether it is held, and multiplied, as 16-bit integers."""
        return self.storage == INT16_STRIPS

    @property
    def may_skip_zeros(self) -> bool:
        """Whether it has `skipping_methods` that may run even if the caller hasn't asked for the sparse path."""
        return FORMATS[self.storage].can_skip_zeros and self.is_finite

    @property
    def needs_adjacent_channels(self) -> bool:
        return self.storage == TAPS_FIRST and self.shape[1] > 1

    def gathers(self, convolution: Convolution, x_steps: Shape, y_steps: Shape, stride: Shape) -> Any:
        """Return what the methods take, for a convolution between arrays of these steps."""
        return convolution.forward(x_steps, y_steps, self.steps)

    def methods(self, gather: Any) -> Iterator[Method]:
        """Yield the methods that take no notice of the source's zeros."""
        return FORMATS[self.storage].methods(self, gather)

    def skipping_methods(self, gather: Any, density: float) -> Iterator[Method]:
        """Yield the methods that skip the source's zeros: by shared lists, and perhaps row by row."""
        return FORMATS[self.storage].skipping_methods(self, gather, density)


def is_worth_compressing(entries: int, size: int) -> bool:
    """Return whether a weight of this size with so many nonzeros is held as CSR."""
    return entries <= _DENSEST_ENTRIES * size


def storage_for(shape: Shape, groups: int, entries: int, dtype: DType, channels_last: bool) -> int:
    """Return the format that suits a weight with so many nonzeros, if it isn't rounded."""
    if 0 in shape:  # CSR can be empty, and needs no kernel to pack it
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
        cls,
        weight: Operand,
        shape: Shape,
        groups: int,
        dtype: DType,
        channels_last: bool,
        storage: int | None = None,
        *,
        precision: Precision = "float32",
    ) -> "PackedWeight":
        """Pack a copy of `weight`, which has the elements of `shape` in row-major order.

        The caller may ask for "int16" only for a float32 linear layer. Even then a weight stays float32 if it is
        pruned, or if `int16.can_quantise` says no.
        """
        values = weight.csr.data if isinstance(weight, Sparse) else weight
        entries = count_nonzeros(values)
        if storage is None:
            storage = storage_for(shape, groups, entries, dtype, channels_last)
        if precision == "int16" and storage == STRIPS and int16.can_quantise(values, inputs=shape[1]):
            storage = INT16_STRIPS
        filters = Filters(shape, groups, storage, entries, dtype.itemsize, is_finite=all_finite(values))
        return cls(filters, FORMATS[storage].pack(filters, weight))

    @property
    def nbytes(self) -> int:
        data = self.data
        arrays = (data.indptr, data.indices, data.data) if self.filters.is_pruned else (data,)
        return sum([array.nbytes for array in arrays])

    def rows(self, numbers: Array) -> Array:
        """Return some outputs' weights, `(len(numbers), in / groups, *kernel)`. A rounded weight's are as rounded."""
        return FORMATS[self.filters.storage].rows(self.filters, self.data, numbers)

    def unpacked(self) -> Any:
        """Return a new array of the filters' shape, or for a pruned weight, CSR of (out, in / groups * taps)."""
        if self.filters.is_pruned:
            return formats.as_scipy(self.data).copy()
        return self.rows(np.arange(self.filters.shape[0]))
