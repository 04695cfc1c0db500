"""Softmax over all of an axis, softmax over its stored entries, and their shared backward."""

from typing import Any

import scipy.sparse

from ..._planning.dispatch import Path
from ..._planning.plan import Planner
from ..._planning.public import op
from ..._planning.spec import Arguments, Gradient, declare, shape_of_x
from ..._planning.splits import Rows
from ..._storage.operands import DType
from ..._storage.result import OutFormat
from ..._storage.sparse import Array, Shape
from ..sampling import as_rows, matrix_samples
from . import drafts

_forward = Planner("softmax", drafts.softmax, "x", sampled=["x"], in_place=True)
_over_entries = Planner("sparse_softmax", drafts.sparse_softmax, "x")
_backward = Planner("softmax_backward", drafts.backward, "dy", "y", sampled=["y"], in_place=True)


@op
def softmax(
    x: Any, axis: int = -1, *, path: Path = "auto", out: Array | None = None, out_format: OutFormat = None
) -> Any:
    """Softmax over `axis`. An unstored entry is a 0 and gets weight too, so the result is dense.

    A row of only `-inf` gives zeros. NaN or `+inf` makes its own row NaN.

    >>> import sparsenn
    >>> sparsenn.softmax([0.0, 0.0, 1.0]).round(4)
    array([0.2119, 0.2119, 0.5761])
    """
    return _forward.run((x,), (axis,), path, out, out_format)


@op
def sparse_softmax(
    x: Any, axis: int = -1, *, path: Path = "auto", out: Array | None = None, out_format: OutFormat = None
) -> Any:
    """Softmax over the stored entries of a sparse `x` only, stored zeros included. It keeps the pattern.

    >>> import scipy.sparse, sparsenn
    >>> sparsenn.sparse_softmax(scipy.sparse.csr_array([[3.0, 0.0, 3.0]])).toarray()
    array([[0.5, 0. , 0.5]])
    """
    return _over_entries.run((x,), (axis,), path, out, out_format)


@op
def softmax_backward(
    dy: Any, y: Any, axis: int = -1, *, path: Path = "auto", out: Array | None = None, out_format: OutFormat = None
) -> Any:
    """The gradient of either softmax, given its output `y`. An entry where `y` is 0 takes no part.

    If `y` is sparse, so is the result, with the same pattern.

    >>> import sparsenn
    >>> sparsenn.softmax_backward([1.0, 0.0], [0.5, 0.5])
    array([ 0.25, -0.25])
    """
    return _backward.run((dy, y), (axis,), path, out, out_format)


def _as_stored(x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    return {"x": x if scipy.sparse.issparse(x) else scipy.sparse.csr_array(x.reshape(as_rows(x.shape)).astype(dtype))}


for _softmax, _samples in [
    (softmax, matrix_samples()),
    (sparse_softmax, matrix_samples()._replace(arguments=_as_stored)),
]:
    declare(
        forward=_softmax,
        backward=softmax_backward,
        arrays=("x",),
        gradients=(Gradient("x"),),
        shape=shape_of_x,
        samples=_samples,
        split=Rows(axis="axis"),
        output_as="y",
    )
