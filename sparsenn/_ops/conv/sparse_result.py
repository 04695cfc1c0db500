"""A sparse `x` to a sparse result, in time and memory that follow its entries.

The entries are unfolded into a sparse matrix with a row for each window that holds any, which SciPy multiplies.
"""

import math
from typing import Any

import numpy as np
import scipy.sparse

from sparsenn_kernels.csr import Csr
from sparsenn_kernels.windows import Slide

from ..._planning.costs import Model, add_work
from ..._planning.dispatch import Route
from ..._storage.convert import to_csr, to_dense
from ..._storage.forms import Form
from ..._storage.result import Result
from ..._storage.sparse import Array, index_type, positions_of, refold
from .geometry import Convolution

_UNFOLDING = Model("conv/unfolded_entries", overhead=5e-4, pairs=1.2e-7, cells=5e-8)


def _along_axis(slide: Slide, coordinates: Array) -> tuple[Array, Array, Array]:
    """For each pair of a cell and a window that holds it: the cell's index, the window and the tap."""
    reach = coordinates + slide.before
    # Either the windows that a cell may lie in are tried, or the taps, whichever are fewer.
    spanned = min((slide.kernel - 1) * slide.dilation // slide.stride + 1, slide.windows)
    if spanned < slide.kernel:
        windows = np.minimum(reach // slide.stride, slide.windows - 1)[:, None] - np.arange(spanned)
        taps, missed = np.divmod(reach[:, None] - windows * slide.stride, slide.dilation)
    else:
        taps = np.broadcast_to(np.arange(slide.kernel), (len(reach), slide.kernel))
        windows, missed = np.divmod(reach[:, None] - taps * slide.dilation, slide.stride)
    is_pair = (missed == 0) & (windows >= 0) & (windows < slide.windows) & (taps < slide.kernel)
    return np.nonzero(is_pair)[0], windows[is_pair], taps[is_pair]


def _pairs(convolution: Convolution, positions: Array) -> tuple[Array, Array, Array]:
    """For each pair: its entry, its (image, window) and its (channel, tap)."""
    x, sizes = convolution.x, [slide.size for slide in convolution.slides]
    images = math.prod(x.batch)
    if x.channels_last:
        windows, *cells, columns = np.unravel_index(positions, (images, *sizes, x.channels))
    else:
        windows, columns, *cells = np.unravel_index(positions, (images, x.channels, *sizes))
    entries = np.arange(len(positions))
    for slide, coordinates in zip(convolution.slides, cells, strict=True):
        kept, window, tap = _along_axis(slide, coordinates[entries])
        entries, windows, columns = (
            entries[kept],
            windows[kept] * slide.windows + window,
            columns[kept] * slide.kernel + tap,
        )
    return entries, windows, columns


def _convolve(convolution: Convolution, x: Csr, weight: Array) -> Csr:
    """Returns one row of row-major positions."""
    groups, outputs, depth = convolution.groups, len(weight) // convolution.groups, weight.size // len(weight)
    entries, windows, columns = _pairs(convolution, positions_of(x))
    touched, rows = np.unique(windows * groups + columns // depth, return_inverse=True)  # (image, window, group)
    unfolded = scipy.sparse.csr_array((x.data[entries], (rows, columns)), shape=(len(touched), groups * depth))
    values = unfolded @ weight.reshape(groups, outputs, depth).transpose(0, 2, 1).reshape(-1, outputs)

    rows, output = np.nonzero(values)
    positions = touched[rows] * outputs + output
    order: Any = slice(None)
    if not convolution.y.channels_last:
        per_image = math.prod(convolution.y.spatial)
        window, channel = np.divmod(positions, len(weight))
        positions = (window // per_image * len(weight) + channel) * per_image + window % per_image
        order = np.argsort(positions)
    size = math.prod(convolution.y.shape)
    return Csr(
        np.array([0, len(rows)]), positions[order].astype(index_type(size)), values[rows, output][order], 1, size
    )


def unfolding_route(convolution: Convolution, x: Form, weight: Form, result: Result) -> Route:
    """It is prepared as the op's whole run."""
    dtype, outputs = result.compute, weight.shape[0] // convolution.groups
    pairs = x.entries * math.prod(
        [
            min(slide.kernel, slide.windows, (slide.kernel - 1) * slide.dilation // slide.stride + 1)
            for slide in convolution.slides
        ]
    )
    cells = min(pairs * outputs, result.size)

    def run(out: None, stored: Any, filters: Any, bias: None) -> Any:
        flat = _convolve(convolution, to_csr(stored, dtype), to_dense(filters, dtype))
        return result.from_csr(refold(flat, *result.shape), out)

    nbytes = (
        result.nbytes(cells) + 96 * (pairs + x.entries) + 72 * cells + 2 * weight.size * dtype.itemsize + 16 * x.rows
    )
    return Route(
        "sparse", _UNFOLDING, add_work({"overhead": 1, "pairs": pairs, "cells": cells}), nbytes, lambda seconds: run, x
    )
