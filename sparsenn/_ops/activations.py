"""GELU and SiLU."""

from typing import Any

from sparsenn_kernels.activations import GELU, GELU_TANH, SILU, Activation
from sparsenn_kernels.runtime.launch import RangeKernel

from .._planning.costs import Model
from .._planning.dispatch import Choice, Path, Request
from .._planning.plan import Planner
from .._planning.public import op
from .._planning.spec import Gradient, declare, shape_of_x
from .._planning.splits import Cells
from .._storage.forms import Form
from .._storage.operands import float_type, require_shape
from .._storage.result import OutFormat
from .._storage.sparse import Array
from .drivers.elementwise import by_cells, on_values
from .sampling import matrix_samples

_SPARSE = Model("activation/sparse", overhead=2.5e-5, rows=2e-9, entries=1.2e-9)
_GELU = Model("gelu/dense", overhead=2e-6, cells=3e-10)
_GELU_BACKWARD = Model("gelu_backward/dense", overhead=2e-6, cells=4e-10)
_SILU = Model("silu/dense", overhead=2e-6, cells=2.2e-10)
_SILU_BACKWARD = Model("silu_backward/dense", overhead=2e-6, cells=3e-10)


def _draft(request: Request, dense: Model, kernel: RangeKernel, *inputs: Form) -> Choice:
    """The inputs are `x`, or `dy` and `x`. The result is zero where the first is."""
    lead, x = inputs[0], inputs[-1]
    require_shape("dy", lead, x.shape, "x")
    result = request.result(x.shape, float_type(*inputs), inputs, sparse=lead.is_sparse)
    return request.produce(
        result, by_cells(dense, kernel, [*inputs], lead, result), on_values(_SPARSE, kernel, [*inputs], lead, result)
    )


def _gelu_for(approximate: Any) -> Activation:
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return GELU if approximate == "none" else GELU_TANH


def _draft_gelu(request: Request, x: Form, approximate: Any) -> Choice:
    return _draft(request, _GELU, _gelu_for(approximate).forward, x)


def _draft_gelu_backward(request: Request, dy: Form, x: Form, approximate: Any) -> Choice:
    return _draft(request, _GELU_BACKWARD, _gelu_for(approximate).backward, dy, x)


def _draft_silu(request: Request, x: Form) -> Choice:
    return _draft(request, _SILU, SILU.forward, x)


def _draft_silu_backward(request: Request, dy: Form, x: Form) -> Choice:
    return _draft(request, _SILU_BACKWARD, SILU.backward, dy, x)


_gelu = Planner("gelu", _draft_gelu, "x", sampled=["x"])
_gelu_backward = Planner("gelu_backward", _draft_gelu_backward, "dy", "x", sampled=["dy"])
_silu = Planner("silu", _draft_silu, "x", sampled=["x"])
_silu_backward = Planner("silu_backward", _draft_silu_backward, "dy", "x", sampled=["dy"])


@op
def gelu(
    x: Any, approximate: str = "none", *, path: Path = "auto", out: Array | None = None, out_format: OutFormat = None
) -> Any:
    """`x` times the normal distribution at `x`, or with `approximate="tanh"` its usual approximation. Sparse if `x` is.

    >>> import sparsenn
    >>> sparsenn.gelu([-1.0, 0.0, 1.0]).round(4)
    array([-0.1587,  0.    ,  0.8413])
    """
    return _gelu.run((x,), (approximate,), path, out, out_format)


@op
def gelu_backward(
    dy: Any,
    x: Any,
    approximate: str = "none",
    *,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """The gradient of `gelu`, given its input. Sparse if `dy` is.

    >>> import sparsenn
    >>> sparsenn.gelu_backward([1.0, 1.0], [0.0, 1.0]).round(4)
    array([0.5   , 1.0833])
    """
    return _gelu_backward.run((dy, x), (approximate,), path, out, out_format)


@op
def silu(x: Any, *, path: Path = "auto", out: Array | None = None, out_format: OutFormat = None) -> Any:
    """`x * sigmoid(x)`. Sparse if `x` is.

    >>> import sparsenn
    >>> sparsenn.silu([-1.0, 0.0, 1.0]).round(4)
    array([-0.2689,  0.    ,  0.7311])
    """
    return _silu.run((x,), (), path, out, out_format)


@op
def silu_backward(
    dy: Any, x: Any, *, path: Path = "auto", out: Array | None = None, out_format: OutFormat = None
) -> Any:
    """The gradient of `silu`, given its input. Sparse if `dy` is.

    >>> import sparsenn
    >>> sparsenn.silu_backward([1.0, 1.0], [0.0, 1.0]).round(4)
    array([0.5   , 0.9277])
    """
    return _silu_backward.run((dy, x), (), path, out, out_format)


for _forward, _backward in [(gelu, gelu_backward), (silu, silu_backward)]:
    declare(
        forward=_forward,
        backward=_backward,
        arrays=("x",),
        gradients=(Gradient("x"),),
        shape=shape_of_x,
        samples=matrix_samples(),
        split=Cells(),
    )
