"""What the attention kernels are given. All batch and head axes are flattened into one list of heads."""

from typing import Annotated, Any, NamedTuple

import numpy as np

from ..lang.jit import inlined
from ..lang.memory import lanes_of
from ..lang.staging import primitive
from ..lang.values import Pointer, emit
from ..lang.vector import maximum, minimum
from ..random_bits import Dropout

# Pointers, as `routines` reads them. Kernels hold the last two as bytes, so that every type shares their code.
Bytes = Annotated[Any, np.uint8]
Words = Annotated[Any, np.int64]
Floats = Annotated[Any, "compute"]
Stored = Annotated[Any, "stored"]
Indices = Annotated[Any, "index"]

NO_MASK, DENSE, PATTERN = range(3)
BLOCK = 64  # queries per block, and keys per tile: one query's keys in a tile are the bits of one word
TILE = BLOCK * BLOCK
SPAN = 64 * BLOCK  # keys whose terms are summed apart before they join a row's result, so that long rows don't drift


class Heads(NamedTuple):
    """One matrix per head, with contiguous rows. Heads that broadcast share an offset."""

    data: Bytes
    offsets: Words  # in bytes, like the stride
    stride: int
    pack: int  # `moves.pack_rows` for the stored type
    itemsize: int  # of that type, which is the compute type if their sizes are equal


class Mask(NamedTuple):
    """The band, and a dense mask or a pattern."""

    kind: int
    read: int  # the routine in `readers` for this kind and type, or `lists.list_pattern`
    has_bias: int
    values: Stored  # a dense mask, or a bias for each entry of the pattern
    offsets: Words  # per head, in elements
    row_stride: int
    column_stride: int  # 0 or 1
    itemsize: int  # of a dense mask's values, or of a pattern's indices
    indptr: Words
    indices: Indices
    foreseen: int  # how many entries there are, if their rows are worth fetching ahead; or 0
    first_rows: Words  # per head: where its pattern starts in `indptr`
    bands: Words  # pairs (low, high): query i sees keys from i + low up to but excluding i + high
    band_stride: int  # 0 if all heads share one
    band_slope: int  # 1; or 0 if all queries stand at position 0


class Steps(NamedTuple):
    """The addresses of the routines that a call needs, and 0 for the others, which are then never compiled."""

    score: int = 0
    find: int = 0  # `masks.find_keys`, or `lists.list_dense`
    exclude: int = 0
    modify: int = 0
    drop: int = 0
    multiply: int = 0
    add_if_not_finite: int = 0
    turn: int = 0
    merge: int = 0


class Problem(NamedTuple):
    query: Heads
    key: Heads
    value: Heads
    mask: Mask
    dropout: Dropout
    steps: Steps
    queries: int
    keys: int
    width: int
    value_width: int
    scale: float
    softcap: float  # 0 for none
    # One launch covers only these keys, so that it ends soon enough for Ctrl-C. Later ones add to its results.
    first_key: int
    stop_key: int


Posed = tuple[Problem, Any, Any, Any, Dropout]
"""A problem that a plan can keep, then the query, key, value and dropout that it lacks."""


class Softmaxed(NamedTuple):
    """The forward results, contiguous. A weight is exp(score - shift) / total; total is 0 with no key."""

    output: Floats  # (heads, queries, value_width)
    statistics: Floats  # (heads, queries, 2): the shift and the total


class Block(NamedTuple):
    """Up to BLOCK neighbouring queries of one head."""

    head: int
    first: int
    size: int
    lanes: int  # `size`, rounded up to whole registers


@primitive
def padded(like: Pointer, count: Any) -> Any:
    """Round a count up to whole registers."""
    lanes = lanes_of(like)
    return (count + (lanes - 1)) & -lanes


@primitive
def block_fields(problem: Problem, like: Pointer, head: int, number: int) -> tuple[int, int, int, int]:
    size = minimum(problem.queries - number * BLOCK, BLOCK)
    return head, number * BLOCK, size, padded(like, size)


@primitive
def retyped(source: Pointer, like: Pointer) -> Pointer:
    return Pointer(source.ir, like.dtype)


@primitive
def bytes_of(source: Pointer) -> Pointer:
    return Pointer(source.ir, np.dtype(np.uint8))


def either(condition: Any, if_true: Pointer, if_false: Pointer) -> Pointer:
    return Pointer(emit.builder.select(condition.ir, if_true.ir, if_false.ir), if_false.dtype)


@inlined
def _holding(heads: Heads, data: Pointer) -> Heads:
    return Heads(bytes_of(data), heads.offsets, heads.stride, heads.pack, heads.itemsize)


@inlined
def assembled(posed: Posed) -> Problem:
    """Put a call's arrays in its plan's problem. In Python, this would take a fifth of a small call's time."""
    kept, query, key, value, dropout = posed
    return Problem(
        _holding(kept.query, query),
        _holding(kept.key, key),
        _holding(kept.value, value),
        kept.mask,
        dropout,
        kept.steps,
        kept.queries,
        kept.keys,
        kept.width,
        kept.value_width,
        kept.scale,
        kept.softcap,
        kept.first_key,
        kept.stop_key,
    )


@primitive
def itemsize_of(like: Pointer) -> int:
    return like.dtype.itemsize


@primitive
def row_of(heads: Heads, head: int, row: int, like: Pointer) -> Pointer:
    """Return a pointer to one row. Its elements are like `like`'s only if that is the stored type."""
    return retyped(heads.data + (heads.offsets[head] + row * heads.stride), like)


@primitive
def band_of(mask: Mask, head: int, query: int) -> tuple[int, int]:
    """Return where a query's keys start and stop, which may be beyond those that there are."""
    band = mask.bands + head * mask.band_stride
    position = query * mask.band_slope
    return band[0] + position, band[1] + position


@primitive
def keys_in_reach(problem: Problem, head: int, first_query: int, queries: int) -> tuple[int, int]:
    """Return the range of this launch's keys that the band allows to any of some neighbouring queries."""
    start, _ = band_of(problem.mask, head, first_query)
    _, stop = band_of(problem.mask, head, first_query + queries - 1)
    return maximum(start, problem.first_key), minimum(stop, problem.stop_key)
