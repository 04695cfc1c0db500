"""The gradient of the weight: for each tap, the sum of its pairs' outer products."""

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..lang.jit import by_type
from ..lang.memory import aligned, int_scratch, lanes_of, load
from ..lang.staging import primitive
from ..lang.target import vector_bytes
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient, to_bits, trailing_zeros, without_lowest_bit
from ..products.ahead import Integers
from ..products.lists import Tile, put
from ..products.panels import SPARE_ROWS, WORD, Floats, bits_of, in_register, plus_outer_product, zero_tile
from ..routines import Routine, call, routine
from ..runs import fill
from ..runtime.launch import range_kernel
from ..targets import tuning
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


class _Terms(NamedTuple):
    x: Floats
    bits: Integers
    x_starts: Integers
    dy: Floats
    dy_starts: Integers
    number: int


@primitive
def _channels(tile: Tile, first: Pointer) -> tuple[Pointer, ...]:
    return tuple(first + index for index in range(len(tile)))


@cache
def _by_tiles(registers: int) -> Routine:
    height = tuning().tile_rows if registers == tuning().tile_registers else SPARE_ROWS

    def weigh_by_tiles(terms: _Terms, inputs: int, totals: Floats, pitch: int) -> None:
        for channel in range(0, inputs, height):
            tile = zero_tile(totals, height, registers)
            for pair in range(terms.number):
                lines = _channels(tile, in_register(terms.x + channel + terms.x_starts[pair]))
                tile = plus_outer_product(tile, lines, 0, in_register(terms.dy + terms.dy_starts[pair]))
            put(totals + channel * pitch, pitch, tile, True)

    return routine(weigh_by_tiles)


@cache
def _by_bits(registers: int) -> Routine:
    def weigh_by_bits(terms: _Terms, inputs: int, totals: Floats, pitch: int) -> None:
        """A word of pairs has a word of channels each. That square is read by columns."""
        square = int_scratch(WORD)
        for first in range(0, terms.number, WORD):
            x_starts, dy_starts = terms.x_starts + first, terms.dy_starts + first
            for corner in range(0, inputs, WORD):
                channels = minimum(inputs - corner, WORD)
                fill(square, WORD, 0)
                for pair in range(minimum(terms.number - first, WORD)):
                    square[pair] = bits_of(terms.bits, x_starts[pair] + corner, channels)
                for channel in range(channels):
                    tile, word = zero_tile(totals, 1, registers), 0
                    for at in range(0, WORD, lanes_of(square)):
                        word |= to_bits(load(square + at) & (1 << channel) != 0) << at
                    lines = _channels(tile, terms.x + (corner + channel))
                    while word:
                        pair, word = trailing_zeros(word), without_lowest_bit(word)
                        tile = plus_outer_product(tile, lines, x_starts[pair], in_register(terms.dy + dy_starts[pair]))
                    put(totals + (corner + channel) * pitch, pitch, tile, True)

    return routine(weigh_by_bits)


def weighing_loops(skips: bool, dtype: np.dtype[Any], widths: Iterable[int]) -> NDArray[np.int64]:
    """Addresses for strips of these widths, by their registers."""
    table = np.zeros(tuning().skip_registers + 1, np.int64)
    for registers in {width * dtype.itemsize // vector_bytes() for width in widths} - {0}:
        table[registers] = (_by_bits if skips else _by_tiles)(registers).address(element=dtype)
    return table


def _weigh_sorted(x: Sorted, dy: Sorted, run: Run, totals: Pointer, shares: Shares, tables: Pointer) -> None:
    x_starts, dy_starts = tables, tables + shares.rows
    for pair in range(run.number):
        x_starts[pair], dy_starts[pair] = run.sources[pair] * x.pitch, run.targets[pair] * dy.pitch
    for column in range(0, dy.pitch, shares.strip):
        terms = _Terms(aligned(x.values), x.bits, x_starts, aligned(dy.values) + column, dy_starts, run.number)
        loop = shares.loops[quotient(minimum(dy.pitch - column, shares.strip), lanes_of(totals))]
        call(loop, terms, x.channels, totals + column, dy.pitch)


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
