"""Picks and blends the rows of contiguous `(outer, length, inner)` along its middle axis."""

from typing import Any, NamedTuple

from ..lang.memory import lanes_of
from ..lang.values import Pointer
from ..lang.vector import multiply_add, quotient
from ..products.strided import copy_run
from ..runs import fill, load_upto, store_upto
from ..runtime.launch import range_kernel

NEGATIVE_IS_AN_ERROR, NEGATIVE_WRAPS, NEGATIVE_GIVES_ZEROS = range(3)


class Picks(NamedTuple):
    """Indices that come from data. One that is out of range gives zeros, and sets `status[0]`."""

    indices: Any
    length: int  # of the source's axis
    picked: int  # the length of the result's
    inner: int
    negative: int  # what a negative index means
    status: Any


@range_kernel
def gather_rows(y: Pointer, x: Pointer, picks: Picks, first: int, last: int) -> None:
    """`y[slab, row] = x[slab, indices[row]]`. The range is of (slab, row)."""
    for number in range(first, last):
        slab = quotient(number, picks.picked)
        index = picks.indices[number - slab * picks.picked]
        if index < 0 and picks.negative == NEGATIVE_WRAPS:
            index += picks.length
        if 0 <= index < picks.length:
            copy_run(y + number * picks.inner, x + (slab * picks.length + index) * picks.inner, picks.inner)
        else:
            fill(y + number * picks.inner, picks.inner, 0)
            if index >= 0 or picks.negative != NEGATIVE_GIVES_ZEROS:
                picks.status[0] = 1


@range_kernel
def gather_elements(y: Pointer, x: Pointer, picks: Picks, index_slabs: int, first: int, last: int) -> None:
    """`y[slab, row, column] = x[slab, indices[slab % index_slabs, row, column], column]`. The range is of slabs."""
    size = picks.picked * picks.inner
    for slab in range(first, last):
        indices = picks.indices + (slab - quotient(slab, index_slabs) * index_slabs) * size
        source = x + slab * picks.length * picks.inner
        target = y + slab * size
        column = 0
        for at in range(size):
            index = indices[at]
            if index < 0 and picks.negative == NEGATIVE_WRAPS:
                index += picks.length
            if 0 <= index < picks.length:
                target[at] = source[index * picks.inner + column]
            else:
                target[at] = 0
                picks.status[0] = 1
            column = column + 1 if column + 1 < picks.inner else 0


class Taps(NamedTuple):
    """For each of the result's positions, the source's positions that it blends, and their weights."""

    indices: Any  # (resized, taps), all in range
    weights: Any
    taps: int
    length: int
    resized: int
    inner: int


@range_kernel
def blend_rows(y: Pointer, x: Pointer, table: Taps, first: int, last: int) -> None:
    """`y[slab, row] = sum(weights[row] * x[slab, indices[row]])`. The range is of (slab, row)."""
    slab = quotient(first, table.resized)
    row = first - slab * table.resized
    for number in range(first, last):
        source = x + slab * table.length * table.inner
        indices = table.indices + row * table.taps
        weights = table.weights + row * table.taps
        if table.inner == 1:
            one = source[indices[0]] * weights[0]
            for tap in range(1, table.taps):
                one += source[indices[tap]] * weights[tap]
            y[number] = one
        else:
            for at in range(0, table.inner, lanes_of(x)):
                count = table.inner - at
                total = load_upto(source + (indices[0] * table.inner + at), count) * weights[0]
                for tap in range(1, table.taps):
                    values = load_upto(source + (indices[tap] * table.inner + at), count)
                    total = multiply_add(values, weights[tap], total)
                store_upto(y + (number * table.inner + at), total, count)
        row += 1
        if row == table.resized:
            row = 0
            slab += 1
