"""A gather whose groups are depthwise, or so narrow that several lie side by side in a register.

It reads and writes channels-last arrays in place, and a window multiplies only the taps that aren't padding. A group
has as many outputs as inputs, a power of two. So lane `c` meets each input of its group as lane `c ^ turn`.
"""

from typing import Any, NamedTuple

from ..lang.jit import Fixed, helper, inlined, merged
from ..lang.memory import int_scratch, lanes_of, load, prefetch, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector
from ..lang.vector import lane_count, minimum, multiply_add, shuffle
from ..products.epilogue import Epilogue, Patch, finish
from ..products.register_tile import in_register
from ..products.strided import Strided, copy_matrix
from ..runtime.launch import range_kernel
from ..windows import Slide, real_taps, unravel
from .geometry import Gather, Tile, Track, tap_weights, taps_of, target_offset

_WINDOWS = 8  # that meet one column of weights while it is in the first-level cache


def workspace(gather: Gather, pitch: int) -> tuple[int, int]:
    """Return the sizes of the kernel's `held` and `taps`."""
    return (taps_of(gather) * gather.channels.inputs + _WINDOWS) * pitch, 2 * taps_of(gather) * (_WINDOWS + 1)


@helper
def _load_weights(held: Pointer, gather: Gather, weight: Pointer, pitch: int) -> None:
    """Copy the weights to `held`, as (taps, turns, pitch)."""
    size = gather.channels.inputs
    groups = gather.channels.groups
    step = gather.channels.group_step
    for tap in range(taps_of(gather)):
        first = tap_weights(gather, weight, 0, tap)
        for turn in range(size):
            for output in range(size):
                cells = first.data + ((output ^ turn) * first.row_stride + output * first.column_stride)
                to = held + ((tap * size + turn) * pitch + output)
                copy_matrix(Strided(to, 0, size), Strided(cells, 0, step), 1, groups)


@inlined
def _real_taps(track: Track, window: int) -> tuple[int, int]:
    return real_taps(Slide(track.size, track.windows, track.taps, track.stride, track.before, track.dilation), window)


@helper
def _list_taps(taps: Pointer, gather: Gather, pitch: int, layers: Any, lines: Any, columns: Any) -> int:
    """Write the offsets in the source and in the held weights of each tap in these ranges. Return their number."""
    depth = gather.depth
    height = gather.height
    width = gather.width
    count = 0
    for i in range(layers[0], layers[1]):
        for j in range(lines[0], lines[1]):
            for k in range(columns[0], columns[1]):
                line = i * depth.dilation * depth.source_step + j * height.dilation * height.source_step
                taps[2 * count] = line + k * width.dilation * width.source_step
                taps[2 * count + 1] = ((i * height.taps + j) * width.taps + k) * gather.channels.inputs * pitch
                count += 1
    return count


@primitive
def _plus_tap(total: Vector, cells: Pointer, weights: Pointer, pitch: int, size: int) -> Any:
    registers = lane_count(total) // lanes_of(cells)
    values = load(in_register(cells), registers)
    for turn in range(size):
        turned = shuffle(values, values, [lane ^ turn for lane in range(lane_count(values))])
        total = multiply_add(turned, load(in_register(weights + pitch * turn), registers), total)
    return total


class _Piece(NamedTuple):
    """A few neighbouring windows of one line."""

    cells: Any  # the first window's inputs
    step: int  # to the next window's
    sums: Any  # (rows, pitch)
    pitch: int
    rows: int
    next_cells: Any  # what the next line will read and write, which is prefetched
    next_results: Any
    result_step: int


@merged
def _sum_column(piece: _Piece, weights: Pointer, lists: Any, at: int, size: int, registers: int) -> int:
    """Sum some registers of channels, from `at`, for each window of a piece. Return how many channels that is."""
    taps, starts, stops = lists
    for row in range(piece.rows):
        for line in range(at, at + lanes_of(weights, registers), lanes_of(weights)):
            prefetch(piece.next_cells + (row * piece.step + line))
            prefetch(piece.next_results + (row * piece.result_step + line))
        total = splat(weights, 0, registers)
        window = piece.cells + (row * piece.step + at)
        column = weights + at
        for tap in range(starts[row], stops[row], 2):
            total = _plus_tap(total, window + taps[tap], column + taps[tap + 1], piece.pitch, size)
        store(piece.sums + (row * piece.pitch + at), total)
    return lanes_of(weights, registers)


@range_kernel
def gather_narrow_groups(
    gather: Gather,
    source: Pointer,
    weight: Pointer,
    epilogue: Epilogue,
    target: Pointer,
    size: Fixed,
    pitch: int,
    held: Any,
    taps: Any,
    first: int,
    last: int,
) -> None:
    """Compute lines [first, last) of the target. There is at least a register of channels, in groups of `size`."""
    depth = gather.depth
    height = gather.height
    width = gather.width
    lanes = lanes_of(held)
    channels = gather.channels.groups * size.value
    step = width.stride * width.source_step
    room = 2 * taps_of(gather)
    _load_weights(held, gather, weight, pitch)
    sums = held + taps_of(gather) * size.value * pitch
    places = int_scratch(_WINDOWS)
    starts = int_scratch(_WINDOWS)
    stops = int_scratch(_WINDOWS)
    for row in range(_WINDOWS):
        places[row] = row * width.target_step
    next_line = ((height.taps - 1) * height.dilation + height.stride) * height.source_step

    for number in range(first, last):
        image, layer, line = unravel(number, depth.windows, height.windows)
        layers = _real_taps(depth, layer)
        lines = _real_taps(height, line)
        whole = _list_taps(taps, gather, pitch, layers, lines, (0, width.taps))
        corner = image * gather.batch.source_step + (layer * depth.stride - depth.before) * depth.source_step
        corner += (line * height.stride - height.before) * height.source_step - width.before * width.source_step
        start = target_offset(gather, Tile(image, layer, line, 0, 1, 1, 1, width.windows), 0, 0)
        for top in range(0, width.windows, _WINDOWS):
            rows = minimum(width.windows - top, _WINDOWS)
            place = start + top * width.target_step
            for row in range(rows):
                columns = _real_taps(width, top + row)
                own = (row + 1) * room
                starts[row] = 0
                stops[row] = 2 * whole
                if columns[1] - columns[0] < width.taps:
                    starts[row] = own
                    stops[row] = own + 2 * _list_taps(taps + own, gather, pitch, layers, lines, columns)
            cells = source + (corner + top * step)
            results = target + place
            done = 0
            piece = _Piece(
                cells=cells,
                step=step,
                sums=sums,
                pitch=pitch,
                rows=rows,
                next_cells=cells + next_line,
                next_results=results + height.target_step,
                result_step=width.target_step,
            )
            while done < channels:
                if done + 4 * lanes <= channels:
                    done += _sum_column(piece, held, (taps, starts, stops), done, size.value, 4)
                elif done + 2 * lanes <= channels:
                    done += _sum_column(piece, held, (taps, starts, stops), done, size.value, 2)
                else:  # the last register overlaps the one before
                    done += _sum_column(
                        piece, held, (taps, starts, stops), minimum(done, channels - lanes), size.value, 1
                    )
            finish(epilogue, Patch(sums, pitch, results, epilogue.residual + place, places, rows, channels, 0, 0))
