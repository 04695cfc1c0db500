"""Finds the winners of the windows that hold stored entries, in time that follows those entries.

Each entry is paired with the windows that hold it, and `rank` groups the pairs by window. Positions are
row-major in the whole tensor, so it doesn't matter where the matrix splits it into rows and columns.
"""

from typing import Any, NamedTuple

from ..csr import Csr, entry_at
from ..lang.jit import by_type, helper, inlined
from ..lang.memory import byte_scratch, lowest
from ..lang.values import Pointer
from ..lang.vector import high_product, maximum, minimum, quotient, unpredictable
from ..ranking import rank
from ..runs import fill, lower_bound
from ..runtime.kernel import kernel
from .geometry import Geometry, beats, cell_steps, list_windows, start_walk, walk_on, window_box

INDEX_ARRAYS, VALUE_ARRAYS = 5, 3
_BUCKETS, _FULL_BUCKET = 1 << 14, 255


class Lookup(NamedTuple):
    """For small planes, a table replaces the divisions that find a cell's windows."""

    table: Any  # from `tabulate_windows`, with -1 for none
    reciprocal: int  # 2**64 / cells, rounded up
    is_tiling: bool  # every cell lies in exactly one window


class NoLookup(NamedTuple):
    """For larger planes."""

    unused: int = 0  # a kernel takes no empty tuple


class Workspace(NamedTuple):
    """Arrays by pair, and arrays by slot: a slot is a distinct window's place in sorted order."""

    keys: Pointer  # by pair: the window, and after `rank` its slot
    positions: Pointer  # by pair
    values: Pointer  # by pair
    windows: Pointer  # by slot
    members: Pointer  # by slot: how many entries the window holds
    best: Pointer  # by slot: the best of them
    winners: Pointer  # by slot: its position
    kept_keys: Pointer  # by pair, in `pool_positives`, which needs no `members` and takes their room
    kept_values: Pointer
    ranking: Pointer


@kernel
def tabulate_windows(geometry: Geometry, table: Pointer) -> None:
    """Fills row `cell` of a (cells, overlap) table with that cell's windows, leaving the rest alone."""
    for cell in range(geometry.cells):
        list_windows(geometry, cell, 0, table + cell * geometry.overlap)


@inlined
def carve(integers: Pointer, values: Pointer, size: int) -> Workspace:
    """From INDEX_ARRAYS int64 arrays, followed by the workspace of `rank`, and VALUE_ARRAYS of values."""
    windows = integers + 2 * size
    return Workspace(
        integers,
        integers + size,
        values,
        windows,
        windows + size,
        values + size,
        windows + 2 * size,
        windows + size,
        values + 2 * size,
        windows + 3 * size,
    )


@helper
def list_positions(x: Csr, start: int, stop: int, out: Pointer) -> tuple[int, int]:
    """Lists the positions in [start, stop) that hold an entry, less `start`. Returns (first entry, count)."""
    first, last = entry_at(x, start), entry_at(x, stop)
    for row in range(quotient(start, x.columns), quotient(stop - 1, x.columns) + 1):
        base = row * x.columns - start
        for entry in range(maximum(x.indptr[row], first), minimum(x.indptr[row + 1], last)):
            out[entry - first] = base + x.indices[entry]
    return first, last - first


# Each of these lists the pairs in planes [plane, end), counting from `plane`, and returns their number and values.
Pairs = tuple[int, Pointer]


def _pair_by_table(x: Csr, geometry: Geometry, lookup: Lookup, work: Workspace, plane: int, end: int) -> Pairs:
    keys, positions, cells, table = work.keys, work.positions, geometry.cells, lookup.table
    listed = positions if lookup.is_tiling else work.windows
    first, count = list_positions(x, plane * cells, end * cells, listed)
    data, pairs = x.data + first, 0
    if lookup.is_tiling:
        for entry in range(count):
            local = high_product(listed[entry], lookup.reciprocal)
            keys[entry] = local * geometry.windows + table[listed[entry] - local * cells]
        return count, data
    for entry in range(count):
        position, value = listed[entry], data[entry]
        local = high_product(position, lookup.reciprocal)
        windows = table + (position - local * cells) * geometry.overlap
        for index in range(geometry.overlap):
            window = windows[index]
            keys[pairs], positions[pairs], work.values[pairs] = local * geometry.windows + window, position, value
            pairs += window >= 0
    return pairs, work.values


def _pair_by_division(x: Csr, geometry: Geometry, lookup: NoLookup, work: Workspace, plane: int, end: int) -> Pairs:
    cells, pairs = geometry.cells, 0
    first, count = list_positions(x, plane * cells, end * cells, work.windows)
    for entry in range(count):
        position, value = work.windows[entry], x.data[first + entry]
        local = 0 if position < cells else quotient(position, cells)
        found = list_windows(geometry, position - local * cells, local * geometry.windows, work.keys + pairs)
        for index in range(pairs, pairs + found):
            work.positions[index], work.values[index] = position, value
        pairs += found
    return pairs, work.values


pair_up = by_type(2, {Lookup: _pair_by_table, NoLookup: _pair_by_division})


@helper
def _copy_positives(geometry: Geometry, work: Workspace, values: Pointer, pairs: int) -> int:
    """Copies the pairs that beat 0, and counts them. Returns -1 if the others might fill a window.

    Windows share the buckets that tally those, which can only cause a false alarm.
    """
    tallies, enough, kept = byte_scratch(_BUCKETS), minimum(geometry.fewest_cells, _FULL_BUCKET), 0
    fill(tallies, _BUCKETS, 0)
    for pair in range(pairs):
        key, value = work.keys[pair], values[pair]
        loses = value <= 0
        tally = tallies[key & (_BUCKETS - 1)] + loses
        if tally == enough:
            return -1
        tallies[key & (_BUCKETS - 1)], work.kept_keys[kept], work.kept_values[kept] = tally, key, value
        kept += 1 - loses
    return kept


@helper
def pool_positives(geometry: Geometry, work: Workspace, values: Pointer, pairs: int, span: int) -> int:
    """If every window holds a zero or better, only positives and NaN matter, and nothing needs counting.

    Fills `windows` and `best` with the nonzero maxima, and returns how many. Otherwise returns -1, with no change.
    """
    keys, best, has_losers = work.keys, work.best, 0
    for pair in range(pairs):
        has_losers |= values[pair] <= 0
    if has_losers:
        keys, values, pairs = work.kept_keys, work.kept_values, _copy_positives(geometry, work, values, pairs)
        if pairs < 0:
            return -1
    slots = rank(keys, pairs, span, work.windows, work.ranking)
    fill(best, slots, 0)
    for pair in range(pairs):
        slot, value = keys[pair], values[pair]
        best[slot] = maximum(value, best[slot]) if value == value else value
    return slots


@helper
def hold_contests(work: Workspace, values: Pointer, pairs: int, slots: int, needs_winners: bool) -> None:
    members, best, winners = work.members, work.best, work.winners
    fill(members, slots, 0)
    fill(best, slots, lowest(best))
    for pair in range(pairs):
        slot, value = work.keys[pair], values[pair]
        if needs_winners:
            wins = (members[slot] == 0) | beats(value, best[slot])
            winners[slot] = unpredictable(wins, work.positions[pair], winners[slot])
        best[slot] = maximum(value, best[slot]) if value == value else value
        members[slot] += 1


@helper
def admit_zeros(geometry: Geometry, work: Workspace, slots: int) -> None:
    """A negative stays a window's best only if no unstored zero competes."""
    members, best, undecided = work.members, work.best, 0
    for slot in range(slots):
        undecided |= (members[slot] >= geometry.fewest_cells) & (best[slot] < 0)
    if not undecided:
        for slot in range(slots):
            best[slot] = maximum(0, best[slot])
        return
    for slot in range(slots):
        if members[slot] < geometry.fewest_cells:
            best[slot] = maximum(0, best[slot])
        elif best[slot] < 0:
            window = work.windows[slot]
            _, layers, lines, columns = window_box(
                geometry, window - quotient(window, geometry.windows) * geometry.windows
            )
            if members[slot] < layers * lines * columns:
                best[slot] = 0


@helper
def _settle_without_positives(x: Csr, geometry: Geometry, window: int, members: int, best_entry: int) -> int:
    """The winning position of a window with no positive or NaN: its first zero, else its best entry."""
    plane = quotient(window, geometry.windows)
    box, steps = window_box(geometry, window - plane * geometry.windows), cell_steps(geometry)
    walk, end = start_walk(box, steps)
    while walk[0] < end:
        position: int = plane * geometry.cells + walk[0]
        if members == 0:
            return position
        row = quotient(position, x.columns)
        wanted, stop = position - row * x.columns, x.indptr[row + 1]
        entry = lower_bound(x.indices, x.indptr[row], stop, wanted)
        if entry == stop or x.indices[entry] != wanted or x.data[entry] == 0:
            return position
        walk = walk_on(walk, box, steps)
    return best_entry


@inlined
def winning_position(x: Csr, geometry: Geometry, work: Workspace, plane: int, slot: int) -> int:
    position: int = plane * geometry.cells + work.winners[slot]
    if work.members[slot] == 0 or work.best[slot] <= 0:
        window = plane * geometry.windows + work.windows[slot]
        return _settle_without_positives(x, geometry, window, work.members[slot], position)
    return position
