"""A gather whose groups have one input and one output each. The vectors lie along the groups."""

from typing import Any, NamedTuple

from ..lang.jit import inlined
from ..lang.memory import address_of, lanes_of, load, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector
from ..lang.vector import minimum, multiply_add, quotient
from ..products.ahead import MOST_AHEAD, Ahead, fetch, pace
from ..products.matmul import start_sums
from ..products.panels import SPARE_ROWS, end_rows
from ..products.strided import Strided, copy_matrix, from_cell
from ..runs import fill
from ..runtime.launch import range_kernel
from .geometry import Gather, Tile, numbered_tile, tap_offset, tap_weights, taps_of, target_line, windows_in
from .tiles import and_source, and_target, exchange, list_windows, stage_source

Column = tuple[Vector, ...]  # a register for each of SPARE_ROWS windows


class Blocks(NamedTuple):
    """The groups are cut into blocks as wide as a staged cell."""

    number: int
    staged: int
    windows: int  # in a tile
    tiles: int
    parts: int  # of the tiles, for the weight's gradient
    weight_size: int


def workspace(gather: Gather, blocks: Blocks) -> tuple[int, int]:
    """Elements and int64s."""
    rows = blocks.windows + SPARE_ROWS + taps_of(gather)
    return blocks.staged + (rows + 1) * gather.width.pitch, 2 * rows + MOST_AHEAD


@primitive
def _windows(staged: Pointer, starts: Pointer) -> tuple[Pointer, ...]:
    return tuple(staged + starts[index] for index in range(SPARE_ROWS))


@primitive
def _repeated(value: Vector) -> Column:
    return (value,) * SPARE_ROWS


@primitive
def _plus_tap(sums: Column, windows: tuple[Pointer, ...], at: int, weights: Vector) -> Column:
    return tuple(multiply_add(load(cells + at), weights, total) for cells, total in zip(windows, sums, strict=True))


@primitive
def _store_column(target: Pointer, places: Pointer, column: Column) -> None:
    for index, values in enumerate(column):
        store(target + places[index], values)


@primitive
def _distance(first: Pointer, second: Pointer) -> Any:
    return (address_of(second) - address_of(first)) >> (first.dtype.itemsize.bit_length() - 1)


@inlined
def _list_places(gather: Gather, tile: Tile, target: Pointer, is_direct: bool, places: Pointer) -> None:
    """Where each window's results go: in the target, from its first window's, or else among the sums."""
    first = target_line(gather, tile, target, 0, 0).data
    for line in range(tile.images * tile.layers * tile.lines):
        start = _distance(first, target_line(gather, tile, target, 0, line).data)
        for column in range(tile.columns):
            window = line * tile.columns + column
            places[window] = start + column * gather.width.target_step if is_direct else window * gather.width.pitch


@inlined
def _across_groups(gather: Gather, weight: Pointer, channel: int, tap: int) -> Strided:
    return Strided(tap_weights(gather, weight, channel, tap).data, 0, gather.channels.group_step)


@range_kernel
def gather_depthwise(
    gather: Gather,
    source: Pointer,
    weight: Pointer,
    bias: Strided,
    target: Pointer,
    blocks: Blocks,
    work: Any,
    tables: Any,
    first: int,
    last: int,
) -> None:
    """The range is of (block, tile)."""
    pitch, taps = gather.width.pitch, taps_of(gather)
    staged, biases = work, work + blocks.staged
    weights, sums = biases + pitch, biases + (taps + 1) * pitch
    offsets, starts = tables, tables + taps
    places = starts + (blocks.windows + SPARE_ROWS)
    addresses = places + (blocks.windows + SPARE_ROWS)
    for tap in range(taps):
        offsets[tap] = tap_offset(gather, tap)

    for number in range(first, last):
        block = quotient(number, blocks.tiles)
        index, channel = number - block * blocks.tiles, block * pitch
        tile, channels = numbered_tile(gather, index), minimum(gather.channels.groups - channel, pitch)
        if index == 0 or number == first:
            start_sums(biases, pitch, 1, channels, from_cell(bias, 0, channel))
            fill(weights, taps * pitch, 0)
            for tap in range(taps):
                copy_matrix(
                    Strided(weights + tap * pitch, 0, 1), _across_groups(gather, weight, channel, tap), 1, channels
                )
        stage_source(gather, tile, source, channel, channels, staged)
        list_windows(gather, tile, starts)
        is_direct = gather.channels.target_step == 1 and channels % lanes_of(work) == 0
        results = target_line(gather, tile, target, channel, 0).data if is_direct else sums
        _list_places(gather, tile, target, is_direct, places)
        end_rows(starts, places, windows_in(tile), 0)  # the spare windows repeat the first
        ahead = (
            Ahead(addresses, 0)
            if is_direct
            else and_target(Ahead(addresses, 0), gather, tile, target, channel, channels)
        )
        if index + 1 < blocks.tiles:
            ahead = and_source(ahead, gather, numbered_tile(gather, index + 1), source, channel, channels)

        steps = quotient(windows_in(tile) + SPARE_ROWS - 1, SPARE_ROWS)
        rate = pace(ahead, steps)
        for step in range(steps):
            fetch(ahead, rate, step)
            windows = _windows(staged, starts + step * SPARE_ROWS)
            for at in range(0, channels, lanes_of(work)):
                column = _repeated(load(biases + at))
                for tap in range(taps):
                    column = _plus_tap(column, windows, offsets[tap] + at, load(weights + (tap * pitch + at)))
                _store_column(results + at, places + step * SPARE_ROWS, column)
        if not is_direct:
            exchange(gather, tile, target, channel, channels, Strided(sums, pitch, 1), 0, True)


@inlined
def _add_products(sums: Pointer, cells: Pointer, starts: Pointer, held: Pointer, pitch: int, count: int) -> None:
    """For two registers of groups. Alternate windows add to two sums, to hide the latency of one."""
    even = odd = splat(sums, 0, 2)
    for window in range(count):
        even, odd = odd, multiply_add(load(cells + starts[window], 2), load(held + window * pitch, 2), even)
    store(sums, load(sums, 2) + (even + odd))


@range_kernel
def weigh_depthwise(
    gather: Gather,
    source: Pointer,
    target: Pointer,
    out: Pointer,
    blocks: Blocks,
    work: Any,
    tables: Any,
    first: int,
    last: int,
) -> None:
    """The weight's gradient. The range is of (part, block), and each part has a result of its own."""
    pitch, taps = gather.width.pitch, taps_of(gather)
    staged, sums = work, work + blocks.staged
    held, starts = sums + taps * pitch, tables
    for number in range(first, last):
        part = quotient(number, blocks.number)
        channel = (number - part * blocks.number) * pitch
        channels = minimum(gather.channels.groups - channel, pitch)
        fill(sums, (taps + blocks.windows) * pitch, 0)
        for index in range(
            quotient(blocks.tiles * part, blocks.parts), quotient(blocks.tiles * (part + 1), blocks.parts)
        ):
            tile = numbered_tile(gather, index)
            stage_source(gather, tile, source, channel, channels, staged)
            list_windows(gather, tile, starts)
            exchange(gather, tile, target, channel, channels, Strided(held, pitch, 1), 0, False)
            for at in range(0, channels, lanes_of(work, 2)):
                for tap in range(taps):
                    cells = staged + (tap_offset(gather, tap) + at)
                    _add_products(sums + (tap * pitch + at), cells, starts, held + at, pitch, windows_in(tile))
        for tap in range(taps):
            result = _across_groups(gather, out + part * blocks.weight_size, channel, tap)
            copy_matrix(result, Strided(sums + tap * pitch, 0, 1), 1, channels)
