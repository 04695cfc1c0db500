"""Softmax over all of an axis, softmax over its stored entries, and their shared backward."""

import math
from typing import Any

from sparsenn_kernels.softmax import rows

from ..._dispatch import Path
from ..._public import op
from ..._storage.convert import values_at, without_zeros
from ..._storage.operands import float_type, operand, require_shape
from ..._storage.results import OutFormat, Result, is_alike, shortcut
from ..._storage.sparse import Array, Sparse, with_values
from ..routes import NOT_WORTH_SCANNING_BYTES, dense_route, lookup_work, most_entries, sparse_route
from .dense import Axis, dense_rows, run_dense
from .sparse import Lanes, is_by_rows, lane_bytes, regrouping, spread


def _is_last(axis: Any, x: Array) -> bool:
    return type(axis) is int and x.ndim > 0 and (axis == -1 or axis == x.ndim - 1)


@op
def softmax(
    x: Any, axis: int = -1, *, path: Path = "auto", out: Array | None = None, out_format: OutFormat = None
) -> Any:
    """Softmax over `axis`. An unstored entry is a 0 and gets weight too, so the result is dense.

    A row of only `-inf` gives zeros. NaN or `+inf` makes its own row NaN.

    >>> import sparsenn
    >>> sparsenn.softmax([0.0, 0.0, 1.0]).round(4)
    array([0.2119, 0.2119, 0.5761])
    """
    if (y := shortcut(x, path, out, out_format, NOT_WORTH_SCANNING_BYTES)) is not None and _is_last(axis, x):
        dense_rows(x.shape[-1], x, y)
        return y
    x = operand("x", x)
    along = Axis.of(x.shape, axis)
    result = Result(x.shape, float_type(x), [x], out=out, out_format=out_format, in_place=True)
    # However few the entries, the result is full.
    filled = result.nbytes(x.size) if is_by_rows(x, along) else result.buffered_nbytes
    extra = filled - result.nbytes(0) + 8 * along.outer * along.inner
    return result.produce(
        "softmax",
        path,
        dense_route(
            "softmax", lambda: run_dense([x], along, result), along.outer, [x], result, x.size, along.dense_work
        ),
        sparse_route(
            "softmax",
            lambda: spread(x, along, result),
            x,
            result,
            lambda entries: regrouping(x, along, entries),
            lambda entries: lane_bytes(x, along, entries) + extra,
        ),
        advice="softmax gives unstored zeros weight too, so use sparse_softmax to keep to the stored entries"
        if isinstance(x, Sparse)
        else "",
        options=along,
    )


@op
def sparse_softmax(
    x: Any, axis: int = -1, *, path: Path = "auto", out: Array | None = None, out_format: OutFormat = None
) -> Any:
    """Softmax over the stored entries of a sparse `x` only, stored zeros included. It keeps the pattern.

    >>> import scipy.sparse, sparsenn
    >>> sparsenn.sparse_softmax(scipy.sparse.csr_array([[3.0, 0.0, 3.0]])).toarray()
    array([[0.5, 0. , 0.5]])
    """
    x = operand("x", x)
    if not isinstance(x, Sparse):
        raise TypeError(
            "x must be a SciPy sparse array, got a dense one, which has no stored entries to keep to; "
            "use softmax, with -inf for the entries to leave out"
        )
    along = Axis.of(x.shape, axis)
    result = Result(x.shape, float_type(x), [x], sparse=True, out=out, out_format=out_format)

    def by_cells() -> Any:
        if result.is_sparse:
            return run_dense([x], along, result, pattern=x.csr, background=-math.inf)
        # A row of NaN must not spread to the entries that it doesn't store.
        kept = Result(x.shape, result.compute, [], sparse=True)
        return result.from_pattern(x.csr, run_dense([x], along, kept, pattern=x.csr, background=-math.inf).data)

    def by_entries() -> Any:
        lanes = Lanes(x, result.compute, along)
        return result.from_pattern(lanes.csr, lanes.softmax(0)[0])

    return result.produce(
        "sparse_softmax",
        path,
        dense_route("sparse_softmax", by_cells, along.outer, [x], result, x.entries, along.dense_work),
        sparse_route(
            "sparse_softmax",
            by_entries,
            x,
            result,
            lambda n: regrouping(x, along, n),
            lambda n: lane_bytes(x, along, n),
        ),
        options=along,
    )


@op
def softmax_backward(
    dy: Any, y: Any, axis: int = -1, *, path: Path = "auto", out: Array | None = None, out_format: OutFormat = None
) -> Any:
    """The gradient of either softmax, given its output `y`. An entry where `y` is 0 takes no part.

    If `y` is sparse, so is the result, with the same pattern.

    >>> import sparsenn
    >>> sparsenn.softmax_backward([1.0, 0.0], [0.5, 0.5])
    array([ 0.25, -0.25])
    """
    if (
        (dx := shortcut(dy, path, out, out_format, NOT_WORTH_SCANNING_BYTES)) is not None
        and is_alike(y, dy)
        and _is_last(axis, y)
    ):
        dense_rows(y.shape[-1], dy, y, dx)
        return dx
    dy, y = operand("dy", dy), operand("y", y)
    require_shape("dy", dy, y.shape, "y")
    along, pattern = Axis.of(y.shape, axis), y.csr if isinstance(y, Sparse) else None
    result = Result(
        y.shape, float_type(dy, y), [dy, y], sparse=pattern is not None, out=out, out_format=out_format, in_place=True
    )

    def by_entries() -> Any:
        lanes = Lanes(y, result.compute, along)
        csr = lanes.csr
        gradient = lanes.run(rows.softmax_csr_backward, [values_at(csr, dy, result.compute), csr.data])
        if pattern is None and result.is_sparse:  # a dense `y` has no pattern to keep
            return result.from_csr(without_zeros(with_values(csr, gradient)))
        return result.from_pattern(csr, gradient)

    return result.produce(
        "softmax_backward",
        path,
        dense_route(
            "softmax_backward",
            lambda: run_dense([dy, y], along, result, pattern=pattern),
            along.outer,
            [dy, y],
            result,
            most_entries(y),
            along.dense_work,
        ),
        sparse_route(
            "softmax_backward",
            by_entries,
            y,
            result,
            lambda entries: regrouping(y, along, entries) | lookup_work(dy, entries),
            lambda entries: lane_bytes(y, along, entries),
        ),
        options=(along, most_entries(dy)),
    )
