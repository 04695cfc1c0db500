"""The formats in which a frozen weight is held. Each says how to pack it, read it back, and multiply by it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from sparsenn_kernels.conv.geometry import Gather
from sparsenn_kernels.conv.packing import Packing
from sparsenn_kernels.csr import Csr
from sparsenn_kernels.targets import tuning

from ..._storage.convert import to_csr, to_dense
from ..._storage.forms import Form
from ..._storage.sparse import Array, Operand, Shape, Sparse
from ..conv import engine, gathering
from ..conv.geometry import one_window, windows_of
from ..conv.method import Method
from ..conv.packing import chunk_outputs, from_cache_line, microkernel_packing, packer, packing_of
from ..conv.tiling import with_long_lines
from ..products.views import View, c_steps
from . import int16

if TYPE_CHECKING:
    from .weights import Filters

_LIKENESS = 0.7  # the correlation of neighbouring windows' zeros in a trained network, assumed for any rows


def dense_values(weight: Operand, filters: "Filters") -> Array:
    """Return a weight as a dense array of the filters' shape. One that is dense already keeps its type."""
    return (to_dense(weight, filters.dtype) if isinstance(weight, Sparse) else weight).reshape(filters.shape)


class Format(ABC):
    can_skip_zeros = False

    @abstractmethod
    def pack(self, filters: "Filters", weight: Operand) -> Any:
        """Return what the kernels read. It shares no memory with `weight`."""

    @abstractmethod
    def rows(self, filters: "Filters", data: Any, numbers: Array) -> Array:
        """Return some outputs' weights, `(len(numbers), in / groups, *kernel)`."""

    @abstractmethod
    def methods(self, filters: "Filters", gather: Gather) -> Iterator[Method]:
        """Yield the methods that take no notice of the source's zeros."""

    def skipping_methods(self, filters: "Filters", gather: Gather, density: float) -> Iterator[Method]:
        """Yield the methods that skip the source's zeros. The first suits any density."""
        yield from ()


class Strips(Format):
    """Packed for the engine's register tiles, as (groups, chunks, taps * inputs, a chunk's outputs)."""

    can_skip_zeros = True

    def _cells_shape(self, filters: "Filters") -> Shape:
        """Return the shape of the array that gets packed."""
        return filters.shape

    def _layout(self, gather: Gather, filters: "Filters") -> Packing:
        """Choose the chunks' width for the gather of one window."""
        return packing_of(gather, filters.dtype)

    def packing(self, filters: "Filters") -> Packing:
        """Return how a weight of these filters is packed."""
        shape = self._cells_shape(filters)
        return self._layout(one_window(shape, filters.groups, c_steps(shape)), filters)

    def _pack_cells(self, filters: "Filters", cells: Array) -> Any:
        view = View.of(Form.of(cells), filters.dtype)
        gather = one_window(cells.shape, filters.groups, view.steps)
        return packer(gather, self.packing(filters), filters.dtype).pack(view.read([cells]))

    def pack(self, filters: "Filters", weight: Operand) -> Any:
        return self._pack_cells(filters, dense_values(weight, filters))

    def rows(self, filters: "Filters", data: Any, numbers: Array) -> Array:
        outputs, inputs, *kernel = self._cells_shape(filters)
        packing = self.packing(filters)
        shape = (filters.groups, packing.chunks, packing.depth, packing.chunk)
        chunks = from_cache_line(data)[: math.prod(shape)].reshape(shape)
        group, output = np.divmod(numbers, outputs // filters.groups)
        picked = chunks[group, output // packing.chunk, :, output % packing.chunk]  # (numbers, taps * inputs)
        inputs_last = picked.reshape(len(numbers), *kernel, inputs)
        return np.ascontiguousarray(np.moveaxis(inputs_last, -1, 1))

    def methods(self, filters: "Filters", gather: Gather) -> Iterator[Method]:
        yield engine.by_lists(with_long_lines(gather), self.packing(filters), filters.dtype)

    def skipping_methods(self, filters: "Filters", gather: Gather, density: float) -> Iterator[Method]:
        gather = with_long_lines(gather)
        packing = self.packing(filters)
        windows = windows_of(gather)
        yield engine.by_lists(gather, packing, filters.dtype, engine.live_share(density, windows, _LIKENESS))
        # Finding each row's own nonzeros is repaid only by a whole panel of outputs.
        if windows > tuning().tile_rows and gather.channels.outputs >= chunk_outputs(filters.dtype):
            yield engine.by_rows(gather, packing, filters.dtype, density)


class Int16Strips(Strips):
    """A linear layer's weight, quantised to pairs of int16s, and packed as if each pair were a float."""

    def _cells_shape(self, filters: "Filters") -> Shape:
        outputs, inputs, _ = filters.shape
        return outputs, int16.pairs_of(inputs) + 1, 1  # the scales are a last row of each panel

    def _layout(self, gather: Gather, filters: "Filters") -> Packing:
        return microkernel_packing(gather, filters.dtype)

    def pack(self, filters: "Filters", weight: Operand) -> Any:
        cells = int16.quantise_weight(dense_values(weight, filters)[..., 0])
        return self._pack_cells(filters, cells[..., None])

    def rows(self, filters: "Filters", data: Any, numbers: Array) -> Array:
        cells = super().rows(filters, data, numbers)[..., 0]
        return int16.dequantise_weight(cells, filters.shape[1])[..., None]

    def methods(self, filters: "Filters", gather: Gather) -> Iterator[Method]:
        yield int16.method_for(gather, self.packing(filters))

    def skipping_methods(self, filters: "Filters", gather: Gather, density: float) -> Iterator[Method]:
        pair_density = 1 - (1 - density) ** 2  # a pair is skipped only if both are zero
        share = engine.live_share(pair_density, windows_of(gather), _LIKENESS)
        yield int16.method_for(gather, self.packing(filters), share)


class TapsFirst(Format):
    """A plain array, `(*kernel, out, in / groups)`, for depthwise and narrow groups."""

    def pack(self, filters: "Filters", weight: Operand) -> Any:
        return np.array(dense_values(weight, filters).transpose(filters.order), filters.dtype, order="C")

    def rows(self, filters: "Filters", data: Any, numbers: Array) -> Array:
        return np.ascontiguousarray(data.transpose(np.argsort(filters.order))[numbers])

    def methods(self, filters: "Filters", gather: Gather) -> Iterator[Method]:
        return gathering.across_groups(gather, filters.dtype)


class Entries(Format):
    """A pruned weight, as CSR of shape (out, in / groups * taps)."""

    def pack(self, filters: "Filters", weight: Operand) -> Any:
        csr = to_csr(weight, filters.dtype, (filters.shape[0], math.prod(filters.shape[1:])))
        return Csr(csr.indptr.copy(), csr.indices.copy(), csr.data.copy(), csr.rows, csr.columns)

    def rows(self, filters: "Filters", data: Any, numbers: Array) -> Array:
        picked: Array = as_scipy(data)[numbers].toarray()
        return picked.reshape(len(numbers), *filters.shape[1:])

    def methods(self, filters: "Filters", gather: Gather) -> Iterator[Method]:
        yield gathering.by_weight_entries(with_long_lines(gather), filters.dtype, filters.density)


def as_scipy(csr: Csr) -> Any:
    return scipy.sparse.csr_array((csr.data, csr.indices, csr.indptr), shape=(csr.rows, csr.columns))
