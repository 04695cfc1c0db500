"""The product engine's gather from a list of neighbours.

A job is a tile of targets. Each tap multiplies the sources that it has there, where they lie, and adds to their
targets' sums. So a missing neighbour costs nothing.
"""

from typing import Any, NamedTuple

from ..conv.packing import Packing, chunk_weights
from ..lang.jit import by_type, inlined
from ..lang.memory import aligned, int_scratch, lanes_of, load, store
from ..lang.values import Pointer
from ..lang.vector import minimum, multiply_add
from ..products.epilogue import Epilogue, Patch, finish
from ..products.panels import LeftOperand, cut_into_segments, multiply_panel, pad_row_tables
from ..products.prefetch import QUEUE_CAPACITY, PrefetchQueue, enqueue_matrix, queue_part
from ..products.register_tile import SPARE_ROWS
from ..products.strided import Strided
from ..runs import fill
from ..runtime.launch import range_kernel
from .pairs import Entries, Pairs, Run, Sorted, run_of


class Tiles(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    pitch: int  # between rows of sums: the outputs, as they are padded in the packing
    panel_depth: int
    loops: Any


class _Tap(NamedTuple):
    """Of one tile."""

    run: Run
    number: int
    weights: Any  # every tap's
    sums: Any
    first: int  # the rank of the tile's first target


def workspace(tiles: Tiles, taps: int) -> tuple[int, int]:
    """Elements and int64s."""
    return (tiles.rows + 1) * tiles.pitch, 3 * (tiles.rows + SPARE_ROWS) + taps + QUEUE_CAPACITY


@inlined
def add_scaled(sums: Pointer, factor: Any, values: Pointer, width: int) -> None:
    for at in range(0, width, lanes_of(sums)):
        store(sums + at, multiply_add(factor, load(values + at), load(sums + at)))


@inlined
def _panel(tap: _Tap, packing: Packing, tiles: Tiles, column: int, row: int) -> tuple[Pointer, int]:
    """The weights of the chunk that starts at `column`, from one input on, and their width."""
    width = minimum(tiles.pitch - column, packing.chunk)
    return tap.weights + (column * packing.depth + (tap.number * tiles.inputs + row) * width), width


def _by_panels(
    source: Sorted, tap: _Tap, packing: Packing, tiles: Tiles, tables: Pointer, queue: PrefetchQueue
) -> None:
    run, segments = tap.run, int_scratch(32)
    left = LeftOperand(aligned(source.values), source.bits, tables, tables + (tiles.rows + SPARE_ROWS), run.number)
    for pair in range(run.number):
        left.starts[pair] = run.sources[pair] * source.pitch
        left.sum_starts[pair] = (run.targets[pair] - tap.first) * tiles.pitch
    pad_row_tables(left.starts, left.sum_starts, run.number, tiles.rows * tiles.pitch)
    for column in range(0, tiles.pitch, packing.chunk):
        for row in range(0, tiles.inputs, tiles.panel_depth):
            depth = cut_into_segments(segments, source.skips, row, minimum(tiles.inputs - row, tiles.panel_depth))
            panel, width = _panel(tap, packing, tiles, column, row)
            multiply_panel(tiles.loops, left, depth, panel, width, tap.sums + column, queue)
            queue = PrefetchQueue(queue.addresses, 0)


def _by_entries(
    source: Entries, tap: _Tap, packing: Packing, tiles: Tiles, tables: Pointer, queue: PrefetchQueue
) -> None:
    run, x = tap.run, source.matrix
    for pair in range(run.number):
        row, sums = source.rows[run.sources[pair]], tap.sums + (run.targets[pair] - tap.first) * tiles.pitch
        for entry in range(x.indptr[row], x.indptr[row + 1]):
            for column in range(0, tiles.pitch, packing.chunk):
                weights, width = _panel(tap, packing, tiles, column, x.indices[entry])
                add_scaled(sums + column, x.data[entry], weights, width)


_multiply = by_type(0, {Sorted: _by_panels, Entries: _by_entries})


@range_kernel
def gather_neighbors(
    pairs: Pairs,
    source: Any,
    packed: Pointer,
    epilogue: Epilogue,
    target: Pointer,
    rows: Pointer,
    packing: Packing,
    tiles: Tiles,
    sums: Any,
    tables: Any,
    first: int,
    last: int,
) -> None:
    """The range is of tiles. `rows` has each target's row in `target`, by rank."""
    room, weights = tiles.rows + SPARE_ROWS, chunk_weights(packed, packing, 0, 0)
    places, cursors, addresses = tables + 2 * room, tables + 3 * room, tables + (3 * room + pairs.taps)
    for tile in range(first, last):
        start, for_tile = tile * tiles.rows, PrefetchQueue(addresses, 0)
        count = minimum(pairs.targets - start, tiles.rows)
        for index in range(count):
            places[index] = rows[start + index] * tiles.outputs
            for_tile = enqueue_matrix(for_tile, Strided(target + places[index], 0, 1), 1, tiles.outputs)
        fill(sums, (tiles.rows + 1) * tiles.pitch, 0)
        for tap in range(pairs.taps):
            run = run_of(pairs, tap, start, start + count, cursors, tile > first)
            if run.number:
                _multiply(
                    source,
                    _Tap(run, tap, weights, sums, start),
                    packing,
                    tiles,
                    tables,
                    queue_part(for_tile, tap, pairs.taps),
                )
        finish(epilogue, Patch(sums, tiles.pitch, target, epilogue.residual, places, count, tiles.outputs, 0, 0))
