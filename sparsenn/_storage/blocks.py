"""The dense path's driver: it feeds a dense kernel any storage, a cache-sized block at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsenn_kernels import csr as kernels
from sparsenn_kernels.csr import Csr

from .._runtime.machine import largest_cache_bytes
from .._runtime.thread_count import get_num_threads
from .._runtime.threads import for_ranges
from .assembly import Assembly, Part
from .convert import BLOCK_BYTES, SECONDS_PER_BYTE, compress_part, copy_into, read_positions, typed
from .operands import is_ready
from .results import Result
from .sparse import INT64_MAX, Array, Operand, Sparse, layout_of, with_values

Compute = Callable[..., None]  # (first item, last item, *input blocks, output block), all contiguous
_SMALLEST_STREAMED_BYTES = 1 << 23


def should_stream(out: Array, *inputs: Array) -> bool:
    """Whether to write `out` past the cache: it would be gone from there before the next op, and isn't there now."""
    return (
        out.nbytes >= _SMALLEST_STREAMED_BYTES
        and 2 * out.nbytes >= largest_cache_bytes()
        and out.flags.aligned
        and not any(np.may_share_memory(out, x) for x in inputs)
    )


def _is_staged(inputs: Sequence[Operand], result: Result) -> bool:
    return not result.is_direct or not all(is_ready(x, result.compute) for x in inputs)


def block_bytes(items: int, inputs: Sequence[Operand], result: Result) -> float:
    """The workspace of `run_in_blocks`."""
    if not result.size or not _is_staged(inputs, result):
        return 0
    largest = max(result.size, *[x.size for x in inputs])
    if largest > INT64_MAX:
        return math.inf
    itemsize = result.compute.itemsize
    block = max(largest // items, BLOCK_BYTES // itemsize)
    staged = sum([not is_ready(x, result.compute) for x in inputs]) + (3 if result.is_sparse else not result.is_direct)
    return min(block * get_num_threads(), largest) * staged * itemsize


def run_in_blocks(
    compute: Compute,
    items: int,
    inputs: Sequence[Operand],
    result: Result,
    seconds: float,
    *,
    pattern: Csr | None = None,
    background: float = 0.0,
) -> Any:
    """Computes `result` from inputs that, like it, are `items` independent runs of row-major positions.

    `compute` spreads its own block over threads unless the blocks already are. A sparse result keeps
    `pattern`, if given. Sparse inputs are read with `background` where they store nothing.
    """
    dtype, size = result.compute, result.size // items
    if not _is_staged(inputs, result):
        compute(0, items, *inputs, array := result.allocate())
        return result.finish(array)
    sources = [
        (typed(x.csr, dtype) if isinstance(x, Sparse) else x.reshape(-1) if ready else x, x.size // items, ready)
        for x in inputs
        for ready in [is_ready(x, dtype)]
    ]
    longest = max(BLOCK_BYTES // dtype.itemsize // max([size, *[step for _, step, _ in sources]]), 1)
    seconds += sum([x.size for x in inputs]) * dtype.itemsize * SECONDS_PER_BYTE

    def run_block(first: int, last: int, out: Array | None = None) -> Array:
        blocks = [
            source[first * step : last * step]
            if ready
            else read_positions(source, first * step, last * step, np.empty((last - first) * step, dtype), background)
            for source, step, ready in sources
        ]
        out = np.empty((last - first) * size, dtype) if out is None else out
        compute(first, last, *blocks, out)
        return out

    if not result.is_sparse:
        array = result.allocate()
        flat = array.reshape(-1)

        def write(first: int, last: int) -> None:
            if result.is_direct:
                run_block(first, last, flat[first * size : last * size])
            else:
                copy_into(flat[first * size : last * size], run_block(first, last))

        for_ranges(write, items, seconds, longest)
        return result.finish(array)

    if pattern is not None:
        kept = with_values(pattern, np.empty(len(pattern.data), dtype))
        for_ranges(
            lambda first, last: kernels.gather(run_block(first, last), kept, first * size, last * size),
            items,
            seconds,
            longest,
        )
        return result.from_pattern(pattern, kept.data)

    assembly = Assembly(*layout_of(result.shape), dtype)

    def make_part(first: int, last: int) -> Part:
        return compress_part(assembly, run_block(first, last), first * size, last * size)

    return result.from_csr(assembly.join(for_ranges(make_part, items, seconds, longest)))
