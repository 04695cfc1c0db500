"""Fetches the next block's operands while this one is multiplied.

A burst of prefetches would stall like the loads that it replaces. So a driver lists addresses, and the inner loops
ask for a few of them with each row.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np
from llvmlite import ir

from ..lang.jit import helper, inlined
from ..lang.memory import CACHE_LINE, address_of, lanes_of, load, store
from ..lang.numba_types import ADDRESS
from ..lang.staging import primitive
from ..lang.values import I32, Pointer, call_intrinsic, emit
from ..lang.vector import maximum, minimum, quotient
from .strided import Strided, flipped

RUN_BYTES = 4 * CACHE_LINE  # fetched for each address
MOST_AHEAD = 4096
_STREAMS = 4
Integers = Annotated[Any, np.int64]


class Ahead(NamedTuple):
    addresses: Integers
    runs: int


@primitive
def fetch_run(address: Any) -> None:
    """Into the second-level cache, since the first holds the panel. Any address is safe."""
    for line in range(0, RUN_BYTES, CACHE_LINE):
        pointer = emit.builder.inttoptr((address + line).ir, ADDRESS)
        call_intrinsic("llvm.prefetch.p0", ir.VoidType(), [pointer, I32(0), I32(2), I32(1)])


@helper
def and_matrix(ahead: Ahead, matrix: Strided, rows: int, columns: int) -> Ahead:
    """`ahead`, followed by a matrix that has a contiguous axis, as far as the list has room."""
    if matrix.column_stride != 1:
        matrix, rows, columns = flipped(matrix), columns, rows
    if matrix.column_stride != 1 or columns <= 0:
        return ahead
    if matrix.row_stride == columns and rows > 0:
        rows, columns = 1, rows * columns
    count = ahead.runs
    for row in range(rows):
        line: Pointer = matrix.data + row * matrix.row_stride
        start, stop = address_of(line) & -CACHE_LINE, address_of(line + columns)
        for address in range(start, minimum(stop, start + (MOST_AHEAD - count) * RUN_BYTES), RUN_BYTES):
            ahead.addresses[count] = minimum(address, ((stop - 1) & -CACHE_LINE) + CACHE_LINE - RUN_BYTES)
            count += 1
    return Ahead(ahead.addresses, count)


@helper
def interleaved(ahead: Ahead, room: Pointer) -> Ahead:
    """The same runs in `room`, taken in turn from a few places. Memory serves several streams faster than one."""
    length = quotient(ahead.runs, _STREAMS)
    for step in range(length):
        for stream in range(_STREAMS):
            room[step * _STREAMS + stream] = ahead.addresses[stream * length + step]
    for index in range(length * _STREAMS, ahead.runs):
        room[index] = ahead.addresses[index]
    return Ahead(room, ahead.runs)


@inlined
def share_of(ahead: Ahead, number: int, shares: int) -> Ahead:
    first = quotient(ahead.runs * number, shares)
    return Ahead(ahead.addresses + first, quotient(ahead.runs * (number + 1), shares) - first)


@inlined
def and_some(ahead: Ahead, other: Ahead, first: int, most: int) -> Ahead:
    """`ahead`, followed by `other` from its run `first` on. Both lists have room to spare for a vector."""
    count = maximum(minimum(minimum(most, other.runs - first), MOST_AHEAD - ahead.runs), 0)
    for at in range(0, count, lanes_of(ahead.addresses)):
        store(ahead.addresses + (ahead.runs + at), load(other.addresses + (first + at)))
    return Ahead(ahead.addresses, ahead.runs + count)


@inlined
def pace(ahead: Ahead, steps: int) -> int:
    """The runs to fetch in each of so many steps, in 1/65536ths."""
    rate: int = quotient(ahead.runs << 16, steps + (steps == 0))
    return rate


@inlined
def fetch(ahead: Ahead, rate: int, step: int) -> None:
    for index in range((step * rate) >> 16, ((step + 1) * rate) >> 16):
        fetch_run(ahead.addresses[index])
