"""Moves a tile between the arrays and a thread's workspace, where it is padded and its channels come last."""

from ..lang.jit import helper, inlined
from ..lang.values import Pointer
from ..lang.vector import maximum, minimum, quotient
from ..products.epilogue import Epilogue, finish_matrix
from ..products.prefetch import PrefetchQueue, enqueue_matrix
from ..products.strided import Strided, copy_matrix, from_cell
from ..runs import fill
from ..windows import unravel
from .geometry import (
    Gather,
    Tile,
    Track,
    lines_per_run,
    staged_cells,
    target_line,
    target_offset,
    window_pitch,
)


@inlined
def _coordinate(track: Track, first_window: int, cell: int) -> int:
    """Return a staged cell's coordinate in the source, which may lie in the padding."""
    start = first_window * track.stride - track.before
    if not track.by_tap:
        return start + cell
    tap: int = quotient(cell, track.tile)
    return start + tap * track.dilation + (cell - tap * track.tile) * track.stride


@inlined
def real_cells(track: Track, first_window: int, windows: int, run: int) -> tuple[int, int, int, int]:
    """Return a staged run's starting coordinate, its length, and the cells [first, last) that aren't padding."""
    start = first_window * track.stride - track.before + run * track.dilation
    step = track.stride if track.by_tap else 1
    length = windows if track.by_tap else staged_cells(track, windows)
    first = minimum(quotient(maximum(-start, 0) + step - 1, step), length)
    last = minimum(quotient(maximum(track.size - start, 0) + step - 1, step), length)
    return start, length, first, maximum(first, last)


@inlined
def _stage_line(width: Track, tile: Tile, line: Strided, channels: int, staged: Pointer) -> None:
    pitch = width.pitch
    step = width.stride if width.by_tap else 1
    for run in range(width.taps if width.by_tap else 1):
        start, length, first, last = real_cells(width, tile.column, tile.columns, run)
        cells = Strided(
            line.data + (start + first * step) * line.row_stride, line.row_stride * step, line.column_stride
        )
        if channels < pitch:  # subnormal leftovers would be slow
            fill(staged, length * pitch, 0)
        else:
            fill(staged, first * pitch, 0)
            fill(staged + last * pitch, (length - last) * pitch, 0)
        copy_matrix(Strided(staged + first * pitch, pitch, 1), cells, last - first, channels)
        staged += width.tile * pitch


@inlined
def _source_line(gather: Gather, source: Pointer, image: int, layer: int, line: int, channel: int) -> Strided:
    start = image * gather.batch.source_step + layer * gather.depth.source_step + line * gather.height.source_step
    step = gather.channels.source_step
    return Strided(source + (start + channel * step), gather.width.source_step, step)


@inlined
def source_corner(gather: Gather, tile: Tile, source: Pointer, channel: int) -> Pointer:
    """Return the first input of a tile, which must not meet the padding."""
    layer = _coordinate(gather.depth, tile.layer, 0)
    line = _coordinate(gather.height, tile.line, 0)
    cells = _source_line(gather, source, tile.image, layer, line, channel)
    corner: Pointer = from_cell(cells, _coordinate(gather.width, tile.column, 0), 0).data
    return corner


@helper
def stage_source(gather: Gather, tile: Tile, source: Pointer, channel: int, channels: int, staged: Pointer) -> None:
    """Copy the cells that a tile reads to `staged`, with the padding as zeros and `channels` channels last."""
    depth = gather.depth
    height = gather.height
    width = gather.width
    for image in range(tile.images):
        for i in range(staged_cells(depth, tile.layers)):
            layer = _coordinate(depth, tile.layer, i)
            for j in range(staged_cells(height, tile.lines)):
                line = _coordinate(height, tile.line, j)
                cells = staged + (image * gather.batch.pitch + i * depth.pitch + j * height.pitch)
                if 0 <= layer < depth.size and 0 <= line < height.size:
                    real = _source_line(gather, source, tile.image + image, layer, line, channel)
                    _stage_line(width, tile, real, channels, cells)
                else:
                    fill(cells, height.pitch, 0)


@helper
def enqueue_source(
    queue: PrefetchQueue, gather: Gather, tile: Tile, source: Pointer, channel: int, channels: int
) -> PrefetchQueue:
    """Queue about what `stage_source` will read: along each axis, the first run."""
    depth = gather.depth
    height = gather.height
    width = gather.width
    layer, _, first_layer, last_layer = real_cells(depth, tile.layer, tile.layers, 0)
    line, _, first_line, last_line = real_cells(height, tile.line, tile.lines, 0)
    column, _, first, last = real_cells(width, tile.column, tile.columns, 0)
    if depth.by_tap or (width.by_tap and width.stride > 1):
        return queue
    cells = last - first
    line_step = height.stride if height.by_tap else 1
    if line_step == 1 and height.source_step == cells * width.source_step:
        cells *= last_line - first_line  # the lines are one run
        last_line = first_line + 1
    for image in range(tile.image, tile.image + tile.images):
        for i in range(first_layer, last_layer):
            for j in range(first_line, last_line):
                real = _source_line(gather, source, image, layer + i, line + j * line_step, channel)
                queue = enqueue_matrix(queue, from_cell(real, column + first, 0), cells, channels)
    return queue


@helper
def enqueue_target(
    queue: PrefetchQueue, gather: Gather, tile: Tile, target: Pointer, channel: int, channels: int
) -> PrefetchQueue:
    """Queue the cells of the target that a tile will write."""
    together = lines_per_run(gather, tile)
    for line in range(0, tile.images * tile.layers * tile.lines, together):
        queue = enqueue_matrix(
            queue, target_line(gather, tile, target, channel, line), together * tile.columns, channels
        )
    return queue


@inlined
def staged_line(gather: Gather, tile: Tile, number: int) -> int:
    """Return where the first window of one of the tile's lines starts."""
    image, layer, line = unravel(number, tile.layers, tile.lines)
    return image * gather.batch.pitch + layer * window_pitch(gather.depth) + line * window_pitch(gather.height)


@helper
def list_windows(gather: Gather, tile: Tile, starts: Pointer) -> None:
    """Write where each of the tile's windows starts in the staged source."""
    for line in range(tile.images * tile.layers * tile.lines):
        start = staged_line(gather, tile, line)
        for column in range(tile.columns):
            starts[line * tile.columns + column] = start + column * window_pitch(gather.width)


@helper
def load_target(gather: Gather, tile: Tile, target: Pointer, channel: int, channels: int, held: Strided) -> None:
    """Copy a tile of the target into `held`, (windows, channels)."""
    together = lines_per_run(gather, tile)
    for line in range(0, tile.images * tile.layers * tile.lines, together):
        cells = target_line(gather, tile, target, channel, line)
        copy_matrix(from_cell(held, line * tile.columns, 0), cells, together * tile.columns, channels)


@helper
def finish_tile(
    gather: Gather,
    tile: Tile,
    epilogue: Epilogue,
    target: Pointer,
    channel: int,
    channels: int,
    sums: Strided,
    gap: int,
) -> None:
    """Run the epilogue on `sums`, (windows, channels), whose lines have `gap` unused windows between them."""
    together = 1 if gap else lines_per_run(gather, tile)
    for line in range(0, tile.images * tile.layers * tile.lines, together):
        results = target_line(gather, tile, target, channel, line)
        residual = epilogue.residual + target_offset(gather, tile, channel, line)
        line_sums = from_cell(sums, line * (tile.columns + gap), 0)
        finish_matrix(epilogue, results, residual, line_sums, together * tile.columns, channels, channel)
