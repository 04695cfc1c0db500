"""Small helpers over a contiguous run of elements."""

from typing import Any

from .lang.jit import inlined
from .lang.memory import lanes_of, load, load_first, splat, store, store_first, stream, to_alignment
from .lang.values import Pointer
from .lang.vector import minimum, multiply_add, sum_of, to_bits, unpredictable


@inlined
def load_upto(source: Pointer, count: int) -> Any:
    return load(source) if count >= lanes_of(source) else load_first(source, count)


@inlined
def store_upto(target: Pointer, value: Any, count: int) -> None:
    if count >= lanes_of(target):
        store(target, value)
    else:
        store_first(target, value, count)


@inlined
def fill(target: Pointer, count: int, value: Any) -> None:
    lanes, vector = lanes_of(target), splat(target, value)
    if count < lanes:
        store_first(target, vector, count)
        return
    for index in range(0, count - lanes, lanes):
        store(target + index, vector)
    store(target + (count - lanes), vector)


@inlined
def unequal_bits(source: Pointer, count: int, value: Any) -> int:
    """Bit i tells whether `source[i] != value`, for the first `count` of at most 64 elements."""
    lanes, word = lanes_of(source), 0
    if count >= 64:
        for index in range(0, 64, lanes):
            word |= to_bits(load(source + index) != value) << index
    else:
        for index in range(0, count, lanes):
            word |= to_bits(load_first(source + index, count - index, value) != value) << index
    return word


@inlined
def lower_bound(values: Pointer, start: int, stop: int, wanted: int) -> int:
    """The first index in [start, stop) whose value is at least `wanted`, or `stop`."""
    while start < stop:
        middle = (start + stop) >> 1
        below = values[middle] < wanted
        start, stop = unpredictable(below, middle + 1, start), unpredictable(below, stop, middle)
    return start


@inlined
def rescale(target: Pointer, count: int, factor: Any) -> None:
    for at in range(0, count, lanes_of(target)):
        store_upto(target + at, load_upto(target + at, count - at) * factor, count - at)


@inlined
def dot(left: Pointer, right: Pointer, count: int) -> Any:
    sums = splat(left, 0)
    for at in range(0, count, lanes_of(left)):
        sums = multiply_add(load_upto(left + at, count - at), load_upto(right + at, count - at), sums)
    return sum_of(sums)


@inlined
def copy(target: Pointer, source: Pointer, count: int) -> None:
    for at in range(0, count, lanes_of(target)):
        store_upto(target + at, load_upto(source + at, count - at), count - at)


@inlined
def aligned_middle(target: Pointer, first: int, last: int) -> tuple[int, int]:
    """The part of [first, last) that aligned pairs of registers cover. Less than a pair is left at each end."""
    lanes = lanes_of(target, 2)
    start = minimum(first + (to_alignment(target + first) & (lanes - 1)), last)
    return start, last - ((last - start) & (lanes - 1))


@inlined
def stream_copy(target: Pointer, source: Pointer, count: int) -> None:
    start, stop = aligned_middle(target, 0, count)
    for at in range(start, stop, lanes_of(target, 2)):
        stream(target + at, load(source + at, 2))
    for at, size in ((0, start), (stop, count - stop)):
        for index in range(at, at + size):  # on AMD, masked stores that span streamed lines double the time
            target[index] = source[index]
