"""A gather that follows the entries of a CSR source, one sample at a time.

Each entry meets a row of weights for each window that holds it. A sample's target is held with its channels last, so
that both are contiguous.
"""

from typing import Any, NamedTuple

from ..csr import Csr, entry_at
from ..lang.jit import inlined
from ..lang.memory import aligned, lanes_of, load, load_like, store
from ..lang.values import Pointer
from ..lang.vector import maximum, minimum, multiply_add, quotient
from ..products.epilogue import Epilogue
from ..products.strided import Strided, from_cell
from ..runs import fill
from ..runtime.launch import range_kernel
from ..windows import unravel
from .geometry import Gather, Tile, Track, tap_weights, taps_of, windows_in
from .tiles import finish_tile, load_target


class Sample(NamedTuple):
    channels_last: bool  # the order of the source's positions
    pitch: int  # a group's outputs, padded to whole registers
    strip: int  # how many of them lie together among the weights
    parts: int  # of the samples, for the weight's gradient
    weight_size: int


@inlined
def _whole(gather: Gather, image: int) -> Tile:
    return Tile(image, 0, 0, 0, 1, gather.depth.windows, gather.height.windows, gather.width.windows)


@inlined
def _window(track: Track, coordinate: int, tap: int) -> int:
    """Return the window whose tap reads this cell, or -1."""
    reach = coordinate + track.before - tap * track.dilation
    window = reach if track.stride == 1 else quotient(maximum(reach, 0), track.stride)
    return window if reach >= 0 and window * track.stride == reach and window < track.windows else -1


@inlined
def _add_scaled(sums: Pointer, value: Any, factors: Pointer, count: int) -> None:
    for at in range(0, count, lanes_of(factors)):
        row = load(factors + at)
        store(sums + at, multiply_add(value, row, load_like(row, sums + at)))


@inlined
def _meet_windows(
    gather: Gather, sample: Sample, position: int, value: Any, held: Pointer, weights: Pointer, weighs: bool
) -> None:
    """Add one entry's products to `held`, or for the weight's gradient (`weighs`), to `weights`.

    `held` is (groups, windows, pitch), and `weights` (groups, strips, taps, inputs, a strip's width).
    """
    depth = gather.depth
    height = gather.height
    width = gather.width
    channels = gather.channels
    inner = channels.groups * channels.inputs if sample.channels_last else depth.size * height.size * width.size
    outer = quotient(position, inner)
    cell, channel = (outer, position - outer * inner) if sample.channels_last else (position - outer * inner, outer)
    layer, line, column = unravel(cell, height.size, width.size)
    group = 0 if channels.groups == 1 else quotient(channel, channels.inputs)
    held += group * depth.windows * height.windows * width.windows * sample.pitch
    all_rows = taps_of(gather) * channels.inputs
    first_row = channel - group * channels.inputs
    if group:
        weights += group * quotient(sample.pitch + sample.strip - 1, sample.strip) * sample.strip * all_rows
    for i in range(depth.taps):
        d = _window(depth, layer, i)
        for j in range(height.taps if d >= 0 else 0):
            h = _window(height, line, j)
            for k in range(width.taps if h >= 0 else 0):
                w = _window(width, column, k)
                if w < 0:
                    continue
                outputs = held + ((d * height.windows + h) * width.windows + w) * sample.pitch
                row = ((i * height.taps + j) * width.taps + k) * channels.inputs + first_row
                start = 0
                while start < sample.pitch:
                    size = minimum(sample.pitch - start, sample.strip)
                    factors = weights + (start * all_rows + row * sample.strip)
                    if weighs:
                        _add_scaled(factors, value, outputs + start, size)
                    else:
                        _add_scaled(outputs + start, value, factors, size)
                    start += size


@inlined
def _meet_entries(
    gather: Gather, sample: Sample, x: Csr, image: int, held: Pointer, weights: Pointer, weighs: bool
) -> None:
    size = quotient(x.rows * x.columns, gather.batch.size)
    start = image * size
    stop = (image + 1) * size
    first = entry_at(x, start)
    last = entry_at(x, stop)
    for row in range(quotient(start, x.columns), quotient(stop - 1, x.columns) + 1):
        for entry in range(maximum(x.indptr[row], first), minimum(x.indptr[row + 1], last)):
            _meet_windows(
                gather, sample, row * x.columns + x.indices[entry] - start, x.data[entry], held, weights, weighs
            )


@inlined
def _held_group(tile: Tile, held: Pointer, pitch: int, group: int) -> Strided:
    return Strided(held + group * windows_in(tile) * pitch, pitch, 1)


@range_kernel
def gather_entries(
    gather: Gather,
    x: Csr,
    packed: Pointer,
    epilogue: Epilogue,
    target: Pointer,
    sample: Sample,
    held: Any,
    first: int,
    last: int,
) -> None:
    outputs = gather.channels.outputs
    for image in range(first, last):
        tile = _whole(gather, image)
        fill(held, gather.channels.groups * windows_in(tile) * sample.pitch, 0)
        _meet_entries(gather, sample, x, image, held, aligned(packed), weighs=False)
        for group in range(gather.channels.groups):
            sums = _held_group(tile, held, sample.pitch, group)
            finish_tile(gather, tile, epilogue, target, group * outputs, outputs, sums, 0)


@range_kernel
def weigh_entries(
    gather: Gather, x: Csr, target: Pointer, out: Pointer, sample: Sample, held: Any, totals: Any, first: int, last: int
) -> None:
    """Compute the weight's gradient, in float64 `totals`. The range is of parts, which have a result each."""
    channels = gather.channels
    images = gather.batch.size
    taps = taps_of(gather)
    fill(held, channels.groups * windows_in(_whole(gather, 0)) * sample.pitch, 0)
    for part in range(first, last):
        fill(totals, channels.groups * taps * channels.inputs * sample.pitch, 0)
        for image in range(quotient(images * part, sample.parts), quotient(images * (part + 1), sample.parts)):
            tile = _whole(gather, image)
            for group in range(channels.groups):
                cells = _held_group(tile, held, sample.pitch, group)
                load_target(gather, tile, target, group * channels.outputs, channels.outputs, cells)
            _meet_entries(gather, sample, x, image, held, totals, weighs=True)
        for row in range(channels.groups * taps * channels.inputs):
            group, tap, channel = unravel(row, taps, channels.inputs)
            result = from_cell(tap_weights(gather, out + part * sample.weight_size, group, tap), channel, 0)
            for output in range(channels.outputs):
                result.data[output * result.column_stride] = totals[row * sample.pitch + output]
