"""ReLU."""

from functools import partial
from typing import Any

from sparsenn_kernels import relu as kernels
from sparsenn_kernels.runtime.launch import RangeKernel

from .._planning.costs import Model
from .._planning.dispatch import Choice, Path, Request, Run
from .._planning.plan import Planner
from .._planning.public import op
from .._planning.spec import Gradient, declare, shape_of_x
from .._runtime.threads import Launch
from .._storage.assembly import filter_entries
from .._storage.convert import SECONDS_PER_ENTRY, to_csr, values_at
from .._storage.forms import Form
from .._storage.operands import float_type, native, require_shape
from .._storage.result import OutFormat, Result
from .._storage.sparse import Array, Operand, with_values
from .drivers.blocks import Compute, can_stream, in_blocks, is_worth_streaming
from .drivers.routes import dense_route, lookup_work, sparse_route
from .sampling import matrix_samples

_DENSE = Model("relu/dense", overhead=1.5e-6, cells=1.6e-10)
_SPARSE = Model("relu/sparse", overhead=2.5e-5, rows=3.3e-9, entries=1.9e-9)
_DENSE_BACKWARD = Model("relu_backward/dense", overhead=2e-6, cells=2.4e-10)
_SPARSE_BACKWARD = Model("relu_backward/sparse", overhead=3e-5, rows=7e-9, entries=1.3e-9)


def _dense(kernel: RangeKernel, inputs: list[Form], result: Result, seconds: float) -> Run:
    def bind(count: int, seconds: float) -> Compute:
        launch, is_large = Launch(kernel, count, seconds), is_worth_streaming(count * result.compute.itemsize)
        return lambda first, y, *blocks: launch((*blocks, y, is_large and can_stream(y, blocks[0])))

    return in_blocks(bind, result.size, inputs, result, seconds)


def _draft(request: Request, x: Form) -> Choice:
    result = request.result(x.shape, native(x.dtype), [x], sparse=x.is_sparse)

    def by_entries(out: Array | None, x: Operand) -> Any:
        csr = to_csr(x, result.compute)
        kept = filter_entries(
            csr, lambda y, first, last: kernels.relu_csr_forward(csr, y, first, last), SECONDS_PER_ENTRY
        )
        return result.from_csr(kept, out)

    return request.produce(
        result,
        dense_route(_DENSE, partial(_dense, kernels.relu_dense_forward, [x], result), x.size, [x], result, x.entries),
        sparse_route(_SPARSE, lambda seconds: by_entries, x, result, worth_scanning=False),
    )


def _draft_backward(request: Request, dy: Form, x: Form) -> Choice:
    require_shape("dy", dy, x.shape, "x")
    # The gradient is nonzero only where both are, so the sparse path follows the sparser one.
    lead, other = sorted((x, dy), key=lambda form: (not form.is_sparse, form.entries))
    result = request.result(x.shape, float_type(dy, x), [dy, x], sparse=lead.is_sparse)
    dtype = result.compute

    def by_entries(out: Array | None, *operands: Operand) -> Any:
        pattern = to_csr(operands[lead.position], dtype)
        looked_up = values_at(pattern, operands[other.position], dtype)
        gradient, gate = (with_values(pattern, looked_up), pattern.data) if lead is x else (pattern, looked_up)
        kept = filter_entries(
            gradient,
            lambda dx, first, last: kernels.relu_csr_backward(gradient, gate, dx, first, last),
            SECONDS_PER_ENTRY,
        )
        return result.from_csr(kept, out)

    by_cells = partial(_dense, kernels.relu_dense_backward, [dy, x], result)
    work, workspace = lookup_work(other, lead.entries), lead.entries * dtype.itemsize
    return request.produce(
        result,
        dense_route(_DENSE_BACKWARD, by_cells, x.size, [dy, x], result, lead.entries),
        sparse_route(_SPARSE_BACKWARD, lambda seconds: by_entries, lead, result, work, workspace, worth_scanning=False),
    )


_forward = Planner("relu", _draft, "x", sampled=["x"], in_place=True)
_backward = Planner("relu_backward", _draft_backward, "dy", "x", sampled=["dy", "x"], in_place=True)


@op
def relu(x: Any, *, path: Path = "auto", out: Array | None = None, out_format: OutFormat = None) -> Any:
    """`max(x, 0)`, in the type of `x`. NaN passes through. The result is sparse if `x` is.

    >>> import sparsenn
    >>> sparsenn.relu([-1.0, 2.0])
    array([0., 2.])
    """
    return _forward.run((x,), (), path, out, out_format)


@op
def relu_backward(
    dy: Any, x: Any, *, path: Path = "auto", out: Array | None = None, out_format: OutFormat = None
) -> Any:
    """0 where `x <= 0`, and `dy` elsewhere. `x` may be ReLU's input or its output.

    The result is sparse if either is.

    >>> import sparsenn
    >>> sparsenn.relu_backward([5.0, 7.0], [-1.0, 2.0])
    array([0., 7.])
    """
    return _backward.run((dy, x), (), path, out, out_format)


declare(
    forward=relu,
    backward=relu_backward,
    arrays=("x",),
    gradients=(Gradient("x"),),
    shape=shape_of_x,
    samples=matrix_samples(is_dy_sparse=True),
    output_as="x",  # the output serves as well, so the input may be overwritten
    keeps_integers=True,
)
