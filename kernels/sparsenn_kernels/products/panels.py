"""The inner loops of `sums += left @ panel`, dense or with each row skipping its own zeros.

The panel is a packed (kc, nr) piece of the right operand that stays in the L1 cache while all the rows stream past it.
The left operand's rows start wherever a table says, and its depth is a list of contiguous segments, so the rows can
be the overlapping windows of a convolution. Each row's sum starts from zero, so long sums are added up in blocks.

There is a routine for each width, dense and skipping, which is compiled when a plan first needs it.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..lang.jit import helper, inlined
from ..lang.memory import CACHE_LINE, lanes_of, load, prefetch, store
from ..lang.staging import primitive
from ..lang.target import vector_bytes
from ..lang.values import I64, INT64, Pointer, Vector, as_vector, call_intrinsic
from ..lang.vector import minimum, quotient, reinterpret, select, trailing_zeros, without_lowest_bit
from ..routines import Routine, call, routine
from ..runs import unequal_bits
from ..targets import tuning
from .prefetch import PrefetchQueue, prefetch_rate, prefetch_step
from .register_tile import (
    SPARE_ROWS,
    Floats,
    Integers,
    RegisterTile,
    RowSums,
    in_register,
    load_row,
    plus_outer_product,
    plus_scaled_row,
    row_pointers,
    zero_row,
    zero_tile,
)

WORD = 64  # the bits of a nonzero mask, and so the longest segment whose zeros can be skipped
_SPARSEST_PAIRS = 0.28  # below this density, two rows share too few nonzeros to repay a third mispredicted branch


class LeftOperand(NamedTuple):
    values: Floats
    bits: Integers  # a bit for each of `values`, set where it is nonzero. Only skipping reads them
    starts: Integers  # where each row begins in `values`
    sum_starts: Integers  # and in the sums
    rows: int


class Segments(NamedTuple):
    """The contiguous runs that make up a stretch of a row's depth."""

    table: Integers  # pairs (offset in the row, length)
    number: int


@inlined
def segment_offset(segments: Segments, index: int) -> int:
    offset: int = segments.table[2 * index]
    return offset


@inlined
def segment_length(segments: Segments, index: int) -> int:
    length: int = segments.table[2 * index + 1]
    return length


@inlined
def cut_into_segments(table: Pointer, skips: bool, offset: int, length: int) -> Segments:
    """Describe one contiguous run of the depth in `table`: whole, or for skipping, in words."""
    step = WORD if skips else length
    count = 0
    for at in range(0, length, step):
        table[2 * count] = offset + at
        table[2 * count + 1] = minimum(length - at, step)
        count += 1
    return Segments(table, count)


@inlined
def pad_row_tables(starts: Pointer, sum_starts: Pointer, rows: int, unused_sums: int) -> None:
    """Append the spare rows, which read the first row and add to sums that nobody reads."""
    for row in range(rows, rows + SPARE_ROWS):
        starts[row] = starts[0]
        sum_starts[row] = unused_sums


@helper
def mark_nonzeros(bits: Pointer, values: Pointer, count: int) -> None:
    """Set one bit for each of `count` values, to whether it is nonzero."""
    for at in range(0, count, WORD):
        bits[at >> 6] = unequal_bits(values + at, count - at, 0)


@inlined
def padded_width(like: Pointer, skips: bool, columns: int) -> int:
    """Round a panel's width up to whole registers, or for skipping to pairs of them."""
    unit = lanes_of(like, 2) if skips else lanes_of(like)
    return (columns + unit - 1) & -unit


@primitive
def _accumulate_row(target: Pointer, sums: RowSums) -> None:
    row = in_register(target)
    for index, total in enumerate(sums):
        at = row + index * lanes_of(target)
        store(at, load(at) + total)


@primitive
def _accumulate_rows(target: Pointer, starts: Pointer, tile: RegisterTile) -> None:
    for index, sums in enumerate(tile):
        _accumulate_row(target + starts[index], sums)


@cache
def _dense_loop(registers: int, mr: int) -> Routine:
    is_unrolled = tuning().is_depth_unrolled

    def multiply_by_tiles(
        left: LeftOperand, depth: Segments, panel: Floats, sums: Floats, queue: PrefetchQueue
    ) -> None:
        nr = registers * lanes_of(panel)
        tiles = quotient(left.rows + mr - 1, mr)
        rate = prefetch_rate(queue, tiles)
        for number in range(tiles):
            prefetch_step(queue, rate, number)
            tile = zero_tile(panel, mr, registers)
            weights = panel
            for segment in range(depth.number):
                rows = row_pointers(tile, left.values + segment_offset(depth, segment), left.starts + number * mr)
                length = segment_length(depth, segment)
                unrolled = length & -2 if is_unrolled else 0
                for at in range(0, unrolled, 2):
                    tile = plus_outer_product(tile, rows, at, weights)
                    tile = plus_outer_product(tile, rows, at + 1, weights + nr)
                    weights = in_register(weights + 2 * nr)
                for at in range(unrolled, length):
                    tile = plus_outer_product(tile, rows, at, weights)
                    weights = in_register(weights + nr)
            _accumulate_rows(sums, left.sum_starts + number * mr, tile)

    return routine(multiply_by_tiles)


@primitive
def bits_of(bits: Pointer, position: Any, count: Any) -> Any:
    """Return `count` bits, from 1 to 64, that start at any position."""
    words = [bits[(position >> 6) + 1].ir, bits[position >> 6].ir, as_vector(position, INT64, None).ir]
    lowest = reinterpret(as_vector(-1, INT64, None), "u") >> (WORD - count)
    return Vector(call_intrinsic("llvm.fshr.i64", I64, words), INT64, None) & lowest


@primitive
def _plus_lowest_bit(sums: RowSums, mask: int, values: Pointer, weights: Pointer) -> RowSums:
    """Return the sums, plus the product for the input that the mask's lowest bit names."""
    at = trailing_zeros(mask)
    value = values[at]
    row = in_register(weights + at * (len(sums) * lanes_of(weights)))
    return plus_scaled_row(sums, value, load_row(sums, row))


@primitive
def _both_plus_lowest_bit(pair: RegisterTile, mask: int, rows: tuple[Pointer, Pointer], weights: Pointer) -> Any:
    """Return `_plus_lowest_bit` for two rows, which share the loads of the weights."""
    at = trailing_zeros(mask)
    return plus_outer_product(pair, rows, at, in_register(weights + at * (len(pair[0]) * lanes_of(weights))))


@primitive
def _prefetch_word(values: Pointer) -> None:
    line = in_register(values)
    for at in range(0, WORD, CACHE_LINE // values.dtype.itemsize):
        prefetch(line + at)


@inlined
def _read_segment(left: LeftOperand, depth: Segments, row: int, segment: int) -> tuple[int, Pointer]:
    """Return a segment's nonzero mask, which is empty for a spare row, and its values, which it prefetches.

    The end of a mask is a mispredicted branch. The loops read each segment one iteration early, to restart sooner.
    """
    start = left.starts[row] + segment_offset(depth, segment)
    _prefetch_word(left.values + start)
    mask = bits_of(left.bits, start, segment_length(depth, segment))
    return select(row < left.rows, mask, 0), left.values + start


@cache
def _row_skipping_loop(registers: int, is_one_word: bool) -> Routine:
    def multiply_by_bits(left: LeftOperand, depth: Segments, panel: Floats, sums: Floats, queue: PrefetchQueue) -> None:
        if left.rows == 0:
            return
        nr = registers * lanes_of(panel)
        rate = prefetch_rate(queue, (left.rows + 1) >> 1)
        segments = 1 if is_one_word else depth.number
        upcoming = _read_segment(left, depth, 0, 0)
        for row in range(left.rows):
            if row & 1 == 0:
                prefetch_step(queue, rate, row >> 1)
            total = zero_row(panel, registers)
            weights = panel
            any_nonzero = 0
            for segment in range(segments):
                mask, values = upcoming
                next_row, next_segment = (row, segment + 1) if segment + 1 < segments else (row + 1, 0)
                upcoming = _read_segment(left, depth, next_row, next_segment)
                any_nonzero |= mask
                while mask:
                    total = _plus_lowest_bit(total, mask, values, weights)
                    mask = without_lowest_bit(mask)
                weights += segment_length(depth, segment) * nr
            if any_nonzero:
                _accumulate_row(sums + left.sum_starts[row], total)

    return routine(multiply_by_bits)


@cache
def _pair_skipping_loop(registers: int, is_one_word: bool) -> Routine:
    """Skip for two rows at a time. Loads limit the loop, and where both rows are nonzero they share the weights'."""
    is_narrow = registers <= 4  # one row has too few sums to hide an addition's latency

    def multiply_by_pairs_of_bits(
        left: LeftOperand, depth: Segments, panel: Floats, sums: Floats, queue: PrefetchQueue
    ) -> None:
        if left.rows == 0:
            return
        nr = registers * lanes_of(panel)
        rate = prefetch_rate(queue, (left.rows + 1) >> 1)
        segments = 1 if is_one_word else depth.number
        upcoming_upper = _read_segment(left, depth, 0, 0)
        upcoming_lower = _read_segment(left, depth, 1, 0)
        for row in range(0, left.rows, 2):
            prefetch_step(queue, rate, row >> 1)
            upper = zero_row(panel, registers)
            lower = zero_row(panel, registers)
            weights = panel
            any_nonzero = 0
            for segment in range(segments):
                upper_mask, upper_values = upcoming_upper
                lower_mask, lower_values = upcoming_lower
                next_row, next_segment = (row, segment + 1) if segment + 1 < segments else (row + 2, 0)
                upcoming_upper = _read_segment(left, depth, next_row, next_segment)
                upcoming_lower = _read_segment(left, depth, next_row + 1, next_segment)
                any_nonzero |= upper_mask | lower_mask

                shared = upper_mask & lower_mask
                upper_mask ^= shared
                lower_mask ^= shared
                while shared:
                    upper, lower = _both_plus_lowest_bit((upper, lower), shared, (upper_values, lower_values), weights)
                    shared = without_lowest_bit(shared)
                while is_narrow and upper_mask != 0 and lower_mask != 0:
                    upper = _plus_lowest_bit(upper, upper_mask, upper_values, weights)
                    upper_mask = without_lowest_bit(upper_mask)
                    lower = _plus_lowest_bit(lower, lower_mask, lower_values, weights)
                    lower_mask = without_lowest_bit(lower_mask)
                while upper_mask:
                    upper = _plus_lowest_bit(upper, upper_mask, upper_values, weights)
                    upper_mask = without_lowest_bit(upper_mask)
                while lower_mask:
                    lower = _plus_lowest_bit(lower, lower_mask, lower_values, weights)
                    lower_mask = without_lowest_bit(lower_mask)
                weights += segment_length(depth, segment) * nr
            if any_nonzero:
                _accumulate_row(sums + left.sum_starts[row], upper)
                _accumulate_row(sums + left.sum_starts[row + 1], lower)

    return routine(multiply_by_pairs_of_bits)


def dense_tile_rows(registers: int) -> int:
    """Return mr for a dense register tile of this width. A narrow one has registers left for more rows."""
    return tuning().tile_rows if registers == tuning().tile_registers else SPARE_ROWS


def register_counts(widths: Iterable[int], dtype: np.dtype[Any]) -> set[int]:
    """Return the distinct numbers of registers that panels of these widths take."""
    return {width * dtype.itemsize // vector_bytes() for width in widths} - {0}


def panel_loops(
    dtype: np.dtype[Any], widths: Iterable[int], *, skips: bool, is_one_word: bool, density: float
) -> NDArray[np.int64]:
    """Return the routines that `multiply_panel` takes for panels of these widths, indexed by their registers.

    `is_one_word` promises that each panel's depth is a single segment.
    """
    counts = register_counts(widths, dtype)
    table = np.zeros(max(counts, default=0) + 1, np.int64)
    for registers in counts:
        if not skips:
            loop = _dense_loop(registers, dense_tile_rows(registers))
        elif 2 * registers + 3 <= tuning().registers and density >= _SPARSEST_PAIRS:
            loop = _pair_skipping_loop(registers, is_one_word)
        else:
            loop = _row_skipping_loop(registers, is_one_word)
        table[registers] = loop.address(element=dtype)
    return table


@inlined
def multiply_panel(
    loops: Pointer, left: LeftOperand, depth: Segments, panel: Pointer, width: int, sums: Pointer, queue: PrefetchQueue
) -> None:
    """Add `left @ panel` to `sums`, and drain the prefetch queue meanwhile."""
    call(loops[quotient(width, lanes_of(panel))], left, depth, panel, sums, queue)
