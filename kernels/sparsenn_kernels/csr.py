"""CSR storage: validation, and conversion to and from runs of row-major positions."""

from typing import Any, NamedTuple

from .lang.jit import helper, inlined
from .lang.memory import lanes_of, load, prefetch
from .lang.values import Pointer
from .lang.vector import (
    count_bits,
    maximum,
    minimum,
    quotient,
    to_bits,
    trailing_zeros,
    unpredictable,
    without_lowest_bit,
)
from .runs import fill, lower_bound, unequal_bits
from .runtime.kernel import kernel
from .runtime.launch import range_kernel

CANONICAL, UNSORTED, BAD_INDPTR, BAD_INDEX = range(4)


class Csr(NamedTuple):
    """A canonical CSR matrix. The fields are arrays in Python, and pointers in a kernel.

    A kernel that makes part of one writes its entries from the start of `indices` and `data`, sets
    `indptr[row + 1]` to its own running count for each row that ends in its part, and returns the count.
    """

    indptr: Any  # int64
    indices: Any  # int32 or int64
    data: Any
    rows: int
    columns: int


class Stretch(NamedTuple):
    """Entries [first, last) of a matrix, which may start and stop within a row."""

    first: int
    last: int
    first_row: int  # the rows that end in it
    last_row: int


@inlined
def rows_through(x: Csr, stretch: Stretch) -> int:
    """The end of the rows that may have entries in it."""
    end: int = minimum(stretch.last_row + 1, x.rows)
    return end


@inlined
def row_within(x: Csr, row: int, stretch: Stretch) -> tuple[int, int]:
    return maximum(x.indptr[row], stretch.first), minimum(x.indptr[row + 1], stretch.last)


@kernel
def inspect_structure(indptr: Pointer, indices: Pointer, rows: int, columns: int, capacity: int) -> int:
    """Classifies a structure that nothing has checked, whose `indices` holds `capacity` elements."""
    decreases = 0
    for row in range(rows):
        decreases += indptr[row + 1] < indptr[row]
    count = indptr[rows]
    if decreases or indptr[0] != 0 or count > capacity:
        return BAD_INDPTR
    if count == 0:
        return CANONICAL
    # Rows are sorted if the indices fail to rise only where a row starts. Then a row's ends bound it.
    lanes = lanes_of(indices, 2)
    falls, entry = 0, 1
    while entry + lanes <= count:
        falls += count_bits(to_bits(load(indices + entry, 2) <= load(indices + (entry - 1), 2)))
        entry += lanes
    for tail in range(entry, count):
        falls += indices[tail] <= indices[tail - 1]
    outside = 0
    for row in range(rows):
        start, stop = indptr[row], indptr[row + 1]
        if start < stop:
            outside += (indices[start] < 0) | (indices[stop - 1] >= columns)
            falls -= (start > 0) & (indices[start] <= indices[maximum(start - 1, 0)])
    if falls:
        for entry in range(count):
            outside += (indices[entry] < 0) | (indices[entry] >= columns)
    return BAD_INDEX if outside else UNSORTED if falls else CANONICAL


@helper
def entry_at(x: Csr, position: int) -> int:
    """The first entry at or after a row-major position."""
    row = quotient(position, x.columns)
    column = position - row * x.columns
    if column == 0:
        first: int = x.indptr[row]
        return first
    return lower_bound(x.indices, x.indptr[row], x.indptr[row + 1], column)


@kernel
def expand(x: Csr, background: float, block: Pointer, start: int, stop: int) -> None:
    """Writes positions [start, stop) of `x` to `block`, with `background` where nothing is stored."""
    fill(block, stop - start, background)
    first, last = entry_at(x, start), entry_at(x, stop)
    for row in range(quotient(start, x.columns), quotient(stop - 1, x.columns) + 1):
        line = block + (row * x.columns - start)
        for entry in range(maximum(x.indptr[row], first), minimum(x.indptr[row + 1], last)):
            line[x.indices[entry]] = x.data[entry]


@kernel
def gather(block: Pointer, out: Csr, start: int, stop: int) -> None:
    """Sets the entries of `out` that lie in positions [start, stop) from `block`, which holds those."""
    first, last = entry_at(out, start), entry_at(out, stop)
    for row in range(quotient(start, out.columns), quotient(stop - 1, out.columns) + 1):
        line = block + (row * out.columns - start)
        for entry in range(maximum(out.indptr[row], first), minimum(out.indptr[row + 1], last)):
            out.data[entry] = line[out.indices[entry]]


@kernel
def compress(block: Pointer, out: Csr, start: int, stop: int) -> int:
    """Stores the nonzeros of `block`, which holds positions [start, stop), as part of `out`."""
    count = 0
    for row in range(quotient(start, out.columns), quotient(stop - 1, out.columns) + 1):
        row_start = row * out.columns
        line, end = block + (row_start - start), minimum(out.columns, stop - row_start)
        for base in range(maximum(start - row_start, 0), end, 64):
            word = unequal_bits(line + base, end - base, 0)
            while word:
                column = base + trailing_zeros(word)
                out.indices[count], out.data[count] = column, line[column]
                count += 1
                word = without_lowest_bit(word)
        if end == out.columns:
            out.indptr[row + 1] = count
    return count


@kernel
def align(source: Csr, out: Csr, stretch: Stretch) -> None:
    """Sets each entry of `out` to what `source` holds at its position."""
    for row in range(stretch.first_row, rows_through(out, stretch)):
        entry, stop = row_within(out, row, stretch)
        other, other_stop = source.indptr[row], source.indptr[row + 1]
        if out.indptr[row] < entry < stop:
            other = lower_bound(source.indices, other, other_stop, out.indices[entry])
        while entry < stop and other < other_stop:
            column, other_column = out.indices[entry], source.indices[other]
            out.data[entry] = unpredictable(column == other_column, source.data[other], 0)
            entry += column <= other_column
            other += other_column <= column
        for rest in range(entry, stop):
            out.data[rest] = 0


@inlined
def _entries_within(x: Csr, row: int, left: int, right: int) -> tuple[int, int]:
    start, stop = x.indptr[row], x.indptr[row + 1]
    if left > 0:
        start = lower_bound(x.indices, start, stop, left)
    return start, lower_bound(x.indices, start, stop, right) if right < x.columns else stop


@range_kernel
def count_columns(x: Csr, counts: Pointer, width: int, first: int, last: int) -> None:
    """Adds each column's entries to its count. An item is a band of `width` columns."""
    for row in range(x.rows):
        start, stop = _entries_within(x, row, first * width, last * width)
        for entry in range(start, stop):
            counts[x.indices[entry]] += 1


@range_kernel
def transpose_csr(x: Csr, out: Csr, width: int, first: int, last: int) -> None:
    """`out.indptr[column + 1]` arrives as where that column starts, and ends as where it stops."""
    for band in range(first, last):
        for row in range(x.rows):
            start, stop = _entries_within(x, row, band * width, (band + 1) * width)
            for entry in range(start, stop):
                place = out.indptr[x.indices[entry] + 1]
                prefetch(out.indices + (place + 16))
                prefetch(out.data + (place + 16))
                out.indices[place], out.data[place] = row, x.data[entry]
                out.indptr[x.indices[entry] + 1] = place + 1
