"""Dropout. The mask is never stored: it is a function of the seed and each entry's position."""

from typing import Any

from sparsenn_kernels import dropout as kernels

from .._arguments import flag, integer
from .._planning.costs import Model
from .._planning.dispatch import Choice, Path, Request
from .._planning.plan import Planner
from .._planning.public import op
from .._planning.spec import Gradient, declare, shape_of_x
from .._planning.splits import Cells
from .._storage.forms import Form
from .._storage.operands import float_type
from .._storage.result import OutFormat
from .._storage.sparse import Array
from .drivers.elementwise import by_cells, by_entries
from .sampling import matrix_samples
from .seeds import dropout_settings

_DENSE = Model("dropout/dense", overhead=4e-6, cells=2.3e-10)
_SPARSE = Model("dropout/sparse", overhead=3e-5, rows=7e-9, entries=4e-9)


def _draft(request: Request, x: Form) -> Choice:
    result = request.result(x.shape, float_type(x), [x], sparse=x.is_sparse)
    return request.produce(
        result,
        by_cells(_DENSE, kernels.dropout_dense_forward, [x], x, result, is_positional=True),
        by_entries(_SPARSE, kernels.dropout_csr_forward, [x], x, result),
    )


_forward = Planner("dropout", _draft, "x", sampled=["x"], in_place=True)
_backward = Planner("dropout_backward", _draft, "dy", sampled=["dy"], in_place=True)


@op
def dropout(
    x: Any,
    p: float = 0.5,
    training: bool = True,
    *,
    seed: int | None = None,
    offset: int = 0,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """Drop each entry with probability `p`, and scale the rest by `1 / (1 - p)`. Sparse if `x` is.

    The mask depends only on `seed`, `p`, and each entry's row-major position plus `offset`. With no seed, a
    fresh one is drawn.

    >>> import numpy as np, sparsenn
    >>> sparsenn.dropout(np.ones(6), 0.5, seed=1)
    array([2., 2., 0., 2., 0., 2.])
    """
    settings = dropout_settings("p", p, flag("training", training), seed, integer("offset", offset), False)
    return _forward.run((x,), (), path, out, out_format, settings)


@op
def dropout_backward(
    dy: Any,
    p: float = 0.5,
    training: bool = True,
    *,
    seed: int | None = None,
    offset: int = 0,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """The gradient of `dropout`, given the same `p`, `seed` and `offset`. Sparse if `dy` is.

    >>> import numpy as np, sparsenn
    >>> sparsenn.dropout_backward(np.full(6, 3.0), 0.5, seed=1)
    array([6., 6., 0., 6., 0., 6.])
    """
    settings = dropout_settings("p", p, flag("training", training), seed, integer("offset", offset), True)
    return _backward.run((dy,), (), path, out, out_format, settings)


declare(
    forward=dropout,
    backward=dropout_backward,
    arrays=("x",),
    gradients=(Gradient("x"),),
    shape=shape_of_x,
    samples=matrix_samples(p=0.2, seed=0),
    split=Cells(offset="offset"),
)
