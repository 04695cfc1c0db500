"""`totals += left.T @ right`, as a sum of outer products of rows that are read where they lie.

A weight's gradient is such a sum, and so needs no transposing. `totals` has `SPARE_ROWS` rows to spare.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..lang.memory import int_scratch, lanes_of, load
from ..lang.staging import primitive
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient, to_bits, trailing_zeros, without_lowest_bit
from ..routines import Routine, routine
from ..runs import fill
from ..targets import tuning
from .panels import WORD, bits_of, dense_tile_rows, register_counts
from .prefetch import PrefetchQueue, prefetch_rate, prefetch_step
from .register_tile import Floats, Integers, RegisterTile, accumulate_tile, in_register, plus_outer_product, zero_tile


class Terms(NamedTuple):
    """Pairs of a run of `left` and one of `right`. A dense loop reads up to `SPARE_ROWS` cells past the left one."""

    left: Floats
    bits: Integers  # of `left`, for skipping
    left_starts: Integers
    right: Floats
    right_starts: Integers
    number: int


@primitive
def _channels(tile: RegisterTile, first: Pointer) -> tuple[Pointer, ...]:
    return tuple(first + index for index in range(len(tile)))


@cache
def _by_tiles(registers: int) -> Routine:
    height = dense_tile_rows(registers)

    def weigh_by_tiles(terms: Terms, rows: int, totals: Floats, pitch: int, queue: PrefetchQueue) -> None:
        rate = prefetch_rate(queue, quotient(rows + height - 1, height))
        for channel in range(0, rows, height):
            tile = zero_tile(totals, height, registers)
            prefetch_step(queue, rate, quotient(channel, height))
            for pair in range(terms.number):
                lines = _channels(tile, in_register(terms.left + channel + terms.left_starts[pair]))
                tile = plus_outer_product(tile, lines, 0, in_register(terms.right + terms.right_starts[pair]))
            accumulate_tile(totals + channel * pitch, pitch, tile)

    return routine(weigh_by_tiles)


@cache
def _by_bits(registers: int) -> Routine:
    def weigh_by_bits(terms: Terms, rows: int, totals: Floats, pitch: int, queue: PrefetchQueue) -> None:
        """Skip the zeros of `left`. Its masks are transposed, 64 pairs by 64 channels, to list each channel's pairs."""
        square = int_scratch(WORD)
        for first in range(0, terms.number, WORD):
            left_starts = terms.left_starts + first
            right_starts = terms.right_starts + first
            for corner in range(0, rows, WORD):
                channels = minimum(rows - corner, WORD)
                fill(square, WORD, 0)
                for pair in range(minimum(terms.number - first, WORD)):
                    square[pair] = bits_of(terms.bits, left_starts[pair] + corner, channels)
                for channel in range(channels):
                    tile = zero_tile(totals, 1, registers)
                    word = 0
                    for at in range(0, WORD, lanes_of(square)):
                        word |= to_bits(load(square + at) & (1 << channel) != 0) << at
                    lines = _channels(tile, terms.left + (corner + channel))
                    while word:
                        pair = trailing_zeros(word)
                        word = without_lowest_bit(word)
                        tile = plus_outer_product(
                            tile, lines, left_starts[pair], in_register(terms.right + right_starts[pair])
                        )
                    accumulate_tile(totals + (corner + channel) * pitch, pitch, tile)

    return routine(weigh_by_bits)


def outer_loops(dtype: np.dtype[Any], widths: Iterable[int], *, skips: bool) -> NDArray[np.int64]:
    """Return the routines for strips of these widths, indexed by their registers."""
    table = np.zeros(tuning().skip_registers + 1, np.int64)
    for registers in register_counts(widths, dtype):
        table[registers] = (_by_bits if skips else _by_tiles)(registers).address(element=dtype)
    return table
