"""Software prefetching of the next block's operands, while this block is multiplied.

A burst of prefetches would stall like the loads that it replaces. So a kernel queues the addresses that it will need,
and its inner loop issues a few of them at a time. Prefetching never changes a result, and any address is safe.
"""

from typing import NamedTuple

from llvmlite import ir

from ..lang.jit import helper, inlined
from ..lang.memory import CACHE_LINE, address_of, lanes_of, load, store
from ..lang.numba_types import ADDRESS
from ..lang.staging import primitive
from ..lang.values import I32, Pointer, Vector, call_intrinsic, emit
from ..lang.vector import maximum, minimum, quotient
from .register_tile import Integers
from .strided import Strided, flipped

PREFETCH_BYTES = 4 * CACHE_LINE  # fetched for each queued address
QUEUE_CAPACITY = 4096
_STREAMS = 4


class PrefetchQueue(NamedTuple):
    """Addresses to prefetch. The `enqueue` functions append in place, and return the longer queue."""

    addresses: Integers
    length: int


@primitive
def prefetch_at(address: Vector) -> None:
    """Prefetch `PREFETCH_BYTES` into the L2 cache. Not into L1, which holds the current panel."""
    for line in range(0, PREFETCH_BYTES, CACHE_LINE):
        pointer = emit.builder.inttoptr((address + line).ir, ADDRESS)
        call_intrinsic("llvm.prefetch.p0", ir.VoidType(), [pointer, I32(0), I32(2), I32(1)])


@helper
def enqueue_matrix(queue: PrefetchQueue, matrix: Strided, rows: int, columns: int) -> PrefetchQueue:
    """Append the addresses of a matrix, as far as they fit. A matrix with no contiguous axis is left out."""
    if matrix.column_stride != 1:
        matrix = flipped(matrix)
        rows, columns = columns, rows
    if matrix.column_stride != 1 or columns <= 0:
        return queue
    if matrix.row_stride == columns and rows > 0:  # it is one contiguous run
        columns *= rows
        rows = 1
    length = queue.length
    for row in range(rows):
        line: Pointer = matrix.data + row * matrix.row_stride
        start = address_of(line) & -CACHE_LINE
        stop = address_of(line + columns)
        last_address = ((stop - 1) & -CACHE_LINE) + CACHE_LINE - PREFETCH_BYTES  # so that none overshoots the row
        stop = minimum(stop, start + (QUEUE_CAPACITY - length) * PREFETCH_BYTES)
        for address in range(start, stop, PREFETCH_BYTES):
            queue.addresses[length] = minimum(address, last_address)
            length += 1
    return PrefetchQueue(queue.addresses, length)


@inlined
def enqueue_part(queue: PrefetchQueue, other: PrefetchQueue, index: int, parts: int) -> PrefetchQueue:
    """Append one of so many equal parts of `other`. Both queues need a spare vector at their end."""
    size = quotient(other.length + parts - 1, parts)
    first = index * size
    count = minimum(size, other.length - first)
    count = maximum(minimum(count, QUEUE_CAPACITY - queue.length), 0)
    for at in range(0, count, lanes_of(queue.addresses)):
        store(queue.addresses + (queue.length + at), load(other.addresses + (first + at)))
    return PrefetchQueue(queue.addresses, queue.length + count)


@helper
def interleave(queue: PrefetchQueue, addresses: Pointer) -> PrefetchQueue:
    """Copy a queue to `addresses`, alternating among its quarters. Memory serves several streams faster than one."""
    length = quotient(queue.length, _STREAMS)
    for step in range(length):
        for stream in range(_STREAMS):
            addresses[step * _STREAMS + stream] = queue.addresses[stream * length + step]
    for index in range(length * _STREAMS, queue.length):
        addresses[index] = queue.addresses[index]
    return PrefetchQueue(addresses, queue.length)


@inlined
def queue_part(queue: PrefetchQueue, index: int, parts: int) -> PrefetchQueue:
    """Return one of so many equal parts of a queue."""
    first = quotient(queue.length * index, parts)
    last = quotient(queue.length * (index + 1), parts)
    return PrefetchQueue(queue.addresses + first, last - first)


@inlined
def prefetch_rate(queue: PrefetchQueue, steps: int) -> int:
    """Return the addresses per step, in 16.16 fixed point, at which so many steps drain the queue."""
    rate: int = quotient(queue.length << 16, steps + (steps == 0))
    return rate


@inlined
def prefetch_step(queue: PrefetchQueue, rate: int, step: int) -> None:
    """Issue the prefetches that are due in one step of a loop."""
    for index in range((step * rate) >> 16, ((step + 1) * rate) >> 16):
        prefetch_at(queue.addresses[index])


class PrefetchSchedule(NamedTuple):
    """A queue for a loop too tight for `prefetch_step`, which issues `burst` addresses every `period` iterations."""

    addresses: Integers
    length: int
    period: int
    burst: int


@inlined
def schedule_over(queue: PrefetchQueue, iterations: int) -> PrefetchSchedule:
    """Spread a queue evenly over so many iterations."""
    iterations = maximum(iterations, 1)
    length = maximum(queue.length, 1)
    if iterations >= length:
        return PrefetchSchedule(queue.addresses, queue.length, quotient(iterations, length), 1)
    return PrefetchSchedule(queue.addresses, queue.length, 1, quotient(length + iterations - 1, iterations))


@inlined
def schedule_after(schedule: PrefetchSchedule, issued: int) -> PrefetchSchedule:
    """Return what is left of a schedule once so many of its addresses have been issued."""
    return PrefetchSchedule(schedule.addresses + issued, schedule.length - issued, schedule.period, schedule.burst)


@inlined
def first_countdown(schedule: PrefetchSchedule) -> int:
    """Return the iterations until the first burst. Counting down from -1 never reaches 0."""
    return 1 if schedule.length else -1


@inlined
def prefetch_burst(schedule: PrefetchSchedule, issued: int) -> tuple[int, int]:
    """Issue the next burst. Return how many addresses are issued by now, and the iterations until the next."""
    stop = minimum(issued + schedule.burst, schedule.length)
    while issued < stop:
        prefetch_at(schedule.addresses[issued])
        issued += 1
    return issued, schedule.period if issued < schedule.length else -1
