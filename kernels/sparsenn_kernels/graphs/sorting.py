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
def count_edges(keys: Pointer, edges: int, counts: Pointer, nodes: int, parts: int, first: int, last: int) -> None:
    """Count each part's edges at each node. `counts` arrives as zeros."""
    for part in range(first, last):
        part_counts = counts + part * nodes
        for edge in range(quotient(edges * part, parts), quotient(edges * (part + 1), parts)):
            part_counts[keys[edge]] += 1


@kernel
def counts_to_cursors(counts: Pointer, nodes: int, parts: int, indptr: Pointer) -> int:
    """Turn each count into the place of its first edge, fill `indptr`, and return the largest degree."""
    place = 0
    largest = 0
    for node in range(nodes):
        indptr[node] = place
        for part in range(parts):
            count = counts[part * nodes + node]
            counts[part * nodes + node] = place
            place += count
        largest = max(largest, place - indptr[node])
    indptr[nodes] = place
    return largest


@range_kernel
def place_edges(
    keys: Pointer, edges: int, cursors: Pointer, nodes: int, parts: int, numbers: Pointer, first: int, last: int
) -> None:
    """Write each edge's number at its sorted place."""
    for part in range(first, last):
        part_cursors = cursors + part * nodes
        for edge in range(quotient(edges * part, parts), quotient(edges * (part + 1), parts)):
            prefetch(numbers + part_cursors[keys[minimum(edge + _PLACE_DISTANCE, edges - 1)]])
            place = part_cursors[keys[edge]]
            numbers[place] = edge
            part_cursors[keys[edge]] = place + 1


@range_kernel
def move_edge_values(
    by_edge: Pointer, by_head: Pointer, numbers: Pointer, edges: int, heads: int, restores: bool, first: int, last: int
) -> None:
    """Copy `by_edge`, (edges, heads) in the caller's order, to `by_head`, (heads, edges) and sorted; or back.

    The items are the sorted edges.
    """
    for first_head in range(0, heads, _MOVED_HEADS):
        last_head = minimum(first_head + _MOVED_HEADS, heads)
        for place in range(first, last):
            prefetch(by_edge + (heads * numbers[minimum(place + _MOVE_DISTANCE, edges - 1)] + first_head))
            row = by_edge + heads * numbers[place]
            for head in range(first_head, last_head):
                if restores:
                    row[head] = by_head[head * edges + place]
                else:
                    by_head[head * edges + place] = row[head]
