"""The softmax over each span's edges, with a lane for each of several heads.

Most nodes have too few edges to fill a vector along them. Values are (edges, heads) in the caller's order, and are read
and written where they lie. The result may be one of the operands.
"""

import math
from typing import Any

from ..exp import exp
from ..lang.jit import inlined
from ..lang.memory import load_like, prefetch, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector, as_vector
from ..lang.vector import maximum, minimum, multiply_add
from ..picked_rows import LIST_PADDING, RUN
from ..runtime.launch import range_kernel
from ..softmax.formulas import gradient, normalized, reciprocal_or_zero, shift_for, taking_part
from .spans import Spans

HEAD_LANES = 4  # the heads must be a multiple of it


@primitive
def _for_each_head(like: Pointer, value: float) -> Vector:
    return as_vector(value, like.dtype, HEAD_LANES)


@primitive
def _load_heads(source: Pointer) -> Any:
    return load_like(_for_each_head(source, 0), source)


@inlined
def _forward_span(x: Pointer, y: Pointer, heads: int, edge_ids: Pointer, count: int) -> None:
    peaks = _for_each_head(x, -math.inf)
    for index in range(count):
        later = heads * edge_ids[index + LIST_PADDING]
        prefetch(x + later)
        prefetch(y + later)
        peaks = maximum(_load_heads(x + heads * edge_ids[index]), peaks)
    shifts = shift_for(peaks)

    totals = _for_each_head(x, 0)
    for first in range(0, count, RUN):
        run = _for_each_head(x, 0)
        for index in range(first, minimum(first + RUN, count)):
            at = heads * edge_ids[index]
            weights = exp(_load_heads(x + at) - shifts)
            store(y + at, weights)
            run += weights
        totals += run

    inverses = reciprocal_or_zero(totals)
    for index in range(count):
        at = heads * edge_ids[index]
        store(y + at, normalized(y, _load_heads(y + at), totals, inverses))


@inlined
def _backward_span(dy: Pointer, y: Pointer, dx: Pointer, heads: int, edge_ids: Pointer, count: int) -> None:
    dots = _for_each_head(y, 0)
    for first in range(0, count, RUN):
        run = _for_each_head(y, 0)
        for index in range(first, minimum(first + RUN, count)):
            later = heads * edge_ids[index + LIST_PADDING]
            prefetch(dy + later)
            prefetch(y + later)
            prefetch(dx + later)
            at = heads * edge_ids[index]
            weights = _load_heads(y + at)
            run = multiply_add(weights, taking_part(_load_heads(dy + at), weights), run)
        dots += run

    for index in range(count):
        at = heads * edge_ids[index]
        store(dx + at, gradient(_load_heads(dy + at), _load_heads(y + at), dots))


@range_kernel
def softmax_heads_forward(spans: Spans, heads: int, x: Pointer, y: Pointer, first: int, last: int) -> None:
    for span in range(spans.jobs[first], spans.jobs[last]):
        edge_ids = spans.edge_ids + spans.starts[span]
        count = spans.stops[span] - spans.starts[span]
        for head in range(0, heads, HEAD_LANES):
            _forward_span(x + head, y + head, heads, edge_ids, count)


@range_kernel
def softmax_heads_backward(
    spans: Spans, heads: int, dy: Pointer, y: Pointer, dx: Pointer, first: int, last: int
) -> None:
    for span in range(spans.jobs[first], spans.jobs[last]):
        edge_ids = spans.edge_ids + spans.starts[span]
        count = spans.stops[span] - spans.starts[span]
        for head in range(0, heads, HEAD_LANES):
            _backward_span(dy + head, y + head, dx + head, heads, edge_ids, count)
