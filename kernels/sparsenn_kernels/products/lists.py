"""The product engine's microkernel, in which the mr rows of a register tile share one list of inputs to multiply.

For a dense product the list has every input. To skip zeros it has those that are nonzero in any of the rows, and
neighbouring pixels mostly agree on which those are. The loop is the same for both, and so are the sums' bits.

A list's entry is an int32. Its low half is the input's offset in a row, in elements. Its high half is the offset of
that input's weights in the panel, in units of 8 bytes, by which an x86 address can scale at no cost.
"""

import sys
from functools import cache
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from ..lang.jit import helper, inlined
from ..lang.memory import address_of, lanes_of, load, load_first, load_like, store
from ..lang.staging import primitive
from ..lang.values import INT64, Pointer, Vector, as_vector
from ..lang.vector import count_bits, count_up, lane_count, quotient, reinterpret, to_bits
from ..routines import Routine, routine
from ..targets import tuning
from .panels import Segments, register_counts, segment_length, segment_offset
from .prefetch import PrefetchSchedule, first_countdown, prefetch_burst
from .register_tile import (
    Floats,
    Integers,
    RegisterTile,
    accumulate_tile,
    in_register,
    plus_outer_product,
    row_pointers,
    store_tile,
    zero_tile,
)

MAX_LIST_LENGTH = 512
LIST_CAPACITY = MAX_LIST_LENGTH + 16  # since lists are written in whole vectors
MAX_OFFSET = 1 << 16  # what half an entry can hold
SHORT_TILE_ROWS = 2  # mr of a second microkernel, for the rows that are left over
UNROLL = 4  # inputs in one iteration of the microkernel's loop, and of its `PrefetchSchedule`
_INT32 = np.dtype(np.int32)
_GROUP = 8  # entries that are written at once: those for one byte of a nonzero mask
Entries = Annotated[Any, np.int32]


@inlined
def entry_step(pitch_bytes: int) -> int:
    """Return what an entry gains from one row of weights to the next, in a panel whose rows are so far apart."""
    return (pitch_bytes >> 3) * MAX_OFFSET


@cache
def compaction_table(pitch_bytes: int) -> NDArray[np.int32]:
    """Return a (256, 8) table whose row b starts with the entries of the inputs that are set in the mask b."""
    bits = np.array([sorted(range(_GROUP), key=lambda bit: not byte >> bit & 1) for byte in range(256)], _INT32)
    return bits * np.int32(1 + entry_step(pitch_bytes))


@primitive
def _repeated(entry: Any) -> Vector:
    return as_vector(entry, _INT32, _GROUP)


@primitive
def _consecutive(entry: Any, step: Any) -> Vector:
    entries: Vector = count_up(_INT32, _GROUP) * step + entry
    return entries


@helper
def list_every_input(entries: Pointer, depth: Segments, step: int) -> int:
    """Write an entry for each input, and return their number. Offsets count from the first segment's."""
    count = 0
    for segment in range(depth.number):
        offset = segment_offset(depth, segment) - segment_offset(depth, 0)
        length = segment_length(depth, segment)
        for at in range(0, length, _GROUP):
            store(entries + (count + at), _consecutive(offset + at + (count + at) * step, 1 + step))
        count += length
    return count


@primitive
def _append_nonzeros(entries: Pointer, count: Any, table: Pointer, values: Vector, first: Vector, step: Any) -> Any:
    """Append the entries of the nonzero lanes of `values`, given that of its `first` lane.

    Return the new count, and the entry of the input that follows these.
    """
    mask = to_bits(values != 0)
    lanes = lane_count(values)
    for lane in range(0, lanes, _GROUP):
        byte = (mask >> lane) & 255
        store(entries + count, load_like(first, table + byte * _GROUP) + first)
        count = count + count_bits(byte)
        first = first + step * min(lanes, _GROUP)
    return count, first


def _union(values: list[Vector]) -> Vector:
    """Return the bitwise or of the vectors, which is zero in the lanes in which they all are."""
    union = reinterpret(values[0], "i")
    for value in values[1:]:
        union |= reinterpret(value, "i")
    return reinterpret(union, values[0].dtype.kind)


@primitive
def _tile_rows(values: Pointer, starts: Pointer) -> tuple[Pointer, ...]:
    return tuple(in_register(values + starts[row]) for row in range(tuning().tile_rows))


@primitive
def _union_at(rows: tuple[Pointer, ...], at: int) -> Vector:
    return _union([load(row + at) for row in rows])


@primitive
def _partial_union_at(rows: tuple[Pointer, ...], at: int, count: int) -> Vector:
    return _union([load_first(row + at, count) for row in rows])


@routine
def list_live_inputs(
    entries: Entries, depth: Segments, values: Floats, starts: Integers, table: Entries, step: int
) -> int:
    """List the inputs that are nonzero in any of mr rows, and return their number. `table` is `compaction_table`."""
    lanes = lanes_of(values)
    count = 0
    weight_row = 0
    for segment in range(depth.number):
        offset = segment_offset(depth, segment)
        length = segment_length(depth, segment)
        rows = _tile_rows(values + offset, starts)
        first = _repeated(offset - segment_offset(depth, 0) + weight_row * step)
        whole = length & -lanes
        for at in range(0, whole, lanes):
            count, first = _append_nonzeros(entries, count, table, _union_at(rows, at), first, 1 + step)
        if whole < length:
            rest = _partial_union_at(rows, whole, length - whole)
            count, first = _append_nonzeros(entries, count, table, rest, first, 1 + step)
        weight_row += length
    return count


@primitive
def _plus_input(tile: RegisterTile, rows: tuple[Pointer, ...], panel: Pointer, entry: Pointer) -> RegisterTile:
    """Return the tile, plus the outer product for the input that `entry` names."""
    halves = Pointer(entry.ir, np.dtype(np.uint16))
    low, high = (0, 1) if sys.byteorder == "little" else (1, 0)
    offset = halves[low]
    weights = Pointer(panel.ir, np.dtype(np.uint8)) + as_vector(halves[high], INT64, None) * 8
    return plus_outer_product(tile, rows, offset, Pointer(weights.ir, panel.dtype))


@primitive
def _plus_unrolled_inputs(
    tile: RegisterTile, rows: tuple[Pointer, ...], panel: Pointer, entries: Pointer, unroll: int
) -> Any:
    for step in range(unroll):
        tile = _plus_input(tile, rows, panel, entries + step)
    return tile


@cache
def _microkernel(mr: int, registers: int, unroll: int) -> Routine:
    def multiply_listed(
        values: Floats,
        starts: Integers,
        entries: Entries,
        count: int,
        panel: Floats,
        sums: Floats,
        pitch: int,
        accumulate: int,
        prefetches: PrefetchSchedule,
    ) -> int:
        """Multiply the `count` listed inputs of the rows at `values + starts[:mr]` by their rows of `panel`.

        The mr x nr sums are written to `sums`, or added to it. Return how many prefetches were issued meanwhile.
        """
        tile = zero_tile(panel, mr, registers)
        rows = row_pointers(tile, values, starts)
        issued = 0
        countdown = first_countdown(prefetches)

        end = address_of(entries + (count & -unroll))
        while address_of(entries) != end:
            countdown -= 1
            if countdown == 0:  # first, or on Arm LLVM would move the products past this branch, away from their loads
                issued, countdown = prefetch_burst(prefetches, issued)
                countdown *= UNROLL // unroll
            tile = _plus_unrolled_inputs(tile, rows, panel, entries, unroll)
            entries += unroll
        for step in range(count & (unroll - 1)):
            tile = _plus_input(tile, rows, panel, entries + step)

        if accumulate:
            accumulate_tile(sums, pitch, tile)
        else:
            store_tile(sums, pitch, tile)
        return issued

    return routine(multiply_listed)


def microkernel_address(dtype: np.dtype[Any], mr: int, registers: int) -> int:
    """Compile the microkernel for a register tile of this size. int32 cells are pairs of int16s."""
    # LLVM would reassociate unrolled integer sums, which spills registers and splits `vpdpwssd` in two.
    unroll = UNROLL if dtype.kind == "f" and tuning().is_depth_unrolled else 1
    return _microkernel(mr, registers, unroll).address(element=dtype)


def microkernel_table(dtype: np.dtype[Any], widths: set[int]) -> NDArray[np.int64]:
    """Return the addresses of the microkernels for these values of nr, as `microkernel_for` looks them up."""
    table = np.zeros((tuning().tile_registers + 1, 2), np.int64)  # by registers, and by whether the tile is short
    for registers in register_counts(widths, dtype):
        table[registers, 0] = microkernel_address(dtype, tuning().tile_rows, registers)
        table[registers, 1] = microkernel_address(dtype, SHORT_TILE_ROWS, registers)
    return table


@inlined
def microkernel_for(table: Pointer, like: Pointer, rows: int, columns: int) -> int:
    """Return the address of the smallest microkernel that covers so many rows and columns."""
    registers = quotient(columns + lanes_of(like) - 1, lanes_of(like))
    address: int = table[2 * registers + (1 if rows <= SHORT_TILE_ROWS else 0)]
    return address
