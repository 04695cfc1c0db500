"""The sampled product for several heads, alone or with the sparse product, in one visit to each edge.

Each gathered row is read whole, and once for both products. The weights and the dot products are (edges, heads) in the
caller's order, so neither is sorted. A head's channels must fill whole registers.
"""

from typing import Any, NamedTuple

from ..drivers.along import named
from ..lang.jit import inlined
from ..lang.memory import lanes_of, load_like, prefetch, splat, store
from ..lang.values import Vector
from ..lang.vector import lane_count, multiply_add, sum_of
from ..picked_rows import LIST_PADDING, prefetch_like
from ..runs import fill
from ..runtime.launch import RangeKernel, range_kernel
from .spans import Spans

_ROWS_AHEAD = 6  # edges, by which a row is prefetched


class HeadOperands(NamedTuple):
    """The fields are arrays in Python, and pointers in a kernel."""

    heads: int
    channels: int
    at_neighbor: Any  # the features that are gathered at each edge's other end
    at_node: Any  # the features at the span's own node
    dots: Any  # the sampled product of those two
    weights: Any  # of the sparse product
    sums: Any  # its result, with a row for each span


def _head_kernel(name: str, *, has_sums: bool) -> RangeKernel:
    @inlined
    def visit_edges(zeros: Vector, spans: Spans, operands: HeadOperands, span: int) -> None:
        """Take as many channels at a time as `zeros` has lanes."""
        heads = operands.heads
        channels = operands.channels
        width = heads * channels
        sums = operands.sums + span * width
        own = operands.at_node + spans.nodes[span] * width
        for place in range(spans.starts[span], spans.stops[span]):
            row = operands.at_neighbor + width * spans.neighbors[place]
            later_row = operands.at_neighbor + width * spans.neighbors[place + _ROWS_AHEAD]
            prefetch(later_row + (width - 1))  # a row that isn't aligned ends on one more cache line
            edge = heads * spans.edge_ids[place]
            later_edge = heads * spans.edge_ids[place + LIST_PADDING]
            if has_sums:
                prefetch(operands.weights + later_edge)
            prefetch(operands.dots + later_edge)
            for head in range(heads):
                weight = operands.weights[edge + head if has_sums else 0]
                products = zeros
                at = head * channels
                while at < (head + 1) * channels:
                    prefetch_like(zeros, later_row + at)
                    features = load_like(zeros, row + at)
                    if has_sums:
                        store(sums + at, multiply_add(weight, features, load_like(zeros, sums + at)))
                    products = multiply_add(features, load_like(zeros, own + at), products)
                    at += lane_count(zeros)
                operands.dots[edge + head] = sum_of(products)

    def visit_spans(spans: Spans, operands: HeadOperands, first: int, last: int) -> None:
        like = operands.at_neighbor
        width = operands.heads * operands.channels
        for span in range(spans.jobs[first], spans.jobs[last]):
            if has_sums:
                fill(operands.sums + span * width, width, 0)
            if operands.channels % lanes_of(like, 2) == 0:
                visit_edges(splat(like, 0, 2), spans, operands, span)
            else:
                visit_edges(splat(like, 0), spans, operands, span)

    return range_kernel(named(name, visit_spans))


dot_heads = _head_kernel("dot_heads", has_sums=False)
dot_and_sum_heads = _head_kernel("dot_and_sum_heads", has_sums=True)
