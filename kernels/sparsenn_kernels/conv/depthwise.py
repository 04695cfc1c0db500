"""A gather whose groups have one input and one output each. The vectors lie along the groups."""

from typing import Any, NamedTuple

from ..lang.jit import inlined
from ..lang.memory import lanes_of, load, prefetch, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector
from ..lang.vector import minimum, multiply_add, quotient
from ..products.ahead import MOST_AHEAD, Ahead, fetch, pace
from ..products.epilogue import Epilogue, finish_matrix
from ..products.panels import SPARE_ROWS
from ..products.strided import Strided, copy_matrix
from ..runs import fill
from ..runtime.launch import range_kernel
from ..windows import Slide, real_taps, unravel
from .geometry import (
    Gather,
    Tile,
    Track,
    numbered_tile,
    tap_offset,
    tap_weights,
    taps_of,
    target_offset,
    windows_in,
)
from .tiles import and_source, and_target, deliver, list_windows, load_target, stage_source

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
    return blocks.staged + (rows + 1) * gather.width.pitch, rows + MOST_AHEAD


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
    """(taps, pitch)."""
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
    """The range is of (block, tile)."""
    pitch, taps = gather.width.pitch, taps_of(gather)
    staged, weights = work, work + blocks.staged
    sums = weights + taps * pitch
    offsets, starts = tables, tables + taps
    addresses = starts + (blocks.windows + SPARE_ROWS)
    for tap in range(taps):
        offsets[tap] = tap_offset(gather, tap)

    for number in range(first, last):
        block = quotient(number, blocks.tiles)
        index, channel = number - block * blocks.tiles, block * pitch
        tile, channels = numbered_tile(gather, index), minimum(gather.channels.groups - channel, pitch)
        if index == 0 or number == first:
            _load_weights(weights, gather, weight, channel, channels, pitch)
        stage_source(gather, tile, source, channel, channels, staged)
        list_windows(gather, tile, starts)
        fill(starts + windows_in(tile), SPARE_ROWS, 0)
        ahead = and_target(Ahead(addresses, 0), gather, tile, target, channel, channels)
        if index + 1 < blocks.tiles:
            ahead = and_source(ahead, gather, numbered_tile(gather, index + 1), source, channel, channels)

        steps = quotient(windows_in(tile) + SPARE_ROWS - 1, SPARE_ROWS)
        rate = pace(ahead, steps)
        for step in range(steps):
            fetch(ahead, rate, step)
            windows = _windows(staged, starts + step * SPARE_ROWS)
            for at in range(0, channels, lanes_of(work)):
                column = _repeated(splat(work, 0))
                for tap in range(taps):
                    column = _plus_tap(column, windows, offsets[tap] + at, load(weights + (tap * pitch + at)))
                _store_column(sums + (step * SPARE_ROWS * pitch + at), pitch, column)
        deliver(gather, tile, epilogue, target, channel, channels, Strided(sums, pitch, 1), 0)


@primitive
def _evenly(cells: Pointer, step: int) -> tuple[Pointer, ...]:
    return tuple(cells + step * index for index in range(SPARE_ROWS))


@primitive
def _prefetch_all(windows: tuple[Pointer, ...], at: int) -> None:
    for cells in windows:
        prefetch(cells + at)


@inlined
def _real_taps(track: Track, window: int) -> tuple[int, int]:
    return real_taps(Slide(track.size, track.windows, track.taps, track.stride, track.before, track.dilation), window)


@inlined
def inside_windows(track: Track) -> tuple[int, int]:
    """The windows [first, last) that hold no padding."""
    first = (track.before + track.stride - 1) // track.stride
    last = (track.size + track.before - (track.taps - 1) * track.dilation - 1) // track.stride + 1
    return first if first > 0 else 0, last if last < track.windows else track.windows


@range_kernel
def gather_depthwise_in_place(
    gather: Gather,
    source: Pointer,
    weight: Pointer,
    epilogue: Epilogue,
    target: Pointer,
    pitch: int,
    held: Any,
    first: int,
    last: int,
) -> None:
    """For at least a register of channels, which come last in both arrays. The range is of the target's lines.

    Windows go SPARE_ROWS at a time, or one by one beside the padding, which is left out.
    """
    depth, height, width, groups, lanes = (
        gather.depth,
        gather.height,
        gather.width,
        gather.channels.groups,
        lanes_of(held),
    )
    _load_weights(held, gather, weight, 0, groups, pitch)
    sums = held + taps_of(gather) * pitch
    first_inside, last_inside = inside_windows(width)
    for number in range(first, last):
        image, layer, line = unravel(number, depth.windows, height.windows)
        (first_layer, last_layer), (first_line, last_line) = _real_taps(depth, layer), _real_taps(height, line)
        corner = image * gather.batch.source_step + (layer * depth.stride - depth.before) * depth.source_step
        corner += (line * height.stride - height.before) * height.source_step
        place = target_offset(gather, Tile(image, layer, line, 0, 1, 1, 1, width.windows), 0, 0)
        results, added, window = target + place, epilogue.residual + place, 0
        while window < width.windows:
            count = SPARE_ROWS if first_inside <= window < last_inside >= first_inside + SPARE_ROWS else 1
            done, window = window, minimum(window, last_inside - SPARE_ROWS) if count > 1 else window  # may overlap
            first_tap, last_tap = _real_taps(width, window)
            start = source + (corner + (window * width.stride - width.before) * width.source_step)
            for channel in range(0, groups, lanes):
                at = minimum(channel, groups - lanes)  # the last register overlaps the one before
                windows, column = (
                    _evenly(start + at, width.stride * width.source_step * (count > 1)),
                    _repeated(splat(held, 0)),
                )
                _prefetch_all(windows, ((last_line - 1) * height.dilation + height.stride) * height.source_step)
                _prefetch_all(
                    _evenly(results + (window * width.target_step + at), width.target_step),
                    SPARE_ROWS * width.target_step,
                )
                for i in range(first_layer, last_layer):
                    for j in range(first_line, last_line):
                        row = i * depth.dilation * depth.source_step + j * height.dilation * height.source_step
                        weights = held + ((i * height.taps + j) * width.taps * pitch + at)
                        for k in range(first_tap, last_tap):
                            column = _plus_tap(
                                column, windows, row + k * width.dilation * width.source_step, load(weights + k * pitch)
                            )
                _store_column(sums + at, pitch, column)
            to, new = Strided(results + done * width.target_step, width.target_step, 1), sums + (done - window) * pitch
            rows = window + count - done
            finish_matrix(epilogue, to, added + done * width.target_step, Strided(new, pitch, 1), rows, groups, 0)
            window += count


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
            load_target(gather, tile, target, channel, channels, Strided(held, pitch, 1))
            for at in range(0, channels, lanes_of(work, 2)):
                for tap in range(taps):
                    cells = staged + (tap_offset(gather, tap) + at)
                    _add_products(sums + (tap * pitch + at), cells, starts, held + at, pitch, windows_in(tile))
        for tap in range(taps):
            result = _across_groups(gather, out + part * blocks.weight_size, channel, tap)
            copy_matrix(result, Strided(sums + tap * pitch, 0, 1), 1, channels)
