"""The linear layer."""

from typing import Any

from ..._planning.dispatch import Path
from ..._planning.plan import Planner
from ..._planning.public import op
from ..._runtime.thread_count import borrowed
from ..._storage.result import OutFormat
from ..._storage.sparse import Array
from . import drafts

_forward = Planner("linear", drafts.forward, "x", "weight", "bias?", sampled=["x", "weight"], is_eager=True)
_backward = Planner(
    "linear_backward", drafts.backward, "dy", "x", "weight", sampled=["dy", "x", "weight"], is_eager=True
)


@op
def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """`x @ weight.T + bias`, for `x` of shape `(..., in)` and `weight` of shape `(out, in)`.

    Either or both may be sparse, and the result is dense. The sparse path skips zeros, so it also serves a
    dense `x` that is mostly zeros. A sparse `x` reads a Fortran-ordered weight fastest.

    >>> import scipy.sparse, sparsenn
    >>> sparsenn.linear(scipy.sparse.csr_array([[0.0, 2.0]]), [[1.0, 10.0], [3.0, 30.0]], [0.5, 0.5])
    array([[20.5, 60.5]])
    """
    options = () if borrowed() is None else (False,)  # BLAS's idle threads would spin against a borrowed team
    return _forward.run((x, weight, bias), options, path, out, out_format)


@op
def linear_backward(
    dy: Any,
    x: Any,
    weight: Any,
    *,
    need_dx: bool = True,
    need_dweight: bool = True,
    dx_on_pattern: bool = False,
    dweight_columns: bool = False,
    path: Path = "auto",
) -> Any:
    """The gradients `(dx, dweight, dbias)` of `linear`, with `None` for one that isn't needed.

    A sparse `weight` gets a sparse gradient on its own pattern, and a dense one a gradient in its own order.
    For a sparse `x`, `dx_on_pattern` computes `dx` only at its entries, and `dweight_columns` gives `dweight` as the
    pair `(columns, values)`, for the update `weight[:, columns] -= rate * values`.

    >>> import sparsenn
    >>> sparsenn.linear_backward([[1.0]], [[0.0, 2.0]], [[3.0, 4.0]])
    (array([[3., 4.]]), array([[0., 2.]]), array([1.]))
    """
    options = (borrowed() is None, need_dx, need_dweight, dx_on_pattern, dweight_columns)
    return _backward.run((dy, x, weight), options, path, None, None)
