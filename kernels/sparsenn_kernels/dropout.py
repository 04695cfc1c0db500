"""Dropout. Its backward is the same operation on the gradient, so one kernel per storage serves both."""

from .csr import Csr
from .lang.memory import cast, finish_streams, lanes_of, load, load_first, prefetch, splat, store_first
from .lang.values import Pointer
from .lang.vector import minimum, select
from .random_bits import Dropout, counter_at, counter_lanes, draws_left, is_kept, key_of
from .runs import aligned_middle, store_aligned
from .runtime.kernel import kernel
from .runtime.launch import range_kernel

_AHEAD = 512


@range_kernel
def dropout_dense_forward(
    x: Pointer, y: Pointer, dropout: Dropout, position: int, streams: bool, first: int, last: int
) -> None:
    """`x` and `y` begin at `position`."""
    lanes, scale = lanes_of(x, 2), splat(x, dropout.scale, 2)
    done = first
    while done < last:  # one run of positions that share a key
        counter = counter_at(dropout.origin, 1, position, done)
        key, end = key_of(counter), done + minimum(draws_left(counter), last - done)
        start, stop = aligned_middle(y, done, end)
        counters = counter_lanes(scale, counter_at(dropout.origin, 1, position, start), 1)
        for at in range(start, stop, lanes):
            prefetch(x + (at + _AHEAD))
            kept = select(is_kept(counters, key, dropout.threshold), load(x + at, 2) * scale, 0)
            store_aligned(y + at, kept, streams)
            counters += lanes
        for at, count in ((done, start - done), (stop, end - stop)):
            counters = counter_lanes(scale, counter_at(dropout.origin, 1, position, at), 1)
            scaled = load_first(x + at, count, 0, 2) * scale
            store_first(y + at, select(is_kept(counters, key, dropout.threshold), scaled, 0), count)
        done = end
    if streams:
        finish_streams()


@kernel
def dropout_csr_forward(x: Csr, dropout: Dropout, y: Csr, first_row: int, last_row: int) -> int:
    scale, count = cast(x.data, dropout.scale), 0
    keyed, key = dropout.origin, key_of(dropout.origin)
    for row in range(first_row, last_row):
        for entry in range(x.indptr[row], x.indptr[row + 1]):
            column, value = x.indices[entry], x.data[entry]
            counter = counter_at(dropout.origin, row, x.columns, column)
            if (counter ^ keyed) >> 32:
                keyed, key = counter, key_of(counter)
            y.indices[count], y.data[count] = column, value * scale
            count += is_kept(counter, key, dropout.threshold) & (value != 0)
        y.indptr[row + 1] = count
    return count
