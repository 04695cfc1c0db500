"""Packs a weight of any layout into the panels that the product engine reads."""

from typing import Any, NamedTuple

from ..finite import report_non_finite
from ..lang.jit import helper, inlined
from ..lang.memory import aligned, lanes_of, load, scratch, store
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient
from ..products.panels import Segments
from ..products.strided import Strided, copy_matrix, from_cell
from ..runs import fill
from ..runtime.launch import range_kernel
from ..windows import unravel
from .geometry import Gather, tap_weights, taps_of

_PACKED_AT_ONCE = 288  # rows, of one register each
_INPUTS_AT_ONCE = 32
_BLOCK_CELLS = _PACKED_AT_ONCE * 16


class Packing(NamedTuple):
    """The layout of packed weights, which are (groups, chunks, strips, depth, a strip's width)."""

    unit: int  # the last chunk is padded to a multiple of this, a power of two
    spread: int  # the taps among a job's columns: those along the width, or 1
    depth: int
    chunk: int  # the outputs that are packed together, padded
    chunks: int
    strip: int  # a panel's width


class Panels(NamedTuple):
    """The depth, (tap, input), cut into panels. Each is one or more contiguous segments of a window's inputs."""

    segments: Any  # pairs (offset in the staged tile, length), which cover the depth in order
    edges: Any  # pairs (first segment, first index along the depth), for each panel and for the end
    number: int


@inlined
def panel_segments(panels: Panels, index: int) -> Segments:
    first = panels.edges[2 * index]
    return Segments(panels.segments + 2 * first, panels.edges[2 * index + 2] - first)


@inlined
def panel_start(panels: Panels, index: int) -> int:
    """Return a panel's first index along the depth, which is also its first row of weights."""
    start: int = panels.edges[2 * index + 1]
    return start


@inlined
def panel_depth(panels: Panels, index: int) -> int:
    return panel_start(panels, index + 1) - panel_start(panels, index)


@inlined
def chunk_outputs(gather: Gather, packing: Packing, chunk: int) -> int:
    """Return how many real outputs a chunk has. The last may have fewer than the others."""
    outputs: int = minimum(gather.channels.outputs - chunk * packing.chunk, packing.chunk)
    return outputs


@inlined
def chunk_pitch(gather: Gather, packing: Packing, chunk: int) -> int:
    """Return `chunk_outputs` with its padding."""
    pitch: int = minimum((chunk_outputs(gather, packing, chunk) + packing.unit - 1) & -packing.unit, packing.chunk)
    return pitch


@inlined
def chunk_weights(packed: Pointer, packing: Packing, group: int, chunk: int) -> Pointer:
    """Return the start of a chunk. Packed weights begin at their array's first cache line."""
    return aligned(packed) + (group * packing.chunks + chunk) * (packing.depth * packing.spread * packing.chunk)


@inlined
def unpacked_block(gather: Gather, weight: Pointer, group: int, first_input: int, first_output: int) -> Strided:
    """Return an unpacked weight of one tap as an (inputs, outputs) matrix, from this corner on."""
    return from_cell(tap_weights(gather, weight, group, 0), first_input, first_output)


@helper
def pack_panel(panel: Pointer, pitch: int, weights: Strided, depth: int, width: int) -> None:
    """Copy (depth, width) weights to rows `pitch` apart. The padding is zeros, as subnormal leftovers would be slow."""
    if width < pitch:
        fill(panel, depth * pitch, 0)
    copy_matrix(Strided(panel, pitch, 1), weights, depth, width)


@helper
def _tap_rows(weights: Pointer, gather: Gather, packing: Packing, pitch: int, output: int, tap: int) -> Strided:
    """Return the (inputs, lanes) matrix of one tap and one register of outputs, within a chunk's `weights`."""
    row = quotient(tap, packing.spread)
    column = (packing.spread - 1 - (tap - row * packing.spread)) * pitch + output  # a later tap has an earlier window
    strip_start = quotient(column, packing.strip) * packing.strip
    width = minimum(packing.spread * pitch - strip_start, packing.strip)
    strip = Strided(weights + strip_start * packing.depth, width, 1)
    return from_cell(strip, row * gather.channels.inputs, column - strip_start)


@inlined
def _has_taps_last(gather: Gather) -> bool:
    """Return whether an output's (inputs, taps) are contiguous, as in a weight in C order."""
    depth = gather.depth
    height = gather.height
    width = gather.width
    taps = taps_of(gather)
    return (
        gather.channels.input_step == taps <= _PACKED_AT_ONCE
        and (width.taps == 1 or width.weight_step == 1)
        and (height.taps == 1 or height.weight_step == width.taps)
        and (depth.taps == 1 or depth.weight_step == width.taps * height.taps)
    )


@range_kernel
def pack_weights(
    gather: Gather, weight: Pointer, packed: Pointer, packing: Packing, non_finite: Pointer, first: int, last: int
) -> None:
    """Pack registers [first, last) of the outputs, numbered by (group, chunk, register). `packed` has a spare line.

    A few inputs at a time go through a block that stays in cache while its taps are dealt out.
    `non_finite[0]` is set if a weight is NaN or `inf`.
    """
    lanes = lanes_of(packed)
    inputs = gather.channels.inputs
    taps = taps_of(gather)
    block = scratch(packed, _BLOCK_CELLS)  # (inputs, taps, lanes), or one tap's (inputs, lanes)
    is_taps_last = _has_taps_last(gather)
    step = quotient(_PACKED_AT_ONCE, taps) if is_taps_last else _INPUTS_AT_ONCE
    for number in range(first, last):
        group, chunk, register = unravel(number, packing.chunks, quotient(packing.chunk, lanes))
        outputs = chunk_outputs(gather, packing, chunk)
        output = register * lanes
        pitch = chunk_pitch(gather, packing, chunk)
        count = minimum(outputs - output, lanes)
        weights = chunk_weights(packed, packing, group, chunk)
        if count < lanes:
            fill(block, _PACKED_AT_ONCE * lanes, 0)
        for start in range(0, inputs if output < pitch else 0, step):
            size = minimum(inputs - start, step)
            for tap in range(taps):
                source = from_cell(tap_weights(gather, weight, group, tap), start, chunk * packing.chunk + output)
                if not is_taps_last:
                    copy_matrix(Strided(block, lanes, 1), source, size, count)
                elif tap == 0:
                    all_taps = Strided(source.data, 1, source.column_stride)
                    copy_matrix(Strided(block, lanes, 1), all_taps, size * taps, count)
                if tap == 0 or not is_taps_last:
                    report_non_finite(block, size * lanes * (taps if is_taps_last else 1), non_finite)
                target = from_cell(_tap_rows(weights, gather, packing, pitch, output, tap), start, 0)
                for index in range(size):
                    row = index * taps + tap if is_taps_last else index
                    store(target.data + index * target.row_stride, load(block + row * lanes))
