"""Softmax's backward along short rows. Each step on a row waits for the one before, so rows go in batches."""

from typing import Any

from ..lang.jit import helper
from ..lang.memory import lanes_of, load, load_first, scratch, store
from ..lang.staging import primitive
from ..lang.values import Pointer
from ..lang.vector import minimum, multiply_add, sums_of
from ..runs import load_upto, store_upto
from ..runtime.launch import range_kernel
from .formulas import gradient, taking_part

LONGEST = 64
_BATCH = 16
_BATCH_CELLS, _SUM_CELLS = _BATCH * LONGEST, _BATCH * 16


@primitive
def _sum_each(vectors: Pointer) -> Any:
    return sums_of(tuple(load(vectors + row * lanes_of(vectors)) for row in range(_BATCH)))


@helper
def _backward_batch(dy: Pointer, y: Pointer, dx: Pointer, rows: int, length: int) -> None:
    lanes = lanes_of(y)
    slopes_held, partial_dots, dots = scratch(y, _BATCH_CELLS), scratch(y, _SUM_CELLS), scratch(y, _BATCH)
    last = (length - 1) & -lanes
    pitch = last + lanes
    for row in range(rows):
        weights = load_first(y + (row * length + last), length - last)
        slopes = load_first(dy + (row * length + last), length - last)
        store(slopes_held + (row * pitch + last), slopes)
        sums = weights * taking_part(slopes, weights)
        for at in range(0, last, lanes):
            weights, slopes = load(y + (row * length + at)), load(dy + (row * length + at))
            store(slopes_held + (row * pitch + at), slopes)
            sums = multiply_add(weights, taking_part(slopes, weights), sums)
        store(partial_dots + row * lanes, sums)
    store(dots, _sum_each(partial_dots))
    # A row's last vector spills into the next rows, which are written after it. `dx` may be `dy`, which is held.
    for row in range(rows):
        for at in range(0, pitch, lanes):
            left = (rows - row) * length - at
            weights = load_upto(y + (row * length + at), left)
            slopes = gradient(load(slopes_held + (row * pitch + at)), weights, dots[row])
            store_upto(dx + (row * length + at), slopes, left)


@range_kernel
def softmax_short_backward(dx: Pointer, dy: Pointer, y: Pointer, length: int, first: int, last: int) -> None:
    for row in range(first, last, _BATCH):
        _backward_batch(dy + row * length, y + row * length, dx + row * length, minimum(last - row, _BATCH), length)
