"""Dropout. Its backward is the same operation on the gradient, so one kernel per storage serves both."""

from .csr import Csr
from .lang.jit import kernel
from .lang.launch import range_kernel
from .lang.memory import cast, lanes_of, load, load_first, splat, store, store_first
from .lang.values import Pointer
from .lang.vector import minimum, select
from .random_bits import Dropout, counter_at, counter_lanes, draws_left, is_kept, key_of


@range_kernel
def dropout_dense_forward(x: Pointer, y: Pointer, dropout: Dropout, start: int, first: int, last: int) -> None:
    """`x` and `y` begin at position `start`."""
    lanes, scale = lanes_of(x, 2), splat(x, dropout.scale, 2)
    done = first
    while done < last:  # one run of positions that share a key
        counter = counter_at(dropout.origin, 1, start, done)
        key, counters = key_of(counter), counter_lanes(scale, counter, 1)
        stop = done + minimum(draws_left(counter), last - done)
        while done + lanes <= stop:
            store(y + done, select(is_kept(counters, key, dropout.threshold), load(x + done, 2) * scale, 0))
            counters += lanes
            done += lanes
        scaled = load_first(x + done, stop - done, 0, 2) * scale
        store_first(y + done, select(is_kept(counters, key, dropout.threshold), scaled, 0), stop - done)
        done = stop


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
