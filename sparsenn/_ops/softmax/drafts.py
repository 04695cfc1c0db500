"""The checks and the routes of the softmaxes."""

import math
from functools import partial
from typing import Any

from ..._planning.costs import Model
from ..._planning.dispatch import Choice, Request, Run
from ..._storage.convert import values_at, without_zeros
from ..._storage.forms import Form
from ..._storage.operands import float_type, require_shape
from ..._storage.result import Result
from ..._storage.sparse import Array, Operand, Sparse, with_values
from ..drivers.along import Axis
from ..drivers.routes import dense_route, lookup_work, sparse_route
from .dense import by_cells, for_cells
from .sparse import Lanes, down_columns, is_by_rows, lane_bytes, regrouping, spread

_DENSE = Model("softmax/dense", overhead=2e-6, cells=4e-10, lanes=5e-9, inner_cells=8e-10)
_SPREAD = Model("softmax/sparse", overhead=3e-5, rows=1.6e-8, entries=5e-10, regrouped=1.6e-8)
_OVER_ENTRIES = Model("sparse_softmax/sparse", overhead=2.5e-5, rows=1.5e-8, entries=1e-9, regrouped=1.6e-8)
_DENSE_BACKWARD = Model("softmax_backward/dense", overhead=2e-6, cells=3.5e-10, lanes=1e-8, inner_cells=5.7e-10)
_SPARSE_BACKWARD = Model("softmax_backward/sparse", overhead=2.5e-5, rows=1.4e-8, entries=1e-9, regrouped=1.7e-8)


def softmax(request: Request, x: Form, axis: Any) -> Choice:
    along, result = Axis.of(x.shape, axis), request.result(x.shape, float_type(x), [x])
    # However few the entries, the result is full.
    filled = result.nbytes(x.size) if is_by_rows(x, along) else result.buffered_nbytes
    workspace = lane_bytes(x, along) + filled - result.nbytes(0) + 8 * along.outer * along.inner
    advice = "softmax gives unstored zeros weight too, so use sparse_softmax to keep to the stored entries"
    cells = for_cells(result, along)
    return request.produce(
        result,
        dense_route(_DENSE, partial(by_cells, [x], along, cells), along.outer, [x], cells, x.size, along.dense_work()),
        sparse_route(
            _SPREAD, lambda seconds: partial(spread, along, result), x, result, regrouping(x, along), workspace
        ),
        advice=advice if x.is_sparse else "",
    )


def sparse_softmax(request: Request, x: Form, axis: Any) -> Choice:
    if not x.is_sparse or x.is_frame:
        raise TypeError(
            "x must be a SciPy sparse array, got a dense one, which has no stored entries to keep to; "
            "use softmax, with -inf for the entries to leave out"
        )
    along, result = Axis.of(x.shape, axis), request.result(x.shape, float_type(x), [x], sparse=True)

    def on_pattern(seconds: float) -> Run:
        kept = result if result.is_sparse else Result.of(x.shape, result.compute, sparse=True)
        run = by_cells([x], along, kept, seconds, pattern=x, background=-math.inf)
        # Even in a dense result, a row of NaN must not spread to the entries that it doesn't store.
        return run if result.is_sparse else lambda out, x: result.from_pattern(x.csr, run(None, x).data, out)

    def by_entries(out: Array | None, x: Sparse) -> Any:
        if x.by_columns is not None and along.inner != 1:
            return result.from_csr(down_columns(x.by_columns, result.compute), out)
        lanes = Lanes(x, result.compute, along)
        return result.from_pattern(lanes.csr, lanes.softmax(lanes.csr.data, length=0)[0], out)

    work = {} if x.is_transposed else regrouping(x, along)
    return request.produce(
        result,
        dense_route(_DENSE, on_pattern, along.outer, [x], result, x.entries, along.dense_work()),
        sparse_route(_OVER_ENTRIES, lambda seconds: by_entries, x, result, work, lane_bytes(x, along)),
    )


def backward(request: Request, dy: Form, y: Form, axis: Any) -> Choice:
    require_shape("dy", dy, y.shape, "y")
    classed = [y] if dy.is_frame else [dy, y]
    along, result = Axis.of(y.shape, axis), request.result(y.shape, float_type(dy, y), classed, sparse=y.is_sparse)

    def by_entries(out: Array | None, dy: Operand, y: Operand) -> Any:
        lanes = Lanes(y, result.compute, along)
        csr = lanes.csr
        gradient = lanes.gradient(values_at(csr, dy, result.compute), csr.data)
        if result.is_sparse and not isinstance(y, Sparse):  # a dense `y` has no pattern to keep
            return result.from_csr(without_zeros(with_values(csr, gradient)), out)
        return result.from_pattern(csr, gradient, out)

    cells = for_cells(result, along)
    dense = partial(by_cells, [dy, y], along, cells, pattern=y if y.is_sparse else None)
    work = regrouping(y, along) | lookup_work(dy, y.entries)
    workspace = lane_bytes(y, along) + dy.csr_copy_bytes(result.compute)
    return request.produce(
        result,
        dense_route(_DENSE_BACKWARD, dense, along.outer, [dy, y], cells, y.entries, along.dense_work()),
        sparse_route(_SPARSE_BACKWARD, lambda seconds: by_entries, y, result, work, workspace),
    )
