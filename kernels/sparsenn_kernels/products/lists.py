"""The register tile of the product engine: a few rows share one list of the inputs that they multiply.

For a dense product the list has every input. To skip zeros it has those that are nonzero in any of the rows, and
neighbouring pixels mostly agree on which those are. The loop is the same for both, and so are the sums' bits.
"""

import sys
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..lang.jit import helper, inlined
from ..lang.memory import address_of, lanes_of, load, load_first, load_like, store
from ..lang.staging import primitive
from ..lang.target import vector_bytes
from ..lang.values import INT64, Pointer, Vector, as_vector
from ..lang.vector import count_bits, count_up, lane_count, minimum, reinterpret, to_bits
from ..routines import Routine, routine
from ..targets import tuning
from .ahead import Integers, fetch_run
from .panels import Depth, Floats, Sums, in_register, plus_outer_product, row_pointers, zero_tile

MAX_LIST_LENGTH = 512  # inputs in a list
LIST_CELLS = MAX_LIST_LENGTH + 16
REACH = 1 << 16  # an input's offset in a row has the low half of its entry, and where its weights lie the high half
SHORT_TILE = 2  # rows, for what is left over
_STEPS_AT_ONCE = 4
_INT32, _GROUP = np.dtype(np.int32), 8
Entries = Annotated[Any, np.int32]
Tile = tuple[Sums, ...]


@inlined
def entry_step(pitch_bytes: int) -> int:
    """From one row of a panel to the next. It counts in 8 bytes, by which an address can scale at no cost."""
    return (pitch_bytes >> 3) * REACH


@cache
def set_bits(pitch_bytes: int) -> NDArray[np.int32]:
    """Row b has an entry for each bit that is set in the byte b."""
    bits = np.array([sorted(range(_GROUP), key=lambda bit: not byte >> bit & 1) for byte in range(256)], _INT32)
    return bits * np.int32(1 + entry_step(pitch_bytes))


class Pace(NamedTuple):
    """The runs of memory to ask for while multiplying: `burst` of them in every `period` turns of the loop."""

    addresses: Integers
    runs: int
    period: int
    burst: int


@primitive
def _eight(entry: Any) -> Vector:
    return as_vector(entry, _INT32, _GROUP)


@primitive
def _eight_from(entry: Any, step: Any) -> Vector:
    entries: Vector = count_up(_INT32, _GROUP) * step + entry
    return entries


@primitive
def _append_live(inputs: Pointer, count: Any, table: Pointer, values: Vector, first: Vector, step: Any) -> Any:
    """Returns the new count, and the entry of the input after these."""
    bits, lanes = to_bits(values != 0), lane_count(values)
    for lane in range(0, lanes, _GROUP):
        byte = (bits >> lane) & 255
        store(inputs + count, load_like(first, table + byte * _GROUP) + first)
        count, first = count + count_bits(byte), first + step * min(lanes, _GROUP)
    return count, first


def _union(values: list[Vector]) -> Vector:
    """Zero in the lanes in which they all are."""
    union = reinterpret(values[0], "i")
    for value in values[1:]:
        union |= reinterpret(value, "i")
    return reinterpret(union, "f")


@primitive
def _tile_lines(values: Pointer, starts: Pointer) -> tuple[Pointer, ...]:
    return tuple(in_register(values + starts[row]) for row in range(tuning().tile_rows))


@primitive
def _union_at(lines: tuple[Pointer, ...], at: int) -> Vector:
    return _union([load(line + at) for line in lines])


@primitive
def _last_union_at(lines: tuple[Pointer, ...], at: int, count: int) -> Vector:
    return _union([load_first(line + at, count) for line in lines])


@helper
def list_all(inputs: Pointer, depth: Depth, step: int) -> int:
    """Returns how many there are. Offsets count from the first segment's."""
    count = 0
    for segment in range(depth.number):
        offset, length = depth.segments[2 * segment] - depth.segments[0], depth.segments[2 * segment + 1]
        for at in range(0, length, _GROUP):
            store(inputs + (count + at), _eight_from(offset + at + (count + at) * step, 1 + step))
        count += length
    return count


@routine
def list_live(inputs: Entries, depth: Depth, values: Floats, starts: Integers, table: Entries, step: int) -> int:
    """`list_all`, without the inputs that are zero in every row of a tile."""
    lanes, count, row = lanes_of(values), 0, 0
    for segment in range(depth.number):
        lines, length = _tile_lines(values + depth.segments[2 * segment], starts), depth.segments[2 * segment + 1]
        whole, first = length & -lanes, _eight(depth.segments[2 * segment] - depth.segments[0] + row * step)
        for at in range(0, whole, lanes):
            count, first = _append_live(inputs, count, table, _union_at(lines, at), first, 1 + step)
        if whole < length:
            count, first = _append_live(
                inputs, count, table, _last_union_at(lines, whole, length - whole), first, 1 + step
            )
        row += length
    return count


@primitive
def _plus_input(tile: Tile, lines: tuple[Pointer, ...], panel: Pointer, entry: Pointer) -> Tile:
    halves = Pointer(entry.ir, np.dtype(np.uint16))
    offset, row = (halves[0], halves[1]) if sys.byteorder == "little" else (halves[1], halves[0])
    weights = Pointer(panel.ir, np.dtype(np.uint8)) + as_vector(row, INT64, None) * 8
    return plus_outer_product(tile, lines, offset, Pointer(weights.ir, panel.dtype))


@primitive
def _plus_inputs(tile: Tile, lines: tuple[Pointer, ...], panel: Pointer, entries: Pointer) -> Tile:
    for step in range(_STEPS_AT_ONCE):
        tile = _plus_input(tile, lines, panel, entries + step)
    return tile


@primitive
def put(sums: Pointer, pitch: int, tile: Tile, adds: bool) -> None:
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
        inputs: Entries,
        count: int,
        panel: Floats,
        sums: Floats,
        pitch: int,
        adds: int,
        pace: Pace,
    ) -> int:
        """Stores a tile's sums, or `adds` them. Returns how many runs it has asked for."""
        tile, asked, wait = zero_tile(panel, height, registers), 0, 1 if pace.runs else -1
        lines, entries, end = row_pointers(tile, values, starts), inputs, address_of(inputs + (count & -4))
        while address_of(entries) != end:
            tile, entries, wait = _plus_inputs(tile, lines, panel, entries), entries + _STEPS_AT_ONCE, wait - 1
            if wait == 0:
                stop = minimum(asked + pace.burst, pace.runs)
                while asked < stop:
                    fetch_run(pace.addresses[asked])
                    asked += 1
                wait = pace.period if asked < pace.runs else -1
        for step in range(count & 3):
            tile = _plus_input(tile, lines, panel, entries + step)
        if adds:
            put(sums, pitch, tile, True)
        else:
            put(sums, pitch, tile, False)
        return asked

    return routine(multiply_listed)


def microkernel_table(dtype: np.dtype[Any], widths: set[int]) -> NDArray[np.int64]:
    """Addresses for panels of these widths, at `2 * registers` for a whole tile and one further for a short one.

    The first is that of the routine which lists a tile's live inputs.
    """
    table = np.zeros(2 * tuning().tile_registers + 2, np.int64)
    table[0] = list_live.address(element=dtype)
    for registers in {width * dtype.itemsize // vector_bytes() for width in widths} - {0}:
        for kind, height in enumerate([tuning().tile_rows, SHORT_TILE]):
            table[2 * registers + kind] = _tile_loop(height, registers).address(element=dtype)
    return table
