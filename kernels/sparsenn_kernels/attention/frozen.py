"""Attention within a frozen model, on the product engine's register tile.

It reads heads where the projections left them, and writes them where the next product wants them. With no backward
pass or dropout to serve, it holds whole rows of scores, a band of queries at a time.
"""

from typing import Any, NamedTuple

import numpy as np

from ..exp import exp
from ..lang.floats import load_first_like
from ..lang.jit import helper, inlined
from ..lang.memory import address_of, cast, int_scratch, lanes_of, load, load_first, lowest, splat, store
from ..lang.values import Pointer
from ..lang.vector import first_lanes, max_of, maximum, minimum, multiply_add, quotient, select, sum_of
from ..products.lists import LIST_CAPACITY, MAX_LIST_LENGTH, entry_step, list_every_input, microkernel_for
from ..products.panels import Segments
from ..products.prefetch import PrefetchSchedule
from ..products.register_tile import SPARE_ROWS
from ..products.strided import Strided, copy_matrix, flipped, from_cell
from ..routines import call
from ..runs import fill, load_upto, store_upto
from ..runtime.launch import range_kernel
from ..windows import unravel


class Stack(NamedTuple):
    """Matrices, by sample and head."""

    data: Any
    sample_step: int
    head_step: int
    row_step: int
    column_step: int


class Masks(NamedTuple):
    """A key that isn't `allowed` has `fill` in place of its `bias`. Then `addend` is added."""

    allowed: Stack
    bias: Stack
    addend: Stack
    has_allowed: bool
    has_bias: bool
    has_addend: bool
    fill: float


class Tokens(NamedTuple):
    """If padding is skipped, the samples' kept tokens follow each other along the rows."""

    are_packed: bool
    starts: Any  # of each sample among them, and their number
    positions: Any  # of each in its sample


class Sizes(NamedTuple):
    heads: int
    group: int  # of the heads that share a key and a value
    queries: int
    keys: int
    width: int
    value_width: int
    band: int  # queries, in whole register tiles
    height: int  # of a register tile
    strip: int
    scale: float
    is_causal: bool


@inlined
def _padded(sizes: Sizes, count: int) -> int:
    return (count + sizes.strip - 1) & -sizes.strip


def workspace(sizes: Sizes, dtype: np.dtype[Any]) -> tuple[tuple[int, np.dtype[Any]], ...]:
    keys = _padded(sizes, sizes.keys)
    values = _padded(sizes, sizes.value_width)
    cells = keys * (sizes.width + values) + (sizes.band + 1) * (keys + sizes.strip) + sizes.band * (values + 1)
    return (cells, dtype), (2 * LIST_CAPACITY, np.dtype(np.int32))


@inlined
def _matrix(stack: Stack, sample: int, head: int) -> Strided:
    return Strided(
        stack.data + (sample * stack.sample_step + head * stack.head_step), stack.row_step, stack.column_step
    )


@inlined
def _head_of(stack: Stack, tokens: Tokens, sample: int, head: int) -> Strided:
    if tokens.are_packed:
        return from_cell(_matrix(stack, 0, head), tokens.starts[sample], 0)
    return _matrix(stack, sample, head)


@inlined
def _strip_width(like: Pointer, sizes: Sizes, left: int) -> int:
    width: int = minimum((left + lanes_of(like) - 1) & -lanes_of(like), sizes.strip)
    return width


class _Panels(NamedTuple):
    """A matrix in strips, and the list of its rows."""

    cells: Any
    pitch: int
    inputs: Any


@inlined
def _new_panels(cells: Pointer, sizes: Sizes, depth: int, columns: int, inputs: Pointer) -> _Panels:
    pitch = _strip_width(cells, sizes, columns)
    segment = int_scratch(2)
    segment[0] = 0
    segment[1] = minimum(depth, MAX_LIST_LENGTH)
    list_every_input(inputs, Segments(segment, 1), entry_step(address_of(cells + pitch) - address_of(cells)))
    return _Panels(cells, pitch, inputs)


@helper
def _pack(panels: _Panels, matrix: Strided, depth: int, columns: int) -> None:
    for column in range(0, columns, panels.pitch):
        panel = Strided(panels.cells + column * depth, panels.pitch, 1)
        if columns - column < panels.pitch:
            fill(panel.data, depth * panels.pitch, 0)
        copy_matrix(panel, from_cell(matrix, 0, column), depth, minimum(columns - column, panels.pitch))


@helper
def _multiply(left: Strided, panels: _Panels, sums: Strided, shape: Any, sizes: Sizes, loops: Pointer) -> None:
    """Write `left @ panels` to `sums`. `shape` is the (rows, depth, columns) to multiply, and the depth as packed."""
    rows, depth, columns, packed_depth = shape
    starts = int_scratch(SPARE_ROWS)
    no_prefetches = PrefetchSchedule(addresses=starts, length=0, period=0, burst=0)
    for column in range(0, columns, panels.pitch):
        width = minimum(columns - column, sizes.strip)
        for start in range(0, depth, MAX_LIST_LENGTH):
            inputs = left.data + start
            count = minimum(depth - start, MAX_LIST_LENGTH)
            panel = panels.cells + (column * packed_depth + start * panels.pitch)
            for row in range(0, rows, sizes.height):
                for index in range(sizes.height):
                    starts[index] = minimum(row + index, rows - 1) * left.row_stride
                microkernel = microkernel_for(loops, inputs, rows - row, width)
                tile = from_cell(sums, row, column).data
                call(
                    microkernel,
                    inputs,
                    starts,
                    panels.inputs,
                    count,
                    panel,
                    tile,
                    sums.row_stride,
                    start > 0,
                    no_prefetches,
                )


@helper
def _read_masks(added: Pointer, masks: Masks, sample: int, head: int, query: int, keys: int, picks: Any) -> None:
    """Write what the masks add to one query's scores.

    `picks` is the positions of the sample's kept tokens, whether those have gaps, and the first of them.
    """
    positions, has_gaps, first = picks
    allowed = from_cell(_matrix(masks.allowed, sample, head), query, first)
    bias = from_cell(_matrix(masks.bias, sample, head), query, first)
    addend = from_cell(_matrix(masks.addend, sample, head), query, first)
    if has_gaps or allowed.column_stride != 1 or bias.column_stride != 1 or addend.column_stride != 1:
        for key in range(keys):
            at = positions[key] - first if has_gaps else key
            one = bias.data[at * bias.column_stride] if masks.has_bias else cast(added, 0)
            if masks.has_allowed and allowed.data[at * allowed.column_stride] == 0:
                one = cast(added, masks.fill)
            added[key] = one + addend.data[at * addend.column_stride] if masks.has_addend else one
        return
    for key in range(0, keys, lanes_of(added)):
        some = load_upto(bias.data + key, keys - key) if masks.has_bias else splat(added, 0)
        if masks.has_allowed:
            some = select(load_first_like(some, allowed.data + key, keys - key) != 0, some, masks.fill)
        store(added + key, some + load_upto(addend.data + key, keys - key) if masks.has_addend else some)


@inlined
def _to_weights(scores: Pointer, added: Pointer, scale: float, keys: int, all_keys: int) -> Any:
    """Turn a row of scores into the numerators of its softmax, and return the inverse of their sum.

    Past `keys` they are 0, and so they all are if no key takes part.
    """
    lanes = lanes_of(scores)
    floor = splat(scores, lowest(scores))
    whole = keys & -lanes
    peak = floor
    total = splat(scores, 0)
    for at in range(0, whole, lanes):
        score = multiply_add(load(scores + at), scale, load(added + at))
        store(scores + at, score)
        peak = maximum(score, peak)
    if whole < keys:
        score = multiply_add(load(scores + whole), scale, load_first(added + whole, keys - whole))
        score = select(first_lanes(score, keys - whole), score, floor)
        store(scores + whole, score)
        peak = maximum(score, peak)
    shift = max_of(peak)
    shift = select(shift == lowest(scores), 0, shift)
    for at in range(0, keys, lanes):
        weights = exp(load(scores + at) - shift)
        store(scores + at, weights)
        total += weights
    for at in range((keys + lanes - 1) & -lanes, all_keys, lanes):
        store(scores + at, splat(scores, 0))
    return cast(scores, 1) / maximum(cast(scores, 1), sum_of(total))


@range_kernel
def attend_frozen(
    stacks: tuple[Stack, Stack, Stack, Stack],
    masks: Masks,
    tokens: Tokens,
    sizes: Sizes,
    loops: Pointer,
    work: Any,
    inputs: Any,
    first: int,
    last: int,
) -> None:
    """Attend for jobs [first, last), numbered by (sample, head, band of queries).

    `stacks` are the query, the key, the value and the result.
    """
    query, key, value, result = stacks
    room = _padded(sizes, sizes.keys)
    value_room = _padded(sizes, sizes.value_width)
    lanes = lanes_of(work)
    key_panels = _new_panels(work, sizes, sizes.width, sizes.keys, inputs)
    value_panels = _new_panels(work + room * sizes.width, sizes, sizes.keys, sizes.value_width, inputs + LIST_CAPACITY)
    scores = Strided(value_panels.cells + room * value_room, room + lanes, 1)
    added = scores.data + sizes.band * (room + sizes.strip)
    sums = Strided(added + (room + sizes.strip), value_room, 1)
    inverses = sums.data + sizes.band * value_room
    fill(added, room, 0)
    has_masks = masks.has_allowed or masks.has_bias or masks.has_addend
    vary_by_query = masks.allowed.row_step | masks.bias.row_step | masks.addend.row_step

    for number in range(first, last):
        sample, head, band = unravel(number, sizes.heads, quotient(sizes.queries + sizes.band - 1, sizes.band))
        queries = sizes.queries
        keys = sizes.keys
        positions = tokens.positions
        origin = 0
        has_gaps = False
        if tokens.are_packed:
            queries = keys = tokens.starts[sample + 1] - tokens.starts[sample]
            positions += tokens.starts[sample]
            origin = positions[0]
            has_gaps = positions[keys - 1] - positions[0] >= keys
        top = band * sizes.band
        if top >= queries:
            continue
        if number == first or (band == 0 and head % sizes.group == 0):
            shared = quotient(head, sizes.group)
            _pack(key_panels, flipped(_head_of(key, tokens, sample, shared)), sizes.width, keys)
            _pack(value_panels, _head_of(value, tokens, sample, shared), keys, sizes.value_width)

        rows = minimum(queries - top, sizes.band)
        reach = minimum(top + rows, keys) if sizes.is_causal else keys
        asking = from_cell(_head_of(query, tokens, sample, head), top, 0)
        _multiply(asking, key_panels, scores, (rows, sizes.width, reach, sizes.width), sizes, loops)
        for row in range(rows):
            if has_masks and (row == 0 or vary_by_query):
                position = positions[top + row] if tokens.are_packed else top + row
                _read_masks(added, masks, sample, head, position, reach, (positions, has_gaps, origin))
            own = minimum(top + row + 1, keys) if sizes.is_causal else keys
            inverses[row] = _to_weights(from_cell(scores, row, 0).data, added, sizes.scale, own, reach)
        _multiply(scores, value_panels, sums, (rows, reach, sizes.value_width, keys), sizes, loops)
        for row in range(rows):
            line = from_cell(_head_of(result, tokens, sample, head), top + row, 0).data
            for at in range(0, sizes.value_width, lanes):
                store_upto(line + at, load(from_cell(sums, row, at).data) * inverses[row], sizes.value_width - at)
