"""A gather whose groups are depthwise, or so narrow that several lie side by side in a register.

It reads and writes channels-last arrays in place, and a window multiplies only the taps that aren't padding. A group
has as many outputs as inputs, a power of two. So lane `c` meets each input of its group as lane `c ^ turn`.
"""

from typing import Any

from ..lang.jit import Fixed, helper, inlined, merged
from ..lang.memory import int_scratch, lanes_of, load, prefetch, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector
from ..lang.vector import lane_count, minimum, multiply_add, shuffle
from ..products.epilogue import Epilogue, Patch, finish
from ..products.panels import in_register
from ..products.strided import Strided, copy_matrix
from ..runtime.launch import range_kernel
from ..windows import Slide, real_taps, unravel
from .geometry import Gather, Tile, Track, tap_weights, taps_of, target_offset

_WINDOWS = 8  # that meet one column of weights while it is in the first-level cache


def workspace(gather: Gather, pitch: int) -> tuple[int, int]:
    """Elements and int64s."""
    return (taps_of(gather) * gather.channels.inputs + _WINDOWS) * pitch, 2 * taps_of(gather) * (_WINDOWS + 1)


@helper
def _load_weights(held: Pointer, gather: Gather, weight: Pointer, pitch: int) -> None:
    """(taps, turns, pitch)."""
    size, groups, step = gather.channels.inputs, gather.channels.groups, gather.channels.group_step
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
    """For each tap in these ranges, its offsets among the source and the held weights. Returns how many there are."""
    depth, height, width, count = gather.depth, gather.height, gather.width, 0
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


@merged
def _sum_column(piece: Any, weights: Pointer, lists: Any, at: int, size: int, registers: int) -> int:
    """Some registers of channels, for each window of a piece. Returns how many channels that is."""
    (cells, step, sums, pitch, rows, later_cells, later_results, result_step), (taps, starts, stops) = piece, lists
    for row in range(rows):
        total = splat(sums, 0, registers)
        for line in range(at, at + lanes_of(sums, registers), lanes_of(sums)):
            prefetch(later_cells + (row * step + line))
            prefetch(later_results + (row * result_step + line))
        window, column = cells + (row * step + at), weights + at
        for tap in range(starts[row], stops[row], 2):
            total = _plus_tap(total, window + taps[tap], column + taps[tap + 1], pitch, size)
        store(sums + (row * pitch + at), total)
    return lanes_of(sums, registers)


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
    """For at least a register of channels, in groups of `size`. The range is of the target's lines."""
    depth, height, width, lanes = gather.depth, gather.height, gather.width, lanes_of(held)
    channels, step, room = gather.channels.groups * size.value, width.stride * width.source_step, 2 * taps_of(gather)
    _load_weights(held, gather, weight, pitch)
    sums, places = held + taps_of(gather) * size.value * pitch, int_scratch(_WINDOWS)
    starts, stops = int_scratch(_WINDOWS), int_scratch(_WINDOWS)
    for row in range(_WINDOWS):
        places[row] = row * width.target_step
    next_line = ((height.taps - 1) * height.dilation + height.stride) * height.source_step

    for number in range(first, last):
        image, layer, line = unravel(number, depth.windows, height.windows)
        layers, lines = _real_taps(depth, layer), _real_taps(height, line)
        whole = _list_taps(taps, gather, pitch, layers, lines, (0, width.taps))
        corner = image * gather.batch.source_step + (layer * depth.stride - depth.before) * depth.source_step
        corner += (line * height.stride - height.before) * height.source_step - width.before * width.source_step
        start = target_offset(gather, Tile(image, layer, line, 0, 1, 1, 1, width.windows), 0, 0)
        for top in range(0, width.windows, _WINDOWS):
            rows, place = minimum(width.windows - top, _WINDOWS), start + top * width.target_step
            for row in range(rows):
                columns, own = _real_taps(width, top + row), (row + 1) * room
                starts[row], stops[row] = 0, 2 * whole
                if columns[1] - columns[0] < width.taps:
                    starts[row], stops[row] = (
                        own,
                        own + 2 * _list_taps(taps + own, gather, pitch, layers, lines, columns),
                    )
            cells, results, done = source + (corner + top * step), target + place, 0
            piece = cells, step, sums, pitch, rows, cells + next_line, results + height.target_step, width.target_step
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
