"""The cross-entropy loss."""

from typing import Any

import numpy as np

from ..._planning.dispatch import Path
from ..._planning.plan import Planner
from ..._planning.public import op
from ..._planning.spec import Arguments, Gradient, declare
from ..._planning.splits import Losses
from ..._storage.operands import DType
from ..._storage.result import OutFormat
from ..._storage.sparse import Array, Shape
from ..sampling import matrix_samples
from . import drafts

_forward = Planner("cross_entropy", drafts.forward, "x", "target", "weight?")
_backward = Planner("cross_entropy_backward", drafts.backward, "dy", "x", "target", "weight?")


@op
def cross_entropy(
    x: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """The loss of scores `x`, which are `(N, C, ...)` or `(C,)`. A reduced loss is a 0-d array.

    `target` is integer classes, or probabilities of the shape of `x`. `weight` has one value for each class.

    >>> import sparsenn
    >>> float(sparsenn.cross_entropy([[0.0, 0.0], [5.0, 0.0]], [1, -100]).round(4))
    0.6931
    """
    return _forward.run((x, target, weight), (ignore_index, reduction, label_smoothing), path, out, out_format)


@op
def cross_entropy_backward(
    dy: Any,
    x: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """The gradient of `cross_entropy` with respect to `x`. `dy` has the loss's shape, so it is often just 1.

    >>> import sparsenn
    >>> sparsenn.cross_entropy_backward(1.0, [[0.0, 0.0], [5.0, 0.0]], [1, -100])
    array([[ 0.5, -0.5],
           [ 0. ,  0. ]])
    """
    return _backward.run((dy, x, target, weight), (ignore_index, reduction, label_smoothing), path, out, out_format)


def _shape(arguments: Arguments) -> Shape:
    return drafts.without_classes(tuple(arguments["x"].shape)) if arguments.get("reduction") == "none" else ()


def _sample_call(x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    return {"x": x, "target": np.arange(x.shape[0]) % x.shape[1]}


declare(
    forward=cross_entropy,
    backward=cross_entropy_backward,
    arrays=("x", "target", "weight"),
    gradients=(Gradient("x"),),
    shape=_shape,
    samples=matrix_samples()._replace(arguments=_sample_call),
    split=Losses(shared=("weight",)),
)
