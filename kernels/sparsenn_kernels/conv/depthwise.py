"""A gather whose groups have one input and one output each. The vectors lie along the groups."""

from typing import Any, NamedTuple

from ..lang.jit import inlined
from ..lang.memory import lanes_of, load, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector
from ..lang.vector import minimum, multiply_add, quotient
from ..products.epilogue import Epilogue
from ..products.prefetch import QUEUE_CAPACITY, PrefetchQueue, prefetch_rate, prefetch_step
from ..products.register_tile import SPARE_ROWS
from ..products.strided import Strided, copy_matrix
from ..runs import fill
from ..runtime.launch import range_kernel
from .geometry import (
    Gather,
    numbered_tile,
    tap_offset,
    tap_weights,
    taps_of,
    windows_in,
)
from .tiles import enqueue_source, enqueue_target, finish_tile, list_windows, load_target, stage_source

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
    """Return the sizes of the kernels' `work` and `tables`."""
    rows = blocks.windows + SPARE_ROWS + taps_of(gather)
    return blocks.staged + (rows + 1) * gather.width.pitch, rows + QUEUE_CAPACITY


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
def _store_column(target: Pointer, step: int, column: Column) -> None:
    for index, values in enumerate(column):
        store(target + step * index, values)


@inlined
def _across_groups(gather: Gather, weight: Pointer, channel: int, tap: int) -> Strided:
    return Strided(tap_weights(gather, weight, channel, tap).data, 0, gather.channels.group_step)


@inlined
def _load_weights(held: Pointer, gather: Gather, weight: Pointer, channel: int, channels: int, pitch: int) -> None:
    """Copy the weights of some channels to `held`, as (taps, pitch)."""
    if channels < pitch:
        fill(held, taps_of(gather) * pitch, 0)
    for tap in range(taps_of(gather)):
        copy_matrix(Strided(held + tap * pitch, 0, 1), _across_groups(gather, weight, channel, tap), 1, channels)


@range_kernel
def gather_depthwise(
    gather: Gather,
    source: Pointer,
    weight: Pointer,
    epilogue: Epilogue,
    target: Pointer,
    blocks: Blocks,
    work: Any,
    tables: Any,
    first: int,
    last: int,
) -> None:
    """Compute jobs [first, last), numbered by (block of channels, tile)."""
    pitch = gather.width.pitch
    taps = taps_of(gather)
    staged = work
    weights = work + blocks.staged
    sums = weights + taps * pitch
    offsets = tables
    starts = tables + taps
    addresses = starts + (blocks.windows + SPARE_ROWS)
    for tap in range(taps):
        offsets[tap] = tap_offset(gather, tap)

    for number in range(first, last):
        block = quotient(number, blocks.tiles)
        index = number - block * blocks.tiles
        channel = block * pitch
        tile = numbered_tile(gather, index)
        channels = minimum(gather.channels.groups - channel, pitch)
        if index == 0 or number == first:
            _load_weights(weights, gather, weight, channel, channels, pitch)
        stage_source(gather, tile, source, channel, channels, staged)
        list_windows(gather, tile, starts)
        fill(starts + windows_in(tile), SPARE_ROWS, 0)
        queue = enqueue_target(PrefetchQueue(addresses, 0), gather, tile, target, channel, channels)
        if index + 1 < blocks.tiles:
            queue = enqueue_source(queue, gather, numbered_tile(gather, index + 1), source, channel, channels)

        steps = quotient(windows_in(tile) + SPARE_ROWS - 1, SPARE_ROWS)
        rate = prefetch_rate(queue, steps)
        for step in range(steps):
            prefetch_step(queue, rate, step)
            windows = _windows(staged, starts + step * SPARE_ROWS)
            for at in range(0, channels, lanes_of(work)):
                column = _repeated(splat(work, 0))
                for tap in range(taps):
                    column = _plus_tap(column, windows, offsets[tap] + at, load(weights + (tap * pitch + at)))
                _store_column(sums + (step * SPARE_ROWS * pitch + at), pitch, column)
        finish_tile(gather, tile, epilogue, target, channel, channels, Strided(sums, pitch, 1), 0)


@inlined
def _add_products(sums: Pointer, cells: Pointer, starts: Pointer, held: Pointer, pitch: int, count: int) -> None:
    """Add one tap's gradient for two registers of groups. Windows alternate between two sums, to hide latency."""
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
    """Compute the weight's gradient. The range is of (part, block), and each part has a result of its own."""
    pitch = gather.width.pitch
    taps = taps_of(gather)
    staged = work
    sums = work + blocks.staged
    held = sums + taps * pitch
    starts = tables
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
            load_target(gather, tile, target, channel, channels, Strided(held, pitch, 1))
            for at in range(0, channels, lanes_of(work, 2)):
                for tap in range(taps):
                    cells = staged + (tap_offset(gather, tap) + at)
                    _add_products(sums + (tap * pitch + at), cells, starts, held + at, pitch, windows_in(tile))
        for tap in range(taps):
            result = _across_groups(gather, out + part * blocks.weight_size, channel, tap)
            copy_matrix(result, Strided(sums + tap * pitch, 0, 1), 1, channels)
