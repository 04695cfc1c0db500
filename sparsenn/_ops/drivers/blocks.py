"""The dense path's driver: it feeds a dense kernel any storage, a cache-sized block at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsenn_kernels import csr as kernels
from sparsenn_kernels.lang import target

from ..._planning.dispatch import Run
from ..._runtime.machine import largest_cache_bytes
from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import for_ranges
from ..._storage import convert
from ..._storage.assembly import Assembly, Part
from ..._storage.convert import compress_part, copy_into, read_positions, typed
from ..._storage.forms import Form
from ..._storage.halves import for_kernel, is_half
from ..._storage.result import Result
from ..._storage.sparse import INT64_MAX, Array, Sparse, layout_of, with_values

# (the block's first item, its output, *its inputs, *the call's other operands and values), all contiguous
Compute = Callable[..., None]
Bind = Callable[[int, float], Compute]  # is given a block's items and its estimated seconds
_SMALLEST_STREAMED_BYTES = 1 << 23
# Their last cache is huge, but hardly faster than memory. So even the next op loses nothing by streaming.
_SLOW_LAST_CACHE = ("sapphirerapids", "emeraldrapids")
# A new array this large always gets fresh pages, which the system has just zeroed and so left in cache.
_FRESH_BYTES = 1 << 25


def is_worth_streaming(nbytes: int, has_out: bool = False) -> bool:
    """Whether a result would be gone from the cache before the next op, and so is better written past it."""
    if nbytes < _SMALLEST_STREAMED_BYTES:
        return False
    if target.cpu()[1] in _SLOW_LAST_CACHE and (has_out or nbytes < _FRESH_BYTES):
        return True
    return 2 * nbytes >= largest_cache_bytes()


def can_stream(out: Array, *inputs: Array) -> bool:
    """Such stores need alignment, and don't pay if `out` is an input, and so in the cache already."""
    return out.flags.aligned and not any(np.may_share_memory(out, x) for x in inputs)


def is_staged(inputs: Sequence[Form], result: Result) -> bool:
    return not result.is_direct or not all(result.reads(x) for x in inputs)


def block_bytes(items: int, inputs: Sequence[Form], result: Result, group: int = 1) -> float:
    """The workspace of `in_blocks`."""
    if not result.size or not items or not is_staged(inputs, result):
        return 0
    largest = max([result.size, *[x.size for x in inputs]])
    if largest > INT64_MAX:
        return math.inf
    itemsize = result.compute.itemsize
    block = max(largest // items * group, convert.BLOCK_BYTES // itemsize)
    staged = sum([not result.reads(x) for x in inputs]) + (3 if result.is_sparse else not result.is_direct)
    return min(block * get_num_threads(), largest) * staged * itemsize


def _on_bits(bind: Bind, inputs: int) -> Bind:
    def bind_on_bits(count: int, seconds: float) -> Compute:
        compute = bind(count, seconds)
        return lambda first, *arrays: compute(first, *map(for_kernel, arrays[: inputs + 1]), *arrays[inputs + 1 :])

    return bind_on_bits


def in_blocks(
    bind: Bind,
    items: int,
    inputs: Sequence[Form],
    result: Result,
    seconds: float,
    *,
    pattern: Form | None = None,
    background: float = 0.0,
    group: int = 1,
) -> Run:
    """Computes `result` from the first operands, `inputs`, which like it are `items` independent runs of positions.

    A block is spread over threads unless the blocks already are. A sparse result keeps the pattern of the operand
    `pattern`, if given. Sparse inputs are read with `background` where they store nothing. Each block starts at a
    multiple of `group` items.
    """
    if result.takes_halves and (is_half(result.dtype) or any(is_half(x.dtype) for x in inputs)):
        bind = _on_bits(bind, len(inputs))
    if is_staged(inputs, result):
        return _Staged(bind, items, inputs, result, seconds, pattern, background, group).run
    compute, shape, dtype, empty = bind(items, seconds), result.shape, result.dtype, np.empty

    def run(out: Array | None, *arguments: Any) -> Array:
        if out is None:
            out = empty(shape, dtype)
        compute(0, out, *arguments)
        return out

    return run


class _Staged:
    """Converts each block's inputs, computes it, and converts its result, all while it is in cache."""

    def __init__(
        self,
        bind: Bind,
        items: int,
        inputs: Sequence[Form],
        result: Result,
        seconds: float,
        pattern: Form | None,
        background: float,
        group: int,
    ) -> None:
        self._bind, self._items, self._inputs, self._result = bind, items, inputs, result
        self._seconds, self._pattern, self._background = seconds, pattern, background
        self._size = result.size // items  # of one item's result
        largest_item = max([self._size, *[x.size // items for x in inputs]])
        self._group = group
        self._longest = max(convert.BLOCK_BYTES // result.compute.itemsize // (largest_item * group), 1)

    def _read(self, form: Form, source: Any, first: int, last: int) -> Array:
        dtype, step = self._result.compute, form.size // self._items
        if self._result.reads(form):
            block: Array = source.reshape(-1)[first * step : last * step]
            return block
        return read_positions(
            source, first * step, last * step, np.empty((last - first) * step, dtype), self._background
        )

    def run(self, out: Array | None, *arguments: Any) -> Any:
        result, size, dtype, count = self._result, self._size, self._result.compute, len(self._inputs)
        sources = [typed(x.csr, dtype) if isinstance(x, Sparse) else x for x in arguments[:count]]

        def run_block(first: int, last: int, block: Array | None = None) -> Array:
            blocks = [self._read(form, source, first, last) for form, source in zip(self._inputs, sources, strict=True)]
            block = np.empty((last - first) * size, dtype) if block is None else block
            compute = self._bind(last - first, self._seconds * (last - first) / self._items)
            compute(first, block, *blocks, *arguments[count:])
            return block

        def for_blocks(task: Callable[[int, int], Any]) -> list[Any]:
            items, group = self._items, self._group
            return for_ranges(
                lambda first, last: task(first * group, min(last * group, items)),
                -(-items // group),
                self._seconds,
                self._longest,
            )

        if not result.is_sparse:
            array = result.allocate(out)
            flat = array.reshape(-1)
            if result.is_direct:
                for_blocks(lambda first, last: run_block(first, last, flat[first * size : last * size]))
            else:
                for_blocks(lambda first, last: copy_into(flat[first * size : last * size], run_block(first, last)))
            return array

        if self._pattern is not None:
            pattern = arguments[self._pattern.position].csr
            kept = with_values(pattern, np.empty(len(pattern.data), dtype))
            for_blocks(lambda first, last: kernels.gather(run_block(first, last), kept, first * size, last * size))
            return result.from_pattern(pattern, kept.data, out)

        assembly = Assembly(*layout_of(result.shape), dtype)

        def make_part(first: int, last: int) -> Part:
            return compress_part(assembly, run_block(first, last), first * size, last * size)

        return result.from_csr(assembly.join(for_blocks(make_part)), out)
