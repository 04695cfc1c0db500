"""A neighbour map as the products read it, and the features that they read.

Features are first copied into the sites' sorted order, in which a site's neighbours lie near it. That copy is the
size of the features, however many pairs there are.
"""

from typing import Any, NamedTuple

from ..csr import Csr
from ..lang.jit import inlined
from ..lang.memory import CACHE_LINE, aligned, lanes_of, prefetch
from ..lang.values import Pointer
from ..lang.vector import minimum
from ..products.panels import WORD, mark_nonzeros
from ..products.strided import copy_run
from ..runs import fill, lower_bound
from ..runtime.launch import range_kernel

_ROWS_AHEAD = 16


class Pairs(NamedTuple):
    """Each tap lists the sites that it joins, by their ranks in sorted order. Both of its lists ascend."""

    ranks: Any
    lists: Any  # (taps, 3): where its sources and its targets start in `ranks`, and how many they are
    taps: int
    targets: int


class Sorted(NamedTuple):
    """Dense features by rank, from the next cache line on. A row is padded with zeros."""

    values: Any
    bits: Any  # set for each nonzero, if those are to be skipped
    pitch: int
    channels: int
    skips: bool


class Entries(NamedTuple):
    """Sparse features, where they lie."""

    matrix: Csr
    rows: Any  # by rank


class Run(NamedTuple):
    """One tap's pairs within a tile of targets."""

    sources: Any
    targets: Any
    number: int


@inlined
def run_of(pairs: Pairs, tap: int, first: int, last: int, cursors: Pointer, follows: bool) -> Run:
    """Of the targets in [first, last). `cursors` remember where the last tile ended, for a tile that `follows` it."""
    own = pairs.lists + 3 * tap
    sources, targets = pairs.ranks + own[0], pairs.ranks + own[1]
    start = cursors[tap] if follows else lower_bound(targets, 0, own[2], first)
    cursors[tap] = stop = lower_bound(targets, start, minimum(start + last - first, own[2]), last)
    return Run(sources + start, targets + start, stop - start)


@range_kernel
def sort_rows(x: Pointer, rows: Pointer, count: int, into: Sorted, first: int, last: int) -> None:
    """The range is of blocks of `WORD` rows, whose bits are whole words."""
    channels, pitch, values = into.channels, into.pitch, aligned(into.values)
    for block in range(first, last):
        start, stop = block * WORD, minimum((block + 1) * WORD, count)
        for rank in range(start, stop):
            coming = x + rows[minimum(rank + _ROWS_AHEAD, count - 1)] * channels
            for at in range(0, channels, CACHE_LINE // 4):
                prefetch(coming + at)
            prefetch(coming + (channels - 1))
            if pitch > channels:
                fill(values + ((rank + 1) * pitch - lanes_of(x)), lanes_of(x), 0)
            copy_run(values + rank * pitch, x + rows[rank] * channels, channels)
        if into.skips:
            mark_nonzeros(into.bits + block * pitch, values + start * pitch, (stop - start) * pitch)
