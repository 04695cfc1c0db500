"""The routes of an op that treats each element alone. Its result is 0 wherever the operand `lead` is."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsenn_kernels.csr import Csr
from sparsenn_kernels.runtime.kernel import Kernel
from sparsenn_kernels.runtime.launch import RangeKernel

from ..._planning.costs import Model, add_work
from ..._planning.dispatch import Route, Run
from ..._runtime.threads import Launch, run_kernel
from ..._storage.assembly import filter_entries
from ..._storage.convert import to_csr, values_at
from ..._storage.forms import Form
from ..._storage.halves import is_half
from ..._storage.result import Result
from ..._storage.sparse import Array
from .blocks import Compute, can_stream, in_blocks, is_staged, is_worth_streaming
from .routes import dense_route, lookup_work, sparse_route

_BRIEF_SECONDS = 50e-6  # in a call this short, each Python frame shows
# (out, the pattern, each input's value at its entries, the call's values, the estimated seconds) -> the op's result
_OnEntries = Callable[[Array | None, Csr, tuple[Array, ...], Sequence[Any], float], Any]


def by_cells(
    model: Model, kernel: RangeKernel, inputs: list[Form], lead: Form, result: Result, is_positional: bool = False
) -> Route:
    """For a `dense_map`. One that `is_positional` also takes the call's settings, and its block's first position."""
    result = result.with_halves()

    def bind(count: int, seconds: float) -> Compute:
        launch = Launch(kernel, count, seconds)
        is_large = is_worth_streaming(count * result.dtype.itemsize, result.has_out)
        if is_positional:
            return lambda first, y, x, settings: launch((y, (x,), is_large and can_stream(y, x), settings, first))
        return lambda first, y, *blocks: launch((y, blocks, is_large and can_stream(y, blocks[0])))

    def prepare(seconds: float) -> Run:
        is_converted = is_staged(inputs, result) or any(is_half(x.dtype) for x in inputs)
        if is_converted or is_positional or seconds > _BRIEF_SECONDS:
            return in_blocks(bind, result.size, inputs, result, seconds)
        launch, shape, dtype, empty = Launch(kernel, result.size, seconds), result.shape, result.dtype, np.empty

        def run_briefly(out: Array | None, *arrays: Array) -> Array:
            if out is None:
                out = empty(shape, dtype)
            launch((out, arrays, False))
            return out

        return run_briefly

    return dense_route(model, prepare, result.size, inputs, result, lead.entries)


def _following(
    model: Model, compute: _OnEntries, inputs: list[Form], lead: Form, result: Result, worth_scanning: bool
) -> Route:
    dtype, count = result.compute, len(inputs)

    def prepare(seconds: float) -> Run:
        def run(out: Array | None, *arguments: Any) -> Any:
            pattern = to_csr(arguments[lead.position], dtype)
            values = [pattern.data if x is lead else values_at(pattern, arguments[x.position], dtype) for x in inputs]
            return compute(out, pattern, tuple(values), arguments[count:], seconds)

        return run

    work = add_work(*[lookup_work(x, lead.entries) for x in inputs if x is not lead])
    workspace = sum(lead.entries * dtype.itemsize + x.csr_copy_bytes(dtype) for x in inputs if x is not lead)
    return sparse_route(model, prepare, lead, result, work, workspace, worth_scanning=worth_scanning)


def by_entries(model: Model, kernel: Kernel[int], inputs: list[Form], lead: Form, result: Result) -> Route:
    """For an `entry_map`, whose formula is so cheap that finding a dense operand's zeros can't pay."""

    def compute(out: Array | None, pattern: Csr, values: Any, settings: Sequence[Any], seconds: float) -> Any:
        csr = filter_entries(pattern, lambda y, stretch: kernel(pattern, y, values, *settings, stretch), seconds)
        return result.from_csr(csr, out)

    return _following(model, compute, inputs, lead, result, worth_scanning=False)


def on_values(model: Model, kernel: RangeKernel, inputs: list[Form], lead: Form, result: Result) -> Route:
    """Runs a `dense_map` over the entries' values. This suits a costly formula that seldom gives 0."""

    def compute(out: Array | None, pattern: Csr, values: Any, settings: Sequence[Any], seconds: float) -> Any:
        mapped = np.empty_like(pattern.data)
        run_kernel(kernel, (mapped, values, False), len(mapped), seconds)
        return result.from_nonzeros(pattern, mapped, out)

    return _following(model, compute, inputs, lead, result, worth_scanning=True)
