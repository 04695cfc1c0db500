"""A dense convolution and the depthwise one that follows it, as in MobileNet, a band of lines at a time.

The value between the two is several times the size of the input. Here it never leaves a thread's cache: a job makes
one strip of its channels for one band, and filters that at once. The lines that two bands both read are made twice.
"""

from typing import Any, NamedTuple

import numpy as np

from ..conv.packing import Packing, chunk_weights, pack_panel
from ..lang.jit import helper, inlined
from ..lang.memory import lanes_of, load, prefetch, splat, store
from ..lang.staging import primitive
from ..lang.target import vector_bytes
from ..lang.values import INT64, Pointer
from ..lang.vector import maximum, minimum, multiply_add, quotient
from ..products.epilogue import Epilogue, Patch, finish
from ..products.register_tile import RegisterTile, in_register, load_row, plus_outer_product, store_tile, zero_tile
from ..products.strided import Strided, copy_run
from ..runs import fill
from ..runtime.launch import range_kernel
from ..targets import tuning
from ..windows import unravel

_ROWS = tuning().tile_rows  # the pixels of a register tile
STRIP_REGISTERS = min(max(64 // vector_bytes(), 2), tuning().tile_registers)  # a cache line, if they can hold one
_RUN = 16 * _ROWS  # pixels whose sums go through the epilogue together
_AHEAD = 4 * _ROWS  # how many pixels early a result's cache line is fetched


class Ending(NamedTuple):
    """A convolution's epilogue. If its activation only clamps, it runs on the sums while they are in registers."""

    epilogue: Epilogue
    only_clamps: bool
    lowest: float
    highest: float


class Dense(NamedTuple):
    """The first convolution. Its source is already padded."""

    source: Any
    offsets: Any  # from a window's start to each (tap, input)
    image_step: int  # these three are between windows
    line_step: int
    column_step: int
    lines: int  # of its result
    columns: int
    weights: Any
    packing: Packing
    ending: Ending


class Depthwise(NamedTuple):
    """The second convolution. Its target is contiguous, with the channels last."""

    target: Any
    offsets: Any  # from a window's start in the staged band to each tap
    taps: int
    extent: int  # the lines that a window spans
    line_stride: int
    column_stride: int
    top: int  # padding
    left: int
    lines: int  # of its result
    columns: int
    weights: Any  # (channels, taps)
    ending: Ending


class Bands(NamedTuple):
    """How the work is cut. A staged band is the first result with its padding: (lines, columns, a strip's channels)."""

    number: int  # in an image
    lines: int  # of the target, in each
    staged_lines: int
    staged_columns: int
    channels: int
    strips: int


class _Pixels(NamedTuple):
    """Tables with an entry for each pixel of a band: where its window starts, and where its result goes."""

    starts: Any
    places: Any


def workspaces(bands: Bands, depth: int, taps: int, columns: int, dtype: np.dtype[Any]) -> tuple[Any, ...]:
    """Return the size and type of the kernel's `work` and `tables`. `columns` are the target's."""
    staged = bands.staged_lines * bands.staged_columns
    strip = STRIP_REGISTERS * vector_bytes() // dtype.itemsize
    return ((_RUN + 2 + depth + taps + staged) * strip, dtype), (2 * (staged + bands.lines * columns), INT64)


@inlined
def _list_pixels(table: Pointer, lines: int, columns: int, line_step: int, column_step: int) -> None:
    for line in range(lines):
        for column in range(columns):
            table[line * columns + column] = line * line_step + column * column_step


@primitive
def _zero_tile(like: Pointer) -> RegisterTile:
    return zero_tile(like, _ROWS, STRIP_REGISTERS)


@primitive
def _windows(source: Pointer, starts: Pointer, pixel: int, pixels: int) -> tuple[Pointer, ...]:
    """Return where a register tile's windows start. Those past the last pixel repeat it."""
    return tuple(in_register(source + starts[minimum(pixel + row, pixels - 1)]) for row in range(_ROWS))


@primitive
def _plus_tap(tile: RegisterTile, windows: tuple[Pointer, ...], at: int, weights: Pointer) -> RegisterTile:
    """Return the tile, plus each window's channels at one tap times that tap's weights."""
    loaded = load_row(tile[0], weights)
    lanes = lanes_of(weights)
    return tuple(
        tuple(multiply_add(load(window + at + index * lanes), loaded[index], total) for index, total in enumerate(sums))
        for window, sums in zip(windows, tile, strict=True)
    )


@inlined
def _strip_weights(dense: Dense, channel: int) -> Strided:
    """Return the first convolution's (depth, channels) weights, from this channel on."""
    packing = dense.packing
    chunk = quotient(channel, packing.chunk)
    start = chunk_weights(dense.weights, packing, 0, chunk) + (channel - chunk * packing.chunk)
    return Strided(start, packing.chunk, 1)


@inlined
def _ends_in_registers(ending: Ending, patch: Patch) -> bool:
    return ending.only_clamps and patch.columns == patch.pitch


@inlined
def _load_vectors(ending: Ending, patch: Patch, vectors: Pointer) -> None:
    """Copy a strip's scale to `vectors`, and its bias after that."""
    epilogue = ending.epilogue
    fill(vectors, patch.pitch, 1)
    fill(vectors + patch.pitch, patch.pitch, -0.0)
    if epilogue.has_scale:
        copy_run(vectors, epilogue.scale + patch.channel, patch.columns)
    if epilogue.has_bias:
        copy_run(vectors + patch.pitch, epilogue.bias + patch.channel, patch.columns)


@primitive
def _store_clamped(
    targets: tuple[Pointer, ...], tile: RegisterTile, vectors: Pointer, lowest: Any, highest: Any
) -> None:
    lanes = lanes_of(vectors)
    for index in range(STRIP_REGISTERS):
        scale = load(vectors + index * lanes)
        bias = load(vectors + (STRIP_REGISTERS + index) * lanes)
        for target, sums in zip(targets, tile, strict=True):
            value = multiply_add(sums[index], scale, bias)
            store(target + index * lanes, minimum(splat(vectors, highest), maximum(splat(vectors, lowest), value)))


@inlined
def _end_tile(ending: Ending, patch: Patch, vectors: Pointer, tile: RegisterTile, pixel: int) -> None:
    """Finish a register tile, or keep it until a run of them is complete. `patch` has all of a band's pixels."""
    if _ends_in_registers(ending, patch):
        targets = _windows(patch.target, patch.places, pixel, patch.rows)
        _store_clamped(targets, tile, vectors, ending.lowest, ending.highest)
        return
    start = pixel - pixel % _RUN
    stop = minimum(pixel + _ROWS, patch.rows)
    store_tile(patch.sums + (pixel - start) * patch.pitch, patch.pitch, tile)
    if stop == minimum(start + _RUN, patch.rows):
        target = patch.target
        places = patch.places + start
        run = Patch(patch.sums, patch.pitch, target, target, places, stop - start, patch.columns, patch.channel, 0)
        finish(ending.epilogue, run)


@helper
def _multiply_band(
    dense: Dense, source: Pointer, starts: Pointer, panel: Pointer, next_panel: Strided, patch: Patch, vectors: Pointer
) -> None:
    """Run the first convolution on one strip of a band. Meanwhile, fetch the next strip's weights."""
    depth = dense.packing.depth
    strip = lanes_of(panel, STRIP_REGISTERS)
    _load_vectors(dense.ending, patch, vectors)
    fetched = 0
    fetched_per_tile = quotient(depth * _ROWS, patch.rows) + 1
    for pixel in range(0, patch.rows, _ROWS):
        for index in range(fetched, minimum(fetched + fetched_per_tile, depth)):
            prefetch(next_panel.data + index * next_panel.row_stride)
        fetched += fetched_per_tile
        windows = _windows(source, starts, pixel, patch.rows)
        tile = _zero_tile(panel)
        for index in range(depth):
            tile = plus_outer_product(tile, windows, dense.offsets[index], panel + index * strip)
        _end_tile(dense.ending, patch, vectors, tile, pixel)


@helper
def _filter_band(
    depthwise: Depthwise, staged: Pointer, starts: Pointer, taps: Pointer, patch: Patch, vectors: Pointer
) -> None:
    """Run the second convolution on one strip of a band. `taps` are its weights."""
    strip = lanes_of(taps, STRIP_REGISTERS)
    _load_vectors(depthwise.ending, patch, vectors)
    for pixel in range(0, patch.rows, _ROWS):
        for later in range(pixel + _AHEAD, minimum(pixel + _AHEAD + _ROWS, patch.rows)):
            prefetch(patch.target + patch.places[later])
        windows = _windows(staged, starts, pixel, patch.rows)
        tile = _zero_tile(taps)
        for tap in range(depthwise.taps):
            tile = _plus_tap(tile, windows, depthwise.offsets[tap], taps + tap * strip)
        _end_tile(depthwise.ending, patch, vectors, tile, pixel)


@inlined
def _zero_padding(staged: Pointer, lines: int, pitch: int, real_lines: Any, real_cells: Any) -> None:
    """Zero all of the lines but a box. Its lines, and its elements within each, are given as (first, last)."""
    for line in range(lines):
        cells = staged + line * pitch
        if real_lines[0] <= line < real_lines[1]:
            fill(cells, real_cells[0], 0)
            fill(cells + real_cells[1], pitch - real_cells[1], 0)
        else:
            fill(cells, pitch, 0)


@range_kernel
def convolve_pair(
    dense: Dense, depthwise: Depthwise, bands: Bands, work: Any, tables: Any, first: int, last: int
) -> None:
    """Compute jobs [first, last), which are numbered by (image, band, strip)."""
    strip = lanes_of(work, STRIP_REGISTERS)
    pitch = bands.staged_columns * strip  # between staged lines
    sums = work
    vectors = sums + _RUN * strip
    panel = vectors + 2 * strip
    taps = panel + dense.packing.depth * strip
    staged = taps + depthwise.taps * strip

    most_made = bands.staged_lines * dense.columns
    made = _Pixels(starts=tables, places=tables + most_made)
    filtered = _Pixels(tables + 2 * most_made, tables + (2 * most_made + bands.lines * depthwise.columns))
    target_pitch = depthwise.columns * bands.channels
    _list_pixels(made.starts, bands.staged_lines, dense.columns, dense.line_step, dense.column_step)
    _list_pixels(made.places, bands.staged_lines, dense.columns, pitch, strip)
    _list_pixels(
        filtered.starts, bands.lines, depthwise.columns, depthwise.line_stride * pitch, depthwise.column_stride * strip
    )
    _list_pixels(filtered.places, bands.lines, depthwise.columns, target_pitch, bands.channels)

    for number in range(first, last):
        image, band, strip_number = unravel(number, bands.number, bands.strips)
        channel = strip_number * strip
        channels = minimum(bands.channels - channel, strip)
        next_channel = channel + strip if strip_number + 1 < bands.strips else 0
        pack_panel(panel, strip, _strip_weights(dense, channel), dense.packing.depth, channels)
        tap_weights = Strided(depthwise.weights + channel * depthwise.taps, 1, depthwise.taps)
        pack_panel(taps, strip, tap_weights, depthwise.taps, channels)

        line = band * bands.lines
        lines = minimum(depthwise.lines - line, bands.lines)
        top = line * depthwise.line_stride - depthwise.top  # the first staged line, which may be padding
        staged_lines = (lines - 1) * depthwise.line_stride + depthwise.extent
        first_made = maximum(top, 0)
        made_lines = minimum(top + staged_lines, dense.lines) - first_made
        left = depthwise.left * strip
        right = left + (dense.columns * strip if channels == strip else 0)  # a last strip's spare lanes are zeroed too
        _zero_padding(staged, staged_lines, pitch, (first_made - top, first_made - top + made_lines), (left, right))

        if made_lines > 0:
            source = dense.source + (image * dense.image_step + first_made * dense.line_step)
            corner = staged + ((first_made - top) * pitch + left)
            patch = Patch(sums, strip, corner, corner, made.places, made_lines * dense.columns, channels, channel, 0)
            next_panel = _strip_weights(dense, next_channel)
            _multiply_band(dense, source, made.starts, panel, next_panel, patch, vectors)
        target = depthwise.target + ((image * depthwise.lines + line) * target_pitch + channel)
        patch = Patch(sums, strip, target, target, filtered.places, lines * depthwise.columns, channels, channel, 0)
        _filter_band(depthwise, staged, filtered.starts, taps, patch, vectors)
