"""ReLU."""

from typing import Any

from sparsenn_kernels import relu as kernels

from .._planning.costs import Model
from .._planning.dispatch import Choice, Path, Request
from .._planning.plan import Planner
from .._planning.public import op
from .._planning.spec import Gradient, declare, shape_of_x
from .._planning.splits import Cells
from .._storage.forms import Form
from .._storage.halves import is_float
from .._storage.operands import float_type, native, require_shape
from .._storage.result import OutFormat
from .._storage.sparse import Array
from .drivers.elementwise import by_cells, by_entries
from .sampling import matrix_samples

_DENSE = Model("relu/dense", overhead=1.5e-6, cells=1.6e-10)
_SPARSE = Model("relu/sparse", overhead=2.5e-5, rows=3.3e-9, entries=1.9e-9)
_DENSE_BACKWARD = Model("relu_backward/dense", overhead=2e-6, cells=2.4e-10)
_SPARSE_BACKWARD = Model("relu_backward/sparse", overhead=3e-5, rows=7e-9, entries=1.3e-9)


def _draft(request: Request, x: Form) -> Choice:
    result = request.result(x.shape, native(x.dtype), [x], sparse=x.is_sparse)
    kernel = kernels.relu_dense_forward if is_float(x.dtype) else kernels.relu_dense_integers
    return request.produce(
        result,
        by_cells(_DENSE, kernel, [x], x, result),
        by_entries(_SPARSE, kernels.relu_csr_forward, [x], x, result),
    )


def _draft_backward(request: Request, dy: Form, x: Form) -> Choice:
    require_shape("dy", dy, x.shape, "x")
    # The gradient is nonzero only where both are, so the sparse path follows the sparser one.
    lead = min((x, dy), key=lambda form: (not form.is_sparse, form.entries))
    stored = [form for form in (dy, x) if form.is_sparse and not form.is_frame]
    result = request.result(x.shape, float_type(dy, x), stored, sparse=bool(stored))
    return request.produce(
        result,
        by_cells(_DENSE_BACKWARD, kernels.relu_dense_backward, [dy, x], lead, result),
        by_entries(_SPARSE_BACKWARD, kernels.relu_csr_backward, [dy, x], lead, result),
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
    split=Cells(),
    output_as="x",  # the output serves as well, so the input may be overwritten
    keeps_integers=True,
)
