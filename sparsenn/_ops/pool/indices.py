"""The checks on the indices that max-pool's backward is given."""

import numpy as np

from sparsenn_kernels.pool.indices import find_misplaced_indices

from ..._runtime.threads import run_kernel
from ..._storage.convert import to_dense
from ..._storage.forms import Form
from ..._storage.operands import require_shape
from ..._storage.sparse import Array
from .geometry import Pooling, most_cells_along

INDEX_TYPE = np.dtype(np.int64)
_SECONDS_PER_TEST = 4e-10  # of an index against one input line


def check_form(indices: Form, pooling: Pooling) -> None:
    if indices.is_sparse or indices.dtype.kind not in "iu":
        got = "a sparse array" if indices.is_sparse else indices.dtype
        raise TypeError(f"indices must be the dense integer array that return_indices=True gives, got {got}")
    require_shape("indices", indices, pooling.result_shape, "the pooled result")


def checked(given: Array, pooling: Pooling) -> Array:
    """As one contiguous int64 run."""
    indices, geometry = to_dense(given, INDEX_TYPE).reshape(-1), pooling.geometry
    line, found = geometry.width.windows * geometry.channels, np.full(1, -1, np.int64)
    seconds = _SECONDS_PER_TEST * indices.size * most_cells_along(geometry.depth) * most_cells_along(geometry.height)
    run_kernel(find_misplaced_indices, (indices, geometry, found), indices.size // line, seconds)
    if found[0] < 0:
        return indices
    run_kernel(find_misplaced_indices, (indices, geometry, found), int(found[0]) + 1, 0.0)  # the first, on one thread
    position = int(found[0]) * line
    raise ValueError(
        f"indices must each be a cell of their own window, flat within a plane of {geometry.cells // geometry.channels}"
        f", got {np.array2string(indices[position : position + line], threshold=8)} from position {position}; "
        "pass those of the same forward call, or leave them out"
    )
