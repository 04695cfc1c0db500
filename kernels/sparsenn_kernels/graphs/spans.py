"""What the kernels over sorted edges take. Every table of features is contiguous, (nodes, heads, channels)."""

from typing import Any, NamedTuple

from ..lang.jit import inlined
from ..lang.memory import prefetch
from ..lang.values import Pointer

_PREFETCH_DISTANCE = 128  # in sorted edges


class Spans(NamedTuple):
    """Runs of sorted edges, each within one node's. A kernel's items are jobs of about equal work.

    The fields are arrays in Python, and pointers in a kernel.
    """

    starts: Any
    stops: Any
    nodes: Any  # whose edges each span holds
    jobs: Any  # job j has the spans from jobs[j] up to jobs[j + 1]
    neighbors: Any  # for each sorted edge, the row that it gathers
    edge_ids: Any  # and its id, which is its place in the caller's order


class Messages(NamedTuple):
    """The features' sizes, and the weights, (heads, sorted edges). With strides of 0, all spans share them."""

    heads: int
    channels: int
    weights: Any
    edge_stride: int
    head_stride: int
    negative_slope: float = 0.0  # of GATv2's leaky ReLU


@inlined
def weights_of(messages: Messages, head: int, start: int) -> Pointer:
    """Return one head's weights, for the sorted edges from `start` on."""
    weights: Pointer = messages.weights + (head * messages.head_stride + start * messages.edge_stride)
    return weights


@inlined
def prefetch_edges(neighbors: Pointer, weights: Pointer) -> None:
    """Prefetch upcoming neighbours and weights. The hardware prefetcher falls behind while rows are being gathered."""
    prefetch(neighbors + _PREFETCH_DISTANCE)
    prefetch(weights + _PREFETCH_DISTANCE)
