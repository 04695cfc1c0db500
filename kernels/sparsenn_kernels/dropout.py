"""Dropout. Its backward is the same operation on the gradient, so one kernel per storage serves both."""

from typing import Any

import numpy as np

from .csr import Csr, Stretch, row_within, rows_through
from .drivers.elementwise import AHEAD_BYTES
from .drivers.row import Row
from .lang.memory import cast, finish_streams
from .lang.staging import primitive
from .lang.values import Pointer
from .lang.vector import count_up, minimum, select
from .random_bits import Dropout, counter_at, draws_left, is_kept, key_of
from .runtime.kernel import kernel
from .runtime.launch import range_kernel


@primitive
def _drop_run(y: Pointer, x: Pointer, dropout: Dropout, origin: Any, streams: Any, begin: Any, count: Any) -> None:
    """For positions that share a key. `origin` is the counter of `x[0]`."""
    row, key = Row(y, 0, begin, count, AHEAD_BYTES // y.dtype.itemsize, streams), key_of(origin + begin)

    def low_counters(at: Any, lanes: int) -> Any:
        return count_up(np.dtype(np.uint32), lanes) + (origin + at)

    def dropped(values: Any, counters: Any) -> Any:
        return select(is_kept(counters, key, dropout.threshold), values * dropout.scale, 0)

    row.write(y, dropped, x, low_counters, prefetches=True)


@range_kernel
def dropout_dense_forward(
    y: Pointer, inputs: tuple[Pointer], streams: bool, dropout: Dropout, position: int, first: int, last: int
) -> None:
    """`y` and its one input begin at `position`."""
    origin, done = counter_at(dropout.origin, 1, position, 0), first
    while done < last:
        count = minimum(draws_left(counter_at(origin, 1, 0, done)), last - done)
        _drop_run(y, inputs[0], dropout, origin, streams, done, count)
        done += count
    if streams:
        finish_streams()


@kernel
def dropout_csr_forward(x: Csr, y: Csr, inputs: tuple[Pointer], dropout: Dropout, stretch: Stretch) -> int:
    scale, count = cast(y.data, dropout.scale), 0
    keyed, key = dropout.origin, key_of(dropout.origin)
    for row in range(stretch.first_row, rows_through(x, stretch)):
        start, stop = row_within(x, row, stretch)
        for entry in range(start, stop):
            column, value = x.indices[entry], inputs[0][entry]
            counter = counter_at(dropout.origin, row, x.columns, column)
            if (counter ^ keyed) >> 32:
                keyed, key = counter, key_of(counter)
            y.indices[count], y.data[count] = column, value * scale
            count += is_kept(counter, key, dropout.threshold) & (value != 0)
        if row < stretch.last_row:
            y.indptr[row + 1] = count
    return count
