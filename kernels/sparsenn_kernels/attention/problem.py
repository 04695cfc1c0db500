"""What the attention kernels are given. All batch and head axes are flattened into one list of heads."""

from typing import Any, NamedTuple

from ..lang.jit import inlined
from ..lang.values import Pointer
from ..random_bits import Dropout

NO_MASK, FLAGS, BIAS32, BIAS64, PATTERN = range(5)
BLOCK = 64  # queries per block, and keys per tile: one query's keys in a tile are the bits of one word


class Heads(NamedTuple):
    """One matrix per head, with contiguous rows. Heads that broadcast share an offset."""

    data: Any
    offsets: Any
    stride: int


class Mask(NamedTuple):
    """The band and the mask. Only the arrays of its `kind` are read, so all kinds share one compilation."""

    kind: int
    flags: Any
    bias32: Any
    bias64: Any
    offsets: Any  # per head
    row_stride: int
    column_stride: int  # 0 or 1
    indptr: Any
    indices: Any
    # Query i of a head sees keys from i + band[2 * head] up to but excluding i + band[2 * head + 1].
    band: Any


class Problem(NamedTuple):
    query: Heads
    key: Heads
    value: Heads
    mask: Mask
    dropout: Dropout
    queries: int
    keys: int
    width: int
    value_width: int
    scale: float


class Softmaxed(NamedTuple):
    """The forward results, contiguous. A weight is exp(score - shift) / total; total is 0 with no key."""

    output: Any  # (heads, queries, value_width)
    shifts: Any  # (heads, queries)
    totals: Any


class Gradients(NamedTuple):
    dy: Heads
    dq: Any  # (heads, queries, width)
    dk: Any  # (keys, width), added to
    dv: Any  # (keys, value_width), added to


@inlined
def row_of(heads: Heads, head: int, row: int) -> Pointer:
    start: Pointer = heads.data + (heads.offsets[head] + row * heads.stride)
    return start
