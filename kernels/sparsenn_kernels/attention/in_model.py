"""Attention within a frozen model: it hands each block of queries to the ordinary kernels, as a problem of one head.

So they need know nothing of what a model adds: samples whose lengths are found only at run time, several masks at
once, and a result that lies where the next product wants it.
"""

from typing import Any, NamedTuple

import numpy as np

from ..lang.floats import load_first_like
from ..lang.jit import helper, inlined
from ..lang.memory import cast, int_scratch, lanes_of, splat, store
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient, select
from ..products.strided import Strided, copy_run, from_cell
from ..random_bits import Dropout
from ..routines import call, routine
from ..runs import load_upto
from ..runtime.launch import range_kernel
from ..windows import unravel
from .few import attend_few_queries
from .forward import FORWARD_MATRICES, attend_blocks
from .problem import (
    BLOCK,
    DENSE,
    NO_MASK,
    Floats,
    Heads,
    Mask,
    Problem,
    Softmaxed,
    Steps,
    bytes_of,
    itemsize_of,
    padded,
)
from .tile import tile_workspace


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
    queries: int  # these two count any padding that is skipped
    keys: int
    width: int
    value_width: int
    scale: float
    is_causal: bool


class Routines(NamedTuple):
    attend: int  # `attend_block` or `attend_few`
    pack_rows: int
    read_bias: int  # or 0 if there is no mask
    steps: Steps


class _Span(NamedTuple):
    """The queries of one job, and the keys that they can reach."""

    sample: int
    head: int
    first_query: int
    queries: int
    keys: int


@routine
def attend_block(problem: Problem, results: Softmaxed, work: Floats) -> None:
    attend_blocks(problem, results, work, 0, 1)


@routine
def attend_few(problem: Problem, results: Softmaxed, work: Floats) -> None:
    attend_few_queries(problem, results, work, 0, 1)


def workspaces(sizes: Sizes, masks: Masks, dtype: np.dtype[Any]) -> tuple[tuple[int, np.dtype[Any]], ...]:
    """Return the size and type of the kernel's `work`, `results` and `mask_rows`."""
    mask_rows = BLOCK if _vary_by_query(masks) else 1
    return (
        (tile_workspace(sizes.width, sizes.value_width, FORWARD_MATRICES), dtype),
        (BLOCK * (2 + sizes.value_width), dtype),
        (mask_rows * (sizes.keys + BLOCK), dtype),
    )


@inlined
def _vary_by_query(masks: Masks) -> bool:
    return (masks.allowed.row_step | masks.bias.row_step | masks.addend.row_step) != 0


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


@helper
def _combine_masks(added: Pointer, masks: Masks, tokens: Tokens, span: _Span, query: int) -> None:
    """Write what the masks add to one query's scores."""
    positions = tokens.positions
    first_key = 0
    has_gaps = False
    if tokens.are_packed:
        positions += tokens.starts[span.sample]
        query = positions[query]
        first_key = positions[0]
        has_gaps = positions[span.keys - 1] - first_key >= span.keys
    allowed = from_cell(_matrix(masks.allowed, span.sample, span.head), query, first_key)
    bias = from_cell(_matrix(masks.bias, span.sample, span.head), query, first_key)
    addend = from_cell(_matrix(masks.addend, span.sample, span.head), query, first_key)

    if has_gaps or allowed.column_stride != 1 or bias.column_stride != 1 or addend.column_stride != 1:
        for key in range(span.keys):
            at = positions[key] - first_key if has_gaps else key
            one = bias.data[at * bias.column_stride] if masks.has_bias else cast(added, 0)
            if masks.has_allowed and allowed.data[at * allowed.column_stride] == 0:
                one = cast(added, masks.fill)
            added[key] = one + addend.data[at * addend.column_stride] if masks.has_addend else one
        return
    for key in range(0, span.keys, lanes_of(added)):
        left = span.keys - key
        some = load_upto(bias.data + key, left) if masks.has_bias else splat(added, 0)
        if masks.has_allowed:
            some = select(load_first_like(some, allowed.data + key, left) != 0, some, masks.fill)
        store(added + key, some + load_upto(addend.data + key, left) if masks.has_addend else some)


@inlined
def _mask_of(masks: Masks, tokens: Tokens, span: _Span, read_bias: int, rows: Pointer, table: Pointer) -> Mask:
    """Combine the masks in `rows`, and describe that. `table` is a zero, and then the first query's range of keys."""
    pitch = padded(rows, span.keys) if _vary_by_query(masks) else 0
    if read_bias:
        for row in range(span.queries if pitch else 1):
            _combine_masks(rows + row * pitch, masks, tokens, span, span.first_query + row)
    return Mask(
        kind=DENSE if read_bias else NO_MASK,
        read=read_bias,
        has_bias=1,
        values=bytes_of(rows),
        offsets=table,
        row_stride=pitch,
        column_stride=1,
        itemsize=itemsize_of(rows),
        indptr=table,
        indices=bytes_of(rows),
        foreseen=0,
        first_rows=table,
        bands=table + 1,
        band_stride=0,
        band_slope=1,
    )


@inlined
def _as_heads(matrix: Strided, zero: Pointer, pack_rows: int) -> Heads:
    itemsize = itemsize_of(matrix.data)
    return Heads(bytes_of(matrix.data), zero, matrix.row_stride * itemsize, pack_rows, itemsize)


@range_kernel
def attend_in_model(
    stacks: tuple[Stack, Stack, Stack, Stack],
    masks: Masks,
    tokens: Tokens,
    sizes: Sizes,
    routines: Routines,
    work: Any,
    results: Any,
    mask_rows: Any,
    first: int,
    last: int,
) -> None:
    """Attend for jobs [first, last), numbered by (sample, head, block of queries).

    `stacks` are the query, the key, the value and the result. All have contiguous rows.
    """
    query, key, value, result = stacks
    softmaxed = Softmaxed(output=results + 2 * BLOCK, statistics=results)
    table = int_scratch(3)
    table[0] = 0
    table[1] = -BLOCK

    for number in range(first, last):
        sample, head, block = unravel(number, sizes.heads, quotient(sizes.queries + BLOCK - 1, BLOCK))
        queries = sizes.queries
        keys = sizes.keys
        if tokens.are_packed:
            queries = keys = tokens.starts[sample + 1] - tokens.starts[sample]
        top = block * BLOCK
        rows = minimum(queries - top, BLOCK)
        if rows <= 0:
            continue
        span = _Span(sample, head, top, rows, minimum(top + rows, keys) if sizes.is_causal else keys)
        table[2] = top + 1 if sizes.is_causal else keys

        shared_head = quotient(head, sizes.group)
        problem = Problem(
            query=_as_heads(from_cell(_head_of(query, tokens, sample, head), top, 0), table, routines.pack_rows),
            key=_as_heads(_head_of(key, tokens, sample, shared_head), table, routines.pack_rows),
            value=_as_heads(_head_of(value, tokens, sample, shared_head), table, routines.pack_rows),
            mask=_mask_of(masks, tokens, span, routines.read_bias, mask_rows, table),
            dropout=Dropout(origin=0, threshold=0, scale=1.0),
            steps=routines.steps,
            queries=rows,
            keys=span.keys,
            width=sizes.width,
            value_width=sizes.value_width,
            scale=sizes.scale,
            softcap=0.0,
            first_key=0,
            stop_key=span.keys,
        )
        call(routines.attend, problem, softmaxed, work)

        target = _head_of(result, tokens, sample, head)
        for row in range(rows):
            copy_run(
                from_cell(target, top + row, 0).data, softmaxed.output + row * sizes.value_width, sizes.value_width
            )
