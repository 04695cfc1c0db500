"""The register tile of the product engine: a few rows share one list of the inputs that they multiply.

For a dense product the list has every input. To skip zeros it has those that are nonzero in any of the rows, and
neighbouring pixels mostly agree on which those are. The loop is the same for both, and so are the sums' bits.
"""

from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..lang.jit import helper, inlined
from ..lang.memory import lanes_of, load, load_first, load_like, store
from ..lang.staging import primitive
from ..lang.target import vector_bytes
from ..lang.values import I64, Pointer, Vector, as_vector, emit
from ..lang.vector import count_bits, count_up, reinterpret, to_bits
from ..routines import Routine, routine
from ..targets import tuning
from .ahead import Integers, fetch_run
from .panels import Depth, Floats, Sums, in_register, plus_outer_product, row_pointers, zero_tile

LONGEST = 512  # inputs in a list
_ROWS = LONGEST + 16  # a list is the inputs' offsets in a row, and from here on where their weights lie
LIST_CELLS = 2 * _ROWS
SHORT_TILE = 2  # rows, for what is left over
STEPS_PER_FETCH = 4
_INT32, _GROUP = np.dtype(np.int32), 8
Int32s = Annotated[Any, np.int32]

# Row b has the numbers of the bits that are set in the byte b.
SET_BITS = np.array([sorted(range(_GROUP), key=lambda bit: not byte >> bit & 1) for byte in range(256)], np.uint8)


class Pace(NamedTuple):
    """Which runs of memory to ask for while multiplying. Both numbers count 1/65536ths of the addresses."""

    addresses: Integers
    cursor: int
    step: int


@primitive
def _append(inputs: Pointer, picked: Vector, offset: Any, row: Any) -> None:
    """A weight's place is in bytes of one register, which an address can scale by a panel's width at no cost."""
    store(inputs, picked + offset)
    store(inputs + _ROWS, (picked + row) * vector_bytes())


@primitive
def _append_all(inputs: Pointer, offset: Any, row: Any) -> None:
    _append(inputs, count_up(_INT32, _GROUP), offset, row)


@primitive
def _append_live(inputs: Pointer, count: Any, set_bits: Pointer, values: Vector, offset: Any, row: Any) -> Any:
    bits = to_bits(values != 0)
    for first in range(0, values.lanes or 1, _GROUP):
        byte = (bits >> first) & 255
        picked = as_vector(load_like(count_up(_INT32, _GROUP), set_bits + byte * _GROUP), _INT32, None)
        _append(inputs + count, picked, offset + first, row + first)
        count += count_bits(byte)
    return count


def _union(values: list[Vector]) -> Vector:
    """Zero in the lanes in which they all are."""
    union = reinterpret(values[0], "i")
    for value in values[1:]:
        union |= reinterpret(value, "i")
    return reinterpret(union, "f")


@primitive
def _tile_lines(values: Pointer, starts: Pointer) -> tuple[Pointer, ...]:
    return tuple(values + starts[row] for row in range(tuning().tile_rows))


@primitive
def _union_at(lines: tuple[Pointer, ...], at: int) -> Vector:
    return _union([load(line + at) for line in lines])


@primitive
def _last_union_at(lines: tuple[Pointer, ...], at: int, count: int) -> Vector:
    return _union([load_first(line + at, count) for line in lines])


@helper
def list_all(inputs: Pointer, depth: Depth) -> int:
    """Returns how many there are. Offsets count from the first segment's, so that they fit 32 bits."""
    count = 0
    for segment in range(depth.number):
        offset, length = depth.segments[2 * segment] - depth.segments[0], depth.segments[2 * segment + 1]
        for at in range(0, length, _GROUP):
            _append_all(inputs + (count + at), offset + at, count + at)
        count += length
    return count


@inlined
def list_live(inputs: Pointer, depth: Depth, values: Pointer, starts: Pointer, set_bits: Pointer) -> int:
    """`list_all`, without the inputs that are zero in every row of a tile. `values` is at the first segment."""
    lines, lanes, count, row = _tile_lines(values, starts), lanes_of(values), 0, 0
    for segment in range(depth.number):
        offset, length = depth.segments[2 * segment] - depth.segments[0], depth.segments[2 * segment + 1]
        whole = length & -lanes
        for at in range(0, whole, lanes):
            count = _append_live(inputs, count, set_bits, _union_at(lines, offset + at), offset + at, row + at)
        if whole < length:
            last = _last_union_at(lines, offset + whole, length - whole)
            count = _append_live(inputs, count, set_bits, last, offset + whole, row + whole)
        row += length
    return count


@primitive
def _plus_input(tile: tuple[Sums, ...], lines: tuple[Pointer, ...], panel: Pointer, entry: Pointer) -> tuple[Sums, ...]:
    place = emit.builder.mul(emit.builder.zext(entry[_ROWS].ir, I64), I64(len(tile[0])))
    return plus_outer_product(tile, lines, entry[0], panel.moved_to(emit.builder.gep(panel.address, [place])))


@primitive
def _plus_inputs(tile: Any, lines: tuple[Pointer, ...], panel: Pointer, entries: Pointer) -> tuple[Sums, ...]:
    for step in range(STEPS_PER_FETCH):
        tile = _plus_input(tile, lines, panel, entries + step)
    return tile  # type: ignore[no-any-return]


@primitive
def _put(sums: Pointer, pitch: int, tile: tuple[Sums, ...], adds: bool) -> None:
    for totals in tile:
        for index, total in enumerate(totals):
            at = sums + index * lanes_of(sums)
            store(at, load(at) + total if adds else total)
        sums = in_register(sums + pitch)


@cache
def _tile_loop(height: int, registers: int) -> Routine:
    def multiply_listed(
        values: Floats,
        starts: Integers,
        inputs: Int32s,
        count: int,
        panel: Floats,
        sums: Floats,
        pitch: int,
        adds: int,
        pace: Pace,
    ) -> int:
        """Stores a tile's sums, or `adds` them. Returns the pace's cursor."""
        tile, cursor = zero_tile(panel, height, registers), pace.cursor
        lines, entries = row_pointers(tile, values, starts), inputs
        for _ in range(count >> 2):
            fetch_run(pace.addresses[cursor >> 16], True)
            tile = _plus_inputs(tile, lines, panel, entries)
            entries, cursor = in_register(entries + STEPS_PER_FETCH), cursor + pace.step
        for step in range(count & 3):
            tile = _plus_input(tile, lines, panel, entries + step)
        if adds:
            _put(sums, pitch, tile, True)
        else:
            _put(sums, pitch, tile, False)
        return cursor

    return routine(multiply_listed)


def tile_loops(dtype: np.dtype[Any], widths: set[int]) -> NDArray[np.int64]:
    """Addresses for panels of these widths, at `2 * registers` for a whole tile and one further for a short one."""
    table = np.zeros(2 * tuning().tile_registers + 2, np.int64)
    for registers in {width * dtype.itemsize // vector_bytes() for width in widths} - {0}:
        for kind, height in enumerate([tuning().tile_rows, SHORT_TILE]):
            table[2 * registers + kind] = _tile_loop(height, registers).address(element=dtype)
    return table
