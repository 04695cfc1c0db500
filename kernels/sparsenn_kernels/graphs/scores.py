"""A value for each edge and head, from the features at its two ends. Results are in the caller's order."""

from collections.abc import Callable
from typing import Any

from ..drivers.along import named
from ..lang.jit import inlined
from ..lang.memory import CACHE_LINE, lanes_of, load_first, prefetch, scratch, splat
from ..lang.staging import primitive
from ..lang.values import Pointer
from ..lang.vector import minimum, select, sum_of
from ..picked_rows import LIST_PADDING, dot_rows
from ..runs import load_upto, store_upto
from ..runtime.launch import RangeKernel, range_kernel
from .reductions import is_winner
from .spans import Messages, Spans, weights_of

_BATCH = LIST_PADDING  # edges that are scored together, while as many later ones are prefetched
_MOST_PREFETCHED = 256  # elements of a row, after which the hardware's prefetcher has caught on
Tables = tuple[Pointer, ...]  # the first is gathered at each edge's other end


@primitive
def _elements_per_line(like: Pointer) -> int:
    return CACHE_LINE // like.dtype.itemsize


@inlined
def _prefetch_batch(
    spans: Spans, messages: Messages, table: Pointer, out: Pointer, head: int, start: int, count: int
) -> None:
    """Prefetch one head of a later batch. All its heads at once would stall the core until most had arrived."""
    channels = minimum(messages.channels, _MOST_PREFETCHED)
    for edge in range(start, start + count):
        prefetch(out + (messages.heads * spans.edge_ids[edge] + head))
        row = table + (messages.heads * spans.neighbors[edge] + head) * messages.channels
        for at in range(0, channels, _elements_per_line(out)):
            prefetch(row + at)
        prefetch(row + (channels - 1))


def _scoring(name: str, score_batch: Callable[..., None]) -> RangeKernel:
    """Make the kernel `(spans, messages, tables, out)`, from a function that scores one head of a batch of edges."""

    def score_spans(spans: Spans, messages: Messages, tables: Tables, out: Pointer, first: int, last: int) -> None:
        heads = messages.heads
        scores = scratch(out, _BATCH)
        for span in range(spans.jobs[first], spans.jobs[last]):
            for start in range(spans.starts[span], spans.stops[span], _BATCH):
                count = minimum(spans.stops[span] - start, _BATCH)
                for head in range(heads):
                    _prefetch_batch(spans, messages, tables[0], out, head, start + LIST_PADDING, count)
                    score_batch(scores, spans, messages, tables, spans.nodes[span], head, start, count)
                    for index in range(count):
                        out[heads * spans.edge_ids[start + index] + head] = scores[index]

    return range_kernel(named(name, score_spans))


@inlined
def _dot_batch(
    scores: Pointer, spans: Spans, messages: Messages, tables: Tables, node: int, head: int, start: int, count: int
) -> None:
    """The sampled product. Tables: the sources' features, and the targets'."""
    width = messages.heads * messages.channels
    at = head * messages.channels
    own = tables[1] + (node * width + at)
    dot_rows(scores, own, (tables[0] + at, width), spans.neighbors + start, count, messages.channels)


def _summing(terms: Callable[..., Any]) -> Callable[..., None]:
    """Make a batch function that sums `terms` over the channels. Padded lanes must give 0."""

    @inlined
    def score_batch(
        scores: Pointer, spans: Spans, messages: Messages, tables: Tables, node: int, head: int, start: int, count: int
    ) -> None:
        channels = messages.channels
        width = messages.heads * channels
        weights = weights_of(messages, head, start)
        for index in range(count):
            neighbor = width * spans.neighbors[start + index]
            weight = weights[index]
            sums = splat(scores, 0)
            for channel in range(0, channels, lanes_of(scores)):
                at = head * channels + channel
                sums += terms(messages, weight, tables, neighbor, node * width, at, channels - channel)
            scores[index] = sum_of(sums)

    return score_batch


@primitive
def _extreme_dweight_terms(
    messages: Messages, weight: Any, tables: Tables, neighbor: Any, own: Any, at: Any, count: Any
) -> Any:
    """`dweight[e]` sums `x[s] * dy[t] / ties[t]` over the channels where `w[e] * x[s]` is the extreme `y[t]`.

    Tables: x, and the targets' extremes and dy per winner.
    """
    x = load_first(tables[0] + (neighbor + at), count)
    extreme = load_first(tables[1] + (own + at), count)
    dy_per_winner = load_first(tables[2] + (own + at), count)
    return select(is_winner(x * weight, extreme), dy_per_winner * x, 0)


@primitive
def _leaky_terms(messages: Messages, weight: Any, tables: Tables, neighbor: Any, own: Any, at: Any, count: Any) -> Any:
    """GATv2's score. Tables: the sources' features, the targets', and the attention vector, (heads, channels)."""
    both = load_first(tables[0] + (neighbor + at), count) + load_first(tables[1] + (own + at), count)
    return select(both > 0, both, both * messages.negative_slope) * load_first(tables[2] + at, count)


dot_edges = _scoring("dot_edges", _dot_batch)
extreme_dweight = _scoring("extreme_dweight", _summing(_extreme_dweight_terms))
dot_leaky_sums = _scoring("dot_leaky_sums", _summing(_leaky_terms))


@range_kernel
def add_ends(
    ends: Pointer, num_edges: int, source: Pointer, target: Pointer, width: int, out: Pointer, first: int, last: int
) -> None:
    """Add the rows at each edge's two ends. `ends` is (2, edges), and needs no sorting."""
    for edge in range(first, last):
        source_row = source + width * ends[edge]
        target_row = target + width * ends[num_edges + edge]
        for at in range(0, width, lanes_of(out)):
            # A masked store is slow on AMD. So a row's last vector spills into later rows, which are written after it.
            total = load_upto(source_row + at, width - at) + load_upto(target_row + at, width - at)
            store_upto(out + (edge * width + at), total, (last - edge) * width - at)
