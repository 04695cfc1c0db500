"""The gradient of the weight: for each tap, the sum of its pairs' outer products."""

from typing import Any, NamedTuple

from ..lang.jit import by_type
from ..lang.memory import aligned, lanes_of
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient
from ..products.outer import Terms
from ..products.prefetch import PrefetchQueue
from ..routines import call
from ..runtime.launch import range_kernel
from .forward import add_scaled
from .pairs import Entries, Pairs, Run, Sorted, run_of


class Shares(NamedTuple):
    """A job is one part of the tiles, which has totals of its own, and a band of the taps."""

    rows: int  # in a tile
    parts: int
    bands: int
    strip: int  # the outputs of a register tile
    tap_cells: int  # a tap's totals: (inputs + SPARE_ROWS, the pitch of `dy`)
    loops: Any


def _weigh_sorted(x: Sorted, dy: Sorted, run: Run, totals: Pointer, shares: Shares, tables: Pointer) -> None:
    x_starts, dy_starts = tables, tables + shares.rows
    for pair in range(run.number):
        x_starts[pair], dy_starts[pair] = run.sources[pair] * x.pitch, run.targets[pair] * dy.pitch
    for column in range(0, dy.pitch, shares.strip):
        terms = Terms(aligned(x.values), x.bits, x_starts, aligned(dy.values) + column, dy_starts, run.number)
        loop = shares.loops[quotient(minimum(dy.pitch - column, shares.strip), lanes_of(totals))]
        call(loop, terms, x.channels, totals + column, dy.pitch, PrefetchQueue(tables, 0))


def _weigh_entries(source: Entries, dy: Sorted, run: Run, totals: Pointer, shares: Shares, tables: Pointer) -> None:
    x = source.matrix
    for pair in range(run.number):
        row, upstream = source.rows[run.sources[pair]], aligned(dy.values) + run.targets[pair] * dy.pitch
        for entry in range(x.indptr[row], x.indptr[row + 1]):
            add_scaled(totals + x.indices[entry] * dy.pitch, x.data[entry], upstream, dy.pitch)


_weigh = by_type(0, {Sorted: _weigh_sorted, Entries: _weigh_entries})


@range_kernel
def weigh_neighbors(
    pairs: Pairs, x: Any, dy: Sorted, totals: Pointer, shares: Shares, tables: Any, first: int, last: int
) -> None:
    """The range is of (part, band). `totals` is zeros, (parts, taps, tap_cells). `tables` has 2 * rows + taps cells."""
    tiles, cursors = quotient(pairs.targets + shares.rows - 1, shares.rows), tables + 2 * shares.rows
    for job in range(first, last):
        part = quotient(job, shares.bands)
        first_tile = quotient(tiles * part, shares.parts)
        for tile in range(first_tile, quotient(tiles * (part + 1), shares.parts)):
            for tap in range(job - part * shares.bands, pairs.taps, shares.bands):
                run = run_of(pairs, tap, tile * shares.rows, (tile + 1) * shares.rows, cursors, tile > first_tile)
                if run.number:
                    _weigh(x, dy, run, totals + (part * pairs.taps + tap) * shares.tap_cells, shares, tables)
