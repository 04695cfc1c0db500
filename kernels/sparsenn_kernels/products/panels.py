"""The inner loops of every dense-storage product: `sums += left @ panel`.

The panel is a packed (depth, width) piece of the right operand that stays in the first-level cache. The left operand
is a staged block. Its rows start wherever a table says, and its depth is a list of contiguous segments, so the rows can
be the overlapping windows of a convolution. Each row's sum starts from zero, so long sums are added up in blocks.

There is a routine for each width, dense and skipping, which is compiled when a plan first needs it.
"""

from collections.abc import Iterable
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from ..lang.jit import helper, inlined
from ..lang.memory import CACHE_LINE, lanes_of, load, prefetch, splat, store
from ..lang.staging import primitive
from ..lang.target import vector_bytes
from ..lang.values import I64, INT64, Pointer, Vector, as_vector, call_intrinsic, emit
from ..lang.vector import minimum, multiply_add, quotient, reinterpret, select, trailing_zeros, without_lowest_bit
from ..routines import Routine, call, routine
from ..runs import unequal_bits
from ..targets import tuning
from .ahead import Ahead, Integers, fetch, pace

SPARE_ROWS = 8  # a register tile may run this far past the last row
WORD = 64  # the longest segment whose zeros can be skipped
_SPARSEST_PAIRS = 0.28  # below this density, two rows share too few nonzeros to repay a third mispredicted branch
Floats = Annotated[Any, "element"]
Sums = tuple[Vector, ...]  # one row's, a register each


class Left(NamedTuple):
    values: Floats
    bits: Integers  # a bit for each of `values`, set where it is nonzero. Only skipping reads them
    starts: Integers  # where each row begins in `values`
    sum_starts: Integers  # and in the sums
    rows: int


class Depth(NamedTuple):
    segments: Integers  # pairs (offset in a row, length)
    number: int


@inlined
def end_rows(starts: Pointer, sum_starts: Pointer, rows: int, dump: int) -> None:
    """The spare rows read the first, and add to sums that nobody reads."""
    for row in range(rows, rows + SPARE_ROWS):
        starts[row], sum_starts[row] = starts[0], dump


@helper
def mark_nonzeros(bits: Pointer, values: Pointer, count: int) -> None:
    for at in range(0, count, WORD):
        bits[at >> 6] = unequal_bits(values + at, count - at, 0)


@inlined
def padded_width(like: Pointer, skips: bool, columns: int) -> int:
    unit = lanes_of(like, 2) if skips else lanes_of(like)
    return (columns + unit - 1) & -unit


@inlined
def cut_into_segments(segments: Pointer, skips: bool, offset: int, length: int) -> Depth:
    """One contiguous run of the depth."""
    count, step = 0, WORD if skips else length
    for at in range(0, length, step):
        segments[2 * count], segments[2 * count + 1] = offset + at, minimum(length - at, step)
        count += 1
    return Depth(segments, count)


@primitive
def in_register(pointer: Pointer) -> Pointer:
    """Hides how an address was made. LLVM would fold its index into each load, which costs Intel an extra micro-op."""
    same = ir.FunctionType(pointer.address.type, [pointer.address.type])
    return pointer.moved_to(emit.builder.asm(same, "", "=r,0", [pointer.address], False))


@primitive
def _zeros(like: Pointer, registers: int) -> Sums:
    return (splat(like, 0),) * registers


@primitive
def zero_tile(like: Pointer, rows: int, registers: int) -> tuple[Sums, ...]:
    return (_zeros(like, registers),) * rows


def _panel_row(like: Sums, row: Pointer) -> list[Vector]:
    return [load(row + index * lanes_of(row)) for index in range(len(like))]


def _plus(sums: Sums, value: Any, row: list[Vector]) -> Sums:
    return tuple(multiply_add(value, weights, total) for weights, total in zip(row, sums, strict=True))


@primitive
def plus_outer_product(tile: tuple[Sums, ...], lines: tuple[Pointer, ...], at: int, row: Pointer) -> tuple[Sums, ...]:
    weights = _panel_row(tile[0], row)
    return tuple(_plus(sums, line[at], weights) for sums, line in zip(tile, lines, strict=True))


@primitive
def row_pointers(tile: tuple[Sums, ...], values: Pointer, starts: Pointer) -> tuple[Pointer, ...]:
    return tuple(in_register(values + starts[index]) for index in range(len(tile)))


@primitive
def _add_to(target: Pointer, sums: Sums) -> None:
    row = in_register(target)
    for index, total in enumerate(sums):
        at = row + index * lanes_of(target)
        store(at, load(at) + total)


@primitive
def _add_tile(target: Pointer, starts: Pointer, tile: tuple[Sums, ...]) -> None:
    for index, sums in enumerate(tile):
        _add_to(target + starts[index], sums)


@cache
def _by_tiles(registers: int, height: int) -> Routine:
    is_unrolled = tuning().is_depth_unrolled

    def multiply_by_tiles(left: Left, depth: Depth, panel: Floats, sums: Floats, ahead: Ahead) -> None:
        width, tiles = registers * lanes_of(panel), quotient(left.rows + height - 1, height)
        rate = pace(ahead, tiles)
        for number in range(tiles):
            fetch(ahead, rate, number)
            tile, row = zero_tile(panel, height, registers), panel
            for segment in range(depth.number):
                lines = row_pointers(tile, left.values + depth.segments[2 * segment], left.starts + number * height)
                length = depth.segments[2 * segment + 1]
                paired = length & -2 if is_unrolled else 0
                for at in range(0, paired, 2):
                    tile = plus_outer_product(plus_outer_product(tile, lines, at, row), lines, at + 1, row + width)
                    row = in_register(row + 2 * width)
                for at in range(paired, length):
                    tile, row = plus_outer_product(tile, lines, at, row), in_register(row + width)
            _add_tile(sums, left.sum_starts + number * height, tile)

    return routine(multiply_by_tiles)


@primitive
def bits_of(bits: Pointer, position: Any, count: Any) -> Any:
    """From 1 to 64 bits, from any position on."""
    words = [bits[(position >> 6) + 1].ir, bits[position >> 6].ir, as_vector(position, INT64, None).ir]
    lowest = reinterpret(as_vector(-1, INT64, None), "u") >> (WORD - count)
    return Vector(call_intrinsic("llvm.fshr.i64", I64, words), INT64, None) & lowest


@primitive
def _plus_lowest_bit(sums: Sums, word: int, values: Pointer, rows: Pointer) -> Sums:
    at = trailing_zeros(word)
    return _plus(sums, values[at], _panel_row(sums, in_register(rows + at * (len(sums) * lanes_of(rows)))))


@primitive
def _both_plus_lowest_bit(pair: tuple[Sums, Sums], word: int, lines: tuple[Pointer, Pointer], rows: Pointer) -> Any:
    at = trailing_zeros(word)
    return plus_outer_product(pair, lines, at, in_register(rows + at * (len(pair[0]) * lanes_of(rows))))


@primitive
def _prefetch_word(values: Pointer) -> None:
    line = in_register(values)
    for at in range(0, WORD, CACHE_LINE // values.dtype.itemsize):
        prefetch(line + at)


@inlined
def _word_of(left: Left, depth: Depth, row: int, segment: int) -> tuple[int, Pointer]:
    """A segment's bits, of which a spare row has none, and its values, on their way to the cache.

    A word's end is a mispredicted branch. So the loops ask for each word one turn early, and restart sooner.
    """
    start = left.starts[row] + depth.segments[2 * segment]
    _prefetch_word(left.values + start)
    word = bits_of(left.bits, start, depth.segments[2 * segment + 1])
    return select(row < left.rows, word, 0), left.values + start


@cache
def _by_bits(registers: int, is_one_word: bool) -> Routine:
    def multiply_by_bits(left: Left, depth: Depth, panel: Floats, sums: Floats, ahead: Ahead) -> None:
        if left.rows == 0:
            return
        width, rate = registers * lanes_of(panel), pace(ahead, (left.rows + 1) >> 1)
        segments, coming = 1 if is_one_word else depth.number, _word_of(left, depth, 0, 0)
        for row in range(left.rows):
            if row & 1 == 0:
                fetch(ahead, rate, row >> 1)
            total, rows, seen = _zeros(panel, registers), panel, 0
            for segment in range(segments):
                word, values = coming
                next_row, next_segment = (row, segment + 1) if segment + 1 < segments else (row + 1, 0)
                coming = _word_of(left, depth, next_row, next_segment)
                seen |= word
                while word:
                    total, word = _plus_lowest_bit(total, word, values, rows), without_lowest_bit(word)
                rows += depth.segments[2 * segment + 1] * width
            if seen:
                _add_to(sums + left.sum_starts[row], total)

    return routine(multiply_by_bits)


@cache
def _by_pairs_of_bits(registers: int, is_one_word: bool) -> Routine:
    """Two rows at a time. Loads limit the loop, and where both rows are nonzero they share those of the panel."""
    is_narrow = registers <= 4  # one row has too few sums to hide an addition's latency

    def multiply_by_pairs_of_bits(left: Left, depth: Depth, panel: Floats, sums: Floats, ahead: Ahead) -> None:
        if left.rows == 0:
            return
        width, rate = registers * lanes_of(panel), pace(ahead, (left.rows + 1) >> 1)
        segments = 1 if is_one_word else depth.number
        coming = _word_of(left, depth, 0, 0), _word_of(left, depth, 1, 0)
        for row in range(0, left.rows, 2):
            fetch(ahead, rate, row >> 1)
            upper, lower, rows, seen = _zeros(panel, registers), _zeros(panel, registers), panel, 0
            for segment in range(segments):
                (first, above), (second, below) = coming
                next_row, next_segment = (row, segment + 1) if segment + 1 < segments else (row + 2, 0)
                coming = (
                    _word_of(left, depth, next_row, next_segment),
                    _word_of(left, depth, next_row + 1, next_segment),
                )
                seen |= first | second
                shared = first & second
                first, second = first ^ shared, second ^ shared
                while shared:
                    upper, lower = _both_plus_lowest_bit((upper, lower), shared, (above, below), rows)
                    shared = without_lowest_bit(shared)
                while is_narrow and first != 0 and second != 0:
                    upper, first = _plus_lowest_bit(upper, first, above, rows), without_lowest_bit(first)
                    lower, second = _plus_lowest_bit(lower, second, below, rows), without_lowest_bit(second)
                while first:
                    upper, first = _plus_lowest_bit(upper, first, above, rows), without_lowest_bit(first)
                while second:
                    lower, second = _plus_lowest_bit(lower, second, below, rows), without_lowest_bit(second)
                rows += depth.segments[2 * segment + 1] * width
            if seen:
                _add_to(sums + left.sum_starts[row], upper)
                _add_to(sums + left.sum_starts[row + 1], lower)

    return routine(multiply_by_pairs_of_bits)


def _skipping_loop(registers: int, is_one_word: bool, density: float) -> Routine:
    has_room_for_pairs = 2 * registers + 3 <= tuning().registers
    loop = _by_pairs_of_bits if has_room_for_pairs and density >= _SPARSEST_PAIRS else _by_bits
    return loop(registers, is_one_word)


def panel_loops(
    skips: bool, dtype: np.dtype[Any], widths: Iterable[int], is_one_word: bool, density: float
) -> NDArray[np.int64]:
    """The table that `multiply_panel` takes, for panels of these widths, whose depth may be one word."""
    table = np.zeros(max(widths) * dtype.itemsize // vector_bytes() + 1, np.int64)
    for registers in {width * dtype.itemsize // vector_bytes() for width in widths} - {0}:
        height = tuning().tile_rows if registers == tuning().tile_registers else SPARE_ROWS
        loop = _skipping_loop(registers, is_one_word, density) if skips else _by_tiles(registers, height)
        table[registers] = loop.address(element=dtype)
    return table


@inlined
def multiply_panel(
    loops: Pointer, left: Left, depth: Depth, panel: Pointer, width: int, sums: Pointer, ahead: Ahead
) -> None:
    call(loops[quotient(width, lanes_of(panel))], left, depth, panel, sums, ahead)
