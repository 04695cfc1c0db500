"""A stable counting sort of edges by one of their ends, and the moves of values into that order and back.

The edges are cut into `parts`, each with its own row of `counts`, (parts, nodes). The order doesn't depend on the cut.
"""

from ..lang.memory import prefetch
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient
from ..runtime.kernel import kernel
from ..runtime.launch import range_kernel

_MOVED_HEADS = 8  # in one pass over the edges, each as a stream of its own
_PLACE_DISTANCE = 16  # how many edges ahead to prefetch
_MOVE_DISTANCE = 48


@range_kernel
def count_edges(
    own_ends: Pointer, num_edges: int, counts: Pointer, num_nodes: int, parts: int, first: int, last: int
) -> None:
    """Count each part's edges at each node. `counts` arrives as zeros."""
    for part in range(first, last):
        part_counts = counts + part * num_nodes
        for edge in range(quotient(num_edges * part, parts), quotient(num_edges * (part + 1), parts)):
            part_counts[own_ends[edge]] += 1


@kernel
def counts_to_cursors(counts: Pointer, num_nodes: int, parts: int, indptr: Pointer) -> int:
    """Turn each count into the place of its first edge, fill `indptr`, and return the largest degree."""
    place = 0
    largest = 0
    for node in range(num_nodes):
        indptr[node] = place
        for part in range(parts):
            count = counts[part * num_nodes + node]
            counts[part * num_nodes + node] = place
            place += count
        largest = max(largest, place - indptr[node])
    indptr[num_nodes] = place
    return largest


@range_kernel
def place_edges(
    own_ends: Pointer,
    num_edges: int,
    cursors: Pointer,
    num_nodes: int,
    parts: int,
    edge_ids: Pointer,
    first: int,
    last: int,
) -> None:
    """Write each edge's id at its sorted place."""
    for part in range(first, last):
        part_cursors = cursors + part * num_nodes
        for edge in range(quotient(num_edges * part, parts), quotient(num_edges * (part + 1), parts)):
            prefetch(edge_ids + part_cursors[own_ends[minimum(edge + _PLACE_DISTANCE, num_edges - 1)]])
            place = part_cursors[own_ends[edge]]
            edge_ids[place] = edge
            part_cursors[own_ends[edge]] = place + 1


@range_kernel
def move_edge_values(
    unsorted: Pointer,
    sorted_by_head: Pointer,
    edge_ids: Pointer,
    num_edges: int,
    heads: int,
    restores: bool,
    first: int,
    last: int,
) -> None:
    """Copy `unsorted`, (edges, heads) in the caller's order, to `sorted_by_head`, (heads, edges) and sorted; or back.

    The items are the sorted edges.
    """
    for first_head in range(0, heads, _MOVED_HEADS):
        last_head = minimum(first_head + _MOVED_HEADS, heads)
        for place in range(first, last):
            prefetch(unsorted + (heads * edge_ids[minimum(place + _MOVE_DISTANCE, num_edges - 1)] + first_head))
            row = unsorted + heads * edge_ids[place]
            for head in range(first_head, last_head):
                if restores:
                    row[head] = sorted_by_head[head * num_edges + place]
                else:
                    sorted_by_head[head * num_edges + place] = row[head]
