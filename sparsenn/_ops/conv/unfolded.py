"""A convolution's three products as products of listed matrices, in time and memory that follow the entries.

A patch is one group's share of a window, numbered by (image, window, group). Its depth is (input, tap). Unfolded, `x`
is (patches, depth), `y` is (patches, outputs), and the weight is (outputs, depth).
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsenn_kernels.windows import Slide

from ..._planning.costs import Model, Work
from ..._planning.dispatch import Route, Run
from ..._storage.convert import to_dense
from ..._storage.forms import Form
from ..._storage.listed import Listed
from ..._storage.operands import DType
from ..._storage.result import Result
from ..._storage.sampling import elements_at
from ..._storage.sparse import Array, Operand, Sparse
from ..products import listed
from ..products.entries import renumbered
from ..products.views import in_order, memory_order
from ..windows import Unflattened
from .geometry import Convolution

_UNFOLDING = Model("conv/unfolded_entries", overhead=5e-4, pairs=1.2e-7, cells=5e-8)
_PAIR_BYTES = 48 + listed.ENTRY_BYTES


def _spanned(slide: Slide) -> int:
    """Return the most windows that reach over one cell."""
    return min((slide.kernel - 1) * slide.dilation // slide.stride + 1, slide.windows)


def _along_axis(slide: Slide, coordinates: Array, used: Array | None) -> tuple[Array, Array, Array]:
    """Return the cell's index, the window and the tap, for each pair of a cell and a window that holds it.

    Taps that aren't `used` may be left out.
    """
    reach = coordinates + slide.before
    spanned = _spanned(slide)
    # Either the windows that a cell may lie in are tried, or the taps, whichever are fewer.
    if spanned < (slide.kernel if used is None else len(used)):
        windows = np.minimum(reach // slide.stride, slide.windows - 1)[:, None] - np.arange(spanned)
        taps, missed = np.divmod(reach[:, None] - windows * slide.stride, slide.dilation)
    else:
        used = np.arange(slide.kernel) if used is None else used
        taps = np.broadcast_to(used, (len(reach), len(used)))
        windows, missed = np.divmod(reach[:, None] - taps * slide.dilation, slide.stride)
    is_pair = (missed == 0) & (windows >= 0) & (windows < slide.windows) & (taps < slide.kernel)
    return np.nonzero(is_pair)[0], windows[is_pair], taps[is_pair]


def _coordinates(tensor: Unflattened, positions: Array) -> tuple[Array, Array, Array]:
    """Return each position's image, channel, and site within its plane."""
    sites = math.prod(tensor.spatial)
    outer, inner = np.divmod(positions, tensor.channels if tensor.channels_last else sites)
    image, middle = np.divmod(outer, sites if tensor.channels_last else tensor.channels)
    return (image, inner, middle) if tensor.channels_last else (image, middle, inner)


def _positions(tensor: Unflattened, image: Array, channel: Array, site: Array) -> Array:
    sites = math.prod(tensor.spatial)
    within = site * tensor.channels + channel if tensor.channels_last else channel * sites + site
    positions: Array = image * (sites * tensor.channels) + within
    return positions


class _Unfolding:
    def __init__(self, convolution: Convolution, dtype: DType) -> None:
        self.x, self.y, weight, self.slides, self.groups = convolution
        self.outputs = weight.shape[0] // self.groups  # of a group
        self.inputs = weight.shape[1]  # of a group
        self.depth = math.prod(weight.shape[1:])
        self.kernel = [slide.kernel for slide in self.slides]
        self.dtype = dtype

    def weight_entries(self, weight: Sparse) -> Listed:
        return Listed.of(weight, self.dtype).refolded(weight.shape[-1], self.depth)

    def x_entries(self, x: Sparse, weight: Operand) -> Listed:
        """Unfold `x`. Taps that a sparse weight doesn't store may be left out."""
        stored = Listed.of(x, self.dtype)
        used = list[Array | None]([None] * 3)
        if isinstance(weight, Sparse):
            taps = np.unravel_index(self.weight_entries(weight).columns, (self.inputs, *self.kernel))[1:]
            used = [renumbered(along)[0] for along in taps]
        windows, channels, sites = _coordinates(self.x, stored.positions(x.shape[-1]))
        groups, columns = np.divmod(channels, self.inputs)
        entries = np.arange(len(sites))
        cells = np.unravel_index(sites, [slide.size for slide in self.slides])
        for slide, coordinates, used_taps in zip(self.slides, cells, used, strict=True):
            kept, window, tap = _along_axis(slide, coordinates[entries], used_taps)
            windows = windows[kept] * slide.windows + window
            columns = columns[kept] * slide.kernel + tap
            entries = entries[kept]
        return Listed(windows * self.groups + groups[entries], columns, stored.values[entries])

    def x_positions(self, unfolded: Listed) -> tuple[Array, Array]:
        """Return which entries aren't padding, and where those lie in `x`."""
        counts = [slide.windows for slide in self.slides]
        image, *windows, group = np.unravel_index(unfolded.rows, (math.prod(self.x.batch), *counts, self.groups))
        channel, *taps = np.unravel_index(unfolded.columns, (self.inputs, *self.kernel))
        site = np.zeros_like(image)
        is_real = np.ones(len(image), bool)
        for slide, window, tap in zip(self.slides, windows, taps, strict=True):
            cell = window * slide.stride - slide.before + tap * slide.dilation
            site = site * slide.size + cell
            is_real = is_real & (cell >= 0) & (cell < slide.size)
        return is_real, _positions(self.x, image, group * self.inputs + channel, site)[is_real]

    def y_entries(self, y: Sparse) -> Listed:
        """Unfold `y`, with a column for each output of every group."""
        stored = Listed.of(y, self.dtype)
        image, channel, site = _coordinates(self.y, stored.positions(y.shape[-1]))
        window = image * math.prod(self.y.spatial) + site
        return Listed(window * self.groups + channel // self.outputs, channel, stored.values)

    def y_positions(self, patches: Array, channels: Array) -> Array:
        image, site = np.divmod(patches // self.groups, math.prod(self.y.spatial))
        return _positions(self.y, image, channels, site)

    def _whole_rows(self, other: Listed, width: int) -> Listed:
        """Return every position of the patches that `other` has entries in, with values still to be set."""
        patches = renumbered(other.rows)[0]
        return Listed(patches.repeat(width), np.tile(np.arange(width), len(patches)), np.empty(len(patches) * width))

    def factors(self, dy: Operand, x: Operand, weight: Operand) -> tuple[Listed, Listed]:
        """Unfold `dy` and `x`. A dense one is read only in the patches where the other has entries."""
        if isinstance(dy, Sparse):
            upstream = self.y_entries(dy)
            if isinstance(x, Sparse):
                return upstream, self.x_entries(x, weight)
            cells = self._whole_rows(upstream, self.depth)
            is_real, positions = self.x_positions(cells)
            return upstream, cells.where(is_real)._replace(values=to_dense(elements_at(x, positions), self.dtype))
        assert isinstance(x, Sparse)
        unfolded = self.x_entries(x, weight)
        patches, outputs, _ = self._whole_rows(unfolded, self.outputs)
        channels = patches % self.groups * self.outputs + outputs
        values = to_dense(elements_at(dy, self.y_positions(patches, channels)), self.dtype)
        return Listed(patches, channels, values), unfolded

    def pairs(self, x: Form, weight: Form) -> float:
        """Return the most entries that `x_entries` can have."""
        most_taps = weight.entries if weight.is_sparse else math.inf
        return x.entries * math.prod([min(slide.kernel, _spanned(slide), most_taps) for slide in self.slides])


def _route(run: Run, lead: Form, pairs: float, cells: float, work: Work, nbytes: float) -> Route:
    work = {"overhead": 1, "pairs": pairs, "cells": cells} | work
    nbytes += _PAIR_BYTES * (pairs + lead.entries) + listed.CELL_BYTES * cells
    return Route("sparse", _UNFOLDING, work, nbytes, lambda seconds: run, lead)


def forward_route(convolution: Convolution, x: Form, weight: Form, result: Result) -> Route:
    """Return the forward route for a sparse `x`, prepared as the op's whole run. A sparse result has no bias."""
    unfolding = _Unfolding(convolution, result.compute)
    dtype = result.compute
    groups = unfolding.groups
    outputs = unfolding.outputs
    depth = unfolding.depth

    def stacked(filters: Operand) -> Listed | Array:
        """Return the weight as (groups * depth, outputs)."""
        if isinstance(filters, Sparse):
            rows, columns, values = unfolding.weight_entries(filters)
            return Listed(rows // outputs * depth + columns, rows % outputs, values)
        return to_dense(filters, dtype).reshape(groups, outputs, depth).transpose(0, 2, 1).reshape(-1, outputs)

    def run(out: Array | None, stored: Sparse, filters: Operand, bias: Operand | None) -> Any:
        patches, columns, values = unfolding.x_entries(stored, filters)
        unfolded = Listed(patches, patches % groups * depth + columns, values)
        patches, columns, values = listed.multiply(unfolded, stacked(filters))
        positions = unfolding.y_positions(patches, patches % groups * outputs + columns)
        if result.is_sparse:
            order = positions.argsort(kind="stable")
            return listed.as_result(Listed(*np.divmod(positions[order], result.shape[-1]), values[order]), result, out)
        buffer = result.buffer(out)
        y = convolution.y
        by_channel = buffer.reshape(-1, y.channels, 1 if y.channels_last else math.prod(y.spatial))
        by_channel[...] = 0 if bias is None else to_dense(bias, dtype)[:, None]
        with np.errstate(all="ignore"):
            buffer.reshape(-1)[positions] += values
        return result.from_buffer(buffer, out)

    pairs = unfolding.pairs(x, weight)
    cells = min(pairs * outputs * (weight.density if weight.is_sparse else 1), result.size)
    weight_bytes = listed.ENTRY_BYTES * weight.entries if weight.is_sparse else 3 * weight.size * dtype.itemsize
    work = listed.result_work(result) | {"scattered": pairs * outputs * weight.density}
    return _route(run, x, pairs, cells, work, listed.result_bytes(result) + weight_bytes + 24 * cells)


def dx_route(convolution: Convolution, dy: Form, weight: Form, result: Result) -> Route:
    """Return the route of `dx` for a sparse `dy` and weight, prepared as a function of the operands."""
    unfolding = _Unfolding(convolution, result.compute)

    def run(operands: Sequence[Any]) -> Any:
        upstream = operands[dy.position]
        filters = operands[weight.position]
        unfolded = listed.multiply(unfolding.y_entries(upstream), unfolding.weight_entries(filters))
        is_real, positions = unfolding.x_positions(unfolded)
        sums = np.bincount(positions, unfolded.values[is_real], result.size)
        return to_dense(sums.reshape(result.shape), result.dtype)

    cells = dy.entries * weight.entries / weight.shape[0]
    work: Work = {"filled": 3 * result.size}
    return _route(run, dy, dy.entries + weight.entries, cells, work, 8 * result.size + result.nbytes(0) + 128 * cells)


def dweight_route(convolution: Convolution, dy: Form, x: Form, weight: Form, dtype: DType) -> Route:
    """Return the route of `dweight` for a sparse `dy` or `x`. It fills a zeroed array, or the weight's CSR pattern."""
    unfolding = _Unfolding(convolution, dtype)
    order = memory_order(weight)

    def step(gradient: Any, operands: Sequence[Any], bias: Array) -> None:
        upstream, unfolded = unfolding.factors(*[operands[form.position] for form in (dy, x, weight)])
        if weight.is_sparse:
            listed.sample(upstream.T, unfolded.T, Listed.of_csr(gradient), 0)
        else:
            sums = listed.multiply(upstream.T, unfolded)
            cells = np.unravel_index(sums.positions(unfolding.depth), weight.shape)
            in_order(gradient, weight.shape, order)[cells] = sums.values

    x_entries = unfolding.pairs(x, weight) if x.is_sparse else dy.entries * unfolding.depth
    dy_entries = dy.entries if dy.is_sparse else x_entries * unfolding.outputs
    terms = max(x_entries * unfolding.outputs * (dy.density if dy.is_sparse else 1), x_entries)
    cells = weight.entries if weight.is_sparse else min(terms, weight.size)
    lead = x if x.is_sparse else dy
    return _route(step, lead, x_entries + dy_entries, cells, {"merged": terms}, listed.ENTRY_BYTES * cells)
