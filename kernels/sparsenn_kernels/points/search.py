"""Finds a submanifold map's pairs by walking the sorted sites, so that no coordinates are slow, as some are for a hash.

A tap moves every site alike, and so keeps their order: its cursor only goes forward.
"""

from typing import Any, NamedTuple

from ..lang.jit import helper, inlined
from ..lang.memory import lanes_of, load
from ..lang.staging import primitive
from ..lang.values import Pointer
from ..lang.vector import count_bits, minimum, quotient, to_bits, unpredictable
from ..runtime.launch import range_kernel

CHUNK, SPARE_SITES = 1024, 8
BIAS = 1 << 31  # makes a word's low half unsigned


class Sites(NamedTuple):
    """In sorted order. After them come `SPARE_SITES` words of the largest int64."""

    high: Any  # the sample and the depth, as one word
    low: Any  # the height and the width
    number: int


@primitive
def _moved(word: Any, first: Any, second: Any) -> Any:
    """It wraps, so it is right whenever both halves end up in range."""
    return word + (first << 32) + second


@inlined
def _is_int32(first: int, second: int, third: int) -> bool:
    return ((first + BIAS) | (second + BIAS) | (third + BIAS)) >> 32 == 0


@helper
def _bisect(sites: Sites, high: int, low: int) -> int:
    start, stop = 0, sites.number
    while start < stop:
        middle = (start + stop) >> 1
        if sites.high[middle] < high or (sites.high[middle] == high and sites.low[middle] < low):
            start = middle + 1
        else:
            stop = middle
    return start


@inlined
def _advance(sites: Sites, cursor: int, high: int, low: int) -> int:
    """To the first site that isn't before this one. A vector at a time, since a step of one would be mispredicted."""
    passed = lanes_of(sites.high)
    while passed == lanes_of(sites.high):
        highs = load(sites.high + cursor)
        passed = count_bits(to_bits((highs < high) | ((highs == high) & (load(sites.low + cursor) < low))))
        cursor += passed
    return cursor


class Found(NamedTuple):
    neighbors: Any  # (sites, taps): a rank, or -1
    edges: Any  # (taps, chunks): each one's count of pairs; and for `list_pairs`, where it starts. One more follows
    taps: int


@range_kernel
def find_neighbors(sites: Sites, shifts: Pointer, reach: int, found: Found, work: Any, first: int, last: int) -> None:
    """The range is of chunks. `shifts` is (taps, 3), and none is over `reach`. `work` has 4 cells a tap."""
    taps, chunks = found.taps, quotient(sites.number + CHUNK - 1, CHUNK)
    cursors, counts, high_shifts, low_shifts = work, work + taps, work + 2 * taps, work + 3 * taps
    for chunk in range(first, last):
        for tap in range(taps):
            cursors[tap], counts[tap] = -1, 0
            high_shifts[tap], low_shifts[tap] = shifts[3 * tap], _moved(0, shifts[3 * tap + 1], shifts[3 * tap + 2])
        for rank in range(chunk * CHUNK, minimum((chunk + 1) * CHUNK, sites.number)):
            own_high, own_low, neighbors = sites.high[rank], sites.low[rank], found.neighbors + rank * taps
            layer, line, column = (own_high & 0xFFFFFFFF) - BIAS, own_low >> 32, (own_low & 0xFFFFFFFF) - BIAS
            is_inside = (abs(layer) | abs(line) | abs(column)) + reach < BIAS
            cursor, high, low, is_pair = -1, 0, 0, False
            for tap in range(taps):
                shift = shifts + 3 * tap
                if not (is_inside or _is_int32(layer + shift[0], line + shift[1], column + shift[2])):
                    neighbors[tap], cursor = -1, -1
                    continue
                last_high, last_low = high, low
                high, low = _moved(own_high, 0, high_shifts[tap]), _moved(own_low, 0, low_shifts[tap])
                if cursor >= 0 and high == last_high and low - 1 == last_low:  # the next cell needs no search
                    cursor += is_pair
                else:
                    cursor = cursors[tap] if cursors[tap] >= 0 else _bisect(sites, high, low)
                    cursors[tap] = cursor = _advance(sites, cursor, high, low)
                is_pair = (sites.high[cursor] == high) & (sites.low[cursor] == low) & (cursor < sites.number)
                neighbors[tap] = unpredictable(is_pair, cursor, -1)
                counts[tap] += is_pair
        for tap in range(taps):
            found.edges[tap * chunks + chunk] = counts[tap]


@range_kernel
def list_pairs(found: Found, chunks: int, sources: Pointer, targets: Pointer, first: int, last: int) -> None:
    """The range is of chunks."""
    for chunk in range(first, last):
        for tap in range(found.taps):
            place, end, rank = found.edges[tap * chunks + chunk], found.edges[tap * chunks + chunk + 1], chunk * CHUNK
            while place < end:  # each is written whether or not it is a pair, to spare a branch
                neighbor = found.neighbors[rank * found.taps + tap]
                sources[place], targets[place] = neighbor, rank
                place, rank = place + (neighbor >= 0), rank + 1
