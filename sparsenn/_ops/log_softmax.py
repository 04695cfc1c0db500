"""The logarithm of softmax."""

from typing import Any

from sparsenn_kernels.softmax.along import LOG_BACKWARD, LOG_FORWARD

from .._planning.costs import Model
from .._planning.dispatch import Choice, Path, Request
from .._planning.plan import Planner
from .._planning.public import op
from .._planning.spec import Gradient, declare, shape_of_x
from .._planning.splits import Rows
from .._storage.forms import Form
from .._storage.operands import float_type, require_shape
from .._storage.result import OutFormat
from .._storage.sparse import Array
from .drivers.along import Axis, along_route
from .sampling import matrix_samples

_FORWARD = Model("log_softmax/dense", overhead=2e-6, cells=3.5e-10, lanes=1.5e-8, inner_cells=5e-10)
_BACKWARD = Model("log_softmax_backward/dense", overhead=2e-6, cells=4e-10, lanes=1e-8, inner_cells=5e-10)


def _draft(request: Request, x: Form, axis: Any) -> Choice:
    along, result = Axis.of(x.shape, axis), request.result(x.shape, float_type(x), [x])
    return request.produce(result, along_route(_FORWARD, LOG_FORWARD, along, [x], result))


def _draft_backward(request: Request, dy: Form, y: Form, axis: Any) -> Choice:
    require_shape("dy", dy, y.shape, "y")
    along, result = Axis.of(y.shape, axis), request.result(y.shape, float_type(dy, y), [dy, y])
    return request.produce(result, along_route(_BACKWARD, LOG_BACKWARD, along, [dy, y], result))


_forward = Planner("log_softmax", _draft, "x")
_backward = Planner("log_softmax_backward", _draft_backward, "dy", "y")


@op
def log_softmax(
    x: Any, axis: int = -1, *, path: Path = "auto", out: Array | None = None, out_format: OutFormat = None
) -> Any:
    """`log(softmax(x, axis))`, which doesn't underflow. A row of only `-inf` stays `-inf`.

    >>> import sparsenn
    >>> sparsenn.log_softmax([0.0, 1000.0])
    array([-1000.,     0.])
    """
    return _forward.run((x,), (axis,), path, out, out_format)


@op
def log_softmax_backward(
    dy: Any, y: Any, axis: int = -1, *, path: Path = "auto", out: Array | None = None, out_format: OutFormat = None
) -> Any:
    """The gradient of `log_softmax`, given its output `y`. It is zero for a row of only `-inf`.

    >>> import sparsenn
    >>> sparsenn.log_softmax_backward([1.0, 0.0], sparsenn.log_softmax([0.0, 0.0]))
    array([ 0.5, -0.5])
    """
    return _backward.run((dy, y), (axis,), path, out, out_format)


declare(
    forward=log_softmax,
    backward=log_softmax_backward,
    arrays=("x",),
    gradients=(Gradient("x"),),
    shape=shape_of_x,
    samples=matrix_samples(),
    split=Rows(axis="axis"),
    output_as="y",
)
