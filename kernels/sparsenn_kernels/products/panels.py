"""The inner loops of every dense-storage product: `sums += left @ panel`.

The panel is a packed (depth, width) piece of the right operand that stays in the first-level cache. The left operand
is a staged block. Its rows start wherever a table says, and its depth is a list of contiguous segments, so the rows can
be the overlapping windows of a convolution. Each row's sum starts from zero, so long sums are added up in blocks.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from ..lang.jit import helper, inlined
from ..lang.memory import lanes_of, load, splat, store
from ..lang.staging import primitive
from ..lang.values import I64, INT64, Pointer, Vector, as_vector, call_intrinsic, emit
from ..lang.vector import minimum, multiply_add, quotient, reinterpret, trailing_zeros, without_lowest_bit
from ..runs import unequal_bits
from ..targets import tuning
from .ahead import Ahead, fetch, pace

SPARE_ROWS = 8  # a register tile may run this far past the last row
WORD = 64  # the longest segment whose zeros can be skipped
Sums = tuple[Vector, ...]  # one row's, a register each


class Left(NamedTuple):
    values: Any
    bits: Any  # a bit for each of `values`, set where it is nonzero. Only skipping reads them
    starts: Any  # where each row begins in `values`
    sum_starts: Any  # and in the sums
    rows: int


def tile_rows(registers: int) -> int:
    """Of a dense register tile that is this wide."""
    return tuning().tile_rows if registers == tuning().tile_registers else SPARE_ROWS


@inlined
def end_rows(starts: Pointer, sum_starts: Pointer, rows: int, dump: int) -> None:
    """The spare rows read the first, and add to sums that nobody reads."""
    for row in range(rows, rows + SPARE_ROWS):
        starts[row], sum_starts[row] = starts[0], dump


@helper
def mark_nonzeros(bits: Pointer, values: Pointer, count: int) -> None:
    """`values` has room for whole words."""
    for word in range((count + WORD - 1) >> 6):
        bits[word] = unequal_bits(values + word * WORD, WORD, 0)


@primitive
def _widest_tile() -> int:
    return tuning().tile_registers


@primitive
def _zeros(like: Pointer, registers: int) -> Sums:
    return (splat(like, 0),) * registers


@primitive
def _zero_tile(like: Pointer, registers: int) -> tuple[Sums, ...]:
    return (_zeros(like, registers),) * tile_rows(registers)


@primitive
def _size(items: tuple[Any, ...]) -> int:
    return len(items)


def _panel_row(like: Sums, row: Pointer) -> list[Vector]:
    return [load(row + index * lanes_of(row)) for index in range(len(like))]


def _plus(sums: Sums, value: Any, row: list[Vector]) -> Sums:
    return tuple(multiply_add(value, weights, total) for weights, total in zip(row, sums, strict=True))


@primitive
def _plus_row(sums: Sums, value: Any, row: Pointer) -> Sums:
    return _plus(sums, value, _panel_row(sums, row))


@primitive
def _plus_outer_product(tile: tuple[Sums, ...], lines: tuple[Pointer, ...], at: int, row: Pointer) -> tuple[Sums, ...]:
    weights = _panel_row(tile[0], row)
    return tuple(_plus(sums, line[at], weights) for sums, line in zip(tile, lines, strict=True))


@primitive
def _lines(tile: tuple[Sums, ...], values: Pointer, starts: Pointer) -> tuple[Pointer, ...]:
    return tuple(values + starts[index] for index in range(len(tile)))


@primitive
def _add_to(target: Pointer, sums: Sums) -> None:
    for index, total in enumerate(sums):
        at = target + index * lanes_of(target)
        store(at, load(at) + total)


@primitive
def _add_tile(target: Pointer, starts: Pointer, tile: tuple[Sums, ...]) -> None:
    for row, sums in zip(_lines(tile, target, starts), tile, strict=True):
        _add_to(row, sums)


@helper
def _by_tiles(
    zeros: Any, left: Left, segments: Pointer, count: int, panel: Pointer, sums: Pointer, ahead: Ahead
) -> None:
    height, width = _size(zeros), _size(zeros[0]) * lanes_of(panel)
    tiles = quotient(left.rows + height - 1, height)
    rate = pace(ahead, tiles)
    for number in range(tiles):
        fetch(ahead, rate, number)
        tile, row, lines = zeros, panel, _lines(zeros, left.values, left.starts + number * height)
        for segment in range(count):
            offset = segments[2 * segment]
            for at in range(offset, offset + segments[2 * segment + 1]):
                tile, row = _plus_outer_product(tile, lines, at, row), row + width
        _add_tile(sums, left.sum_starts + number * height, tile)


@primitive
def _bits_from(bits: Pointer, position: Any) -> Any:
    """The 64 bits from any position on."""
    words = [bits[(position >> 6) + 1].ir, bits[position >> 6].ir, as_vector(position, INT64, None).ir]
    return Vector(call_intrinsic("llvm.fshr.i64", I64, words), INT64, None)


@primitive
def _lowest_bits(count: Any) -> Any:
    """From 1 to 64 of them."""
    return reinterpret(reinterpret(as_vector(-1, INT64, None), "u") >> (WORD - count), "i")


@primitive
def in_register(pointer: Pointer) -> Pointer:
    """Hides how an address was made. LLVM would fold its index into each load, which costs Intel an extra micro-op."""
    address = pointer.address
    return pointer.moved_to(
        emit.builder.asm(ir.FunctionType(address.type, [address.type]), "", "=r,0", [address], False)
    )


@primitive
def _both(first: Sums, second: Sums) -> Sums:
    return tuple(one + other for one, other in zip(first, second, strict=True))


@helper
def _by_bits(
    zeros: Sums, left: Left, segments: Pointer, count: int, panel: Pointer, sums: Pointer, ahead: Ahead
) -> None:
    width, rate = _size(zeros) * lanes_of(panel), pace(ahead, left.rows)
    is_narrow = _size(zeros) <= 4  # too few sums to hide an addition's latency, so there are two sets
    for row in range(left.rows):
        fetch(ahead, rate, row)
        total, other, rows, seen = zeros, zeros, panel, 0
        for segment in range(count):
            start, length = left.starts[row] + segments[2 * segment], segments[2 * segment + 1]
            word, values = _bits_from(left.bits, start) & _lowest_bits(length), left.values + start
            seen |= word
            while word:
                at, word = trailing_zeros(word), without_lowest_bit(word)
                total = _plus_row(total, values[at], in_register(rows + at * width))
                if is_narrow:
                    total, other = other, total
            rows += length * width
        if seen:
            _add_to(sums + left.sum_starts[row], _both(total, other) if is_narrow else total)


@helper
def multiply_panel(
    skips: bool, left: Left, segments: Pointer, count: int, panel: Pointer, width: int, sums: Pointer, ahead: Ahead
) -> None:
    """`segments` holds `count` pairs (offset in a row, length). To skip, `width` is an even number of registers."""
    registers = quotient(width, lanes_of(panel))
    if not skips:
        if registers == 1:
            _by_tiles(_zero_tile(panel, 1), left, segments, count, panel, sums, ahead)
        elif registers == 2 or _widest_tile() == 2:
            _by_tiles(_zero_tile(panel, 2), left, segments, count, panel, sums, ahead)
        elif registers == 3:
            _by_tiles(_zero_tile(panel, 3), left, segments, count, panel, sums, ahead)
        else:
            _by_tiles(_zero_tile(panel, 4), left, segments, count, panel, sums, ahead)
    elif registers == 2:
        _by_bits(_zeros(panel, 2), left, segments, count, panel, sums, ahead)
    elif registers == 4:
        _by_bits(_zeros(panel, 4), left, segments, count, panel, sums, ahead)
    elif registers == 6:
        _by_bits(_zeros(panel, 6), left, segments, count, panel, sums, ahead)
    elif registers == 8:
        _by_bits(_zeros(panel, 8), left, segments, count, panel, sums, ahead)
    elif registers == 10:
        _by_bits(_zeros(panel, 10), left, segments, count, panel, sums, ahead)
    else:
        _by_bits(_zeros(panel, 12), left, segments, count, panel, sums, ahead)


@inlined
def padded_width(like: Pointer, skips: bool, columns: int) -> int:
    unit = lanes_of(like) << skips
    return (columns + unit - 1) & -unit


@inlined
def cut_into_segments(segments: Pointer, skips: bool, offset: int, length: int) -> int:
    """Lists one contiguous run of the depth, and returns how many segments that makes."""
    count, step = 0, WORD if skips else length
    for at in range(0, length, step):
        segments[2 * count], segments[2 * count + 1] = offset + at, minimum(length - at, step)
        count += 1
    return count
