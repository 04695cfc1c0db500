"""GAT's score of each node and head, `x[n, h] · attention[h]`, and its gradients. x is (nodes, heads, channels)."""

from ..lang.memory import lanes_of
from ..lang.values import Pointer
from ..lang.vector import minimum, multiply_add
from ..picked_rows import RUN
from ..runs import dot, fill, load_upto, store_upto
from ..runtime.launch import range_kernel


@range_kernel
def score_nodes(x: Pointer, attention: Pointer, y: Pointer, heads: int, channels: int, first: int, last: int) -> None:
    for node in range(first, last):
        for head in range(heads):
            row = node * heads + head
            y[row] = dot(x + row * channels, attention + head * channels, channels)


@range_kernel
def node_scores_dx(
    dy: Pointer, attention: Pointer, dx: Pointer, heads: int, channels: int, first: int, last: int
) -> None:
    for node in range(first, last):
        for head in range(heads):
            row = node * heads + head
            factor = dy[row]
            for at in range(0, channels, lanes_of(dx)):
                left = channels - at
                store_upto(
                    dx + (row * channels + at), factor * load_upto(attention + (head * channels + at), left), left
                )


@range_kernel
def node_scores_dattention(
    dy: Pointer, x: Pointer, totals: Pointer, num_nodes: int, heads: int, channels: int, first: int, last: int
) -> None:
    """The items are runs of `RUN` nodes, each with its own row of `totals`, (runs, heads, channels)."""
    for run in range(first, last):
        fill(totals + run * heads * channels, heads * channels, 0)
        for node in range(run * RUN, minimum((run + 1) * RUN, num_nodes)):
            for head in range(heads):
                row = node * heads + head
                factor = dy[row]
                sums = totals + (run * heads + head) * channels
                for at in range(0, channels, lanes_of(x)):
                    left = channels - at
                    features = load_upto(x + (row * channels + at), left)
                    store_upto(sums + at, multiply_add(factor, features, load_upto(sums + at, left)), left)
