"""Batch normalisation."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..._arguments import flag, real
from ..._planning.dispatch import Path
from ..._planning.plan import Planner
from ..._planning.public import op
from ..._planning.spec import Arguments, Gradient, OpSpec, Samples, Trial, declare, shape_of_x
from ..._planning.splits import Channels
from ..._storage.halves import is_float
from ..._storage.operands import FLOAT32, DType, is_lazy
from ..._storage.result import OutFormat
from ..._storage.sparse import Array, Shape
from ..sampling import Dice, both_directions, normal, per_sample
from . import batch_drafts

_RUNNING = ("running_mean", "running_var")
_forward = Planner("batch_norm", batch_drafts.forward, "x", "running_mean?", "running_var?", "weight?", "bias?")
_backward = Planner("batch_norm_backward", batch_drafts.backward, "dy", "x", "running_mean?", "running_var?", "weight?")


def _require_updatable(running_mean: Any, running_var: Any) -> None:
    """The gate would copy a list, and the update would be lost."""
    for name, array in zip(_RUNNING, (running_mean, running_var), strict=True):
        if array is None or is_lazy(array):
            continue
        if not isinstance(array, np.ndarray) or not is_float(array.dtype):
            got = array.dtype if isinstance(array, np.ndarray) else type(array).__name__
            raise TypeError(f"{name} is updated in training, so it must be a NumPy array of floats, got {got}")
        if not array.flags.writeable or (array.size > 1 and 0 in array.strides):
            raise ValueError(f"{name} is updated in training, so it must be writable; pass a copy")
    are_arrays = isinstance(running_mean, np.ndarray) and isinstance(running_var, np.ndarray)
    if are_arrays and np.shares_memory(running_mean, running_var):
        raise ValueError("running_mean and running_var are updated in training, so they can't share memory")


@op
def batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, for each channel of `(N, C, ...)` or `(N, ..., C)`.

    In `training` the statistics are the batch's, and the running arrays, unless both are None, move towards them in
    place. Otherwise they are the running ones.

    >>> import numpy as np, sparsenn
    >>> mean, variance = np.zeros(1), np.ones(1)
    >>> sparsenn.batch_norm([[0.0], [2.0]], mean, variance, training=True).round(4).ravel(), mean, variance
    (array([-1.,  1.]), array([0.1]), array([1.1]))
    """
    if training := flag("training", training):
        _require_updatable(running_mean, running_var)
    operands, options = (x, running_mean, running_var, weight, bias), (training, channels_last, input_shape)
    return _forward.run(operands, options, path, out, out_format, real("momentum", momentum), real("eps", eps))


@op
def batch_norm_backward(
    dy: Any,
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    training: bool = False,
    eps: float = 1e-5,
    *,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    path: Path = "auto",
) -> Any:
    """`(dx, dweight, dbias)` for `batch_norm`. The last two are returned even if it had no weight or bias.

    >>> import sparsenn
    >>> dx, dweight, dbias = sparsenn.batch_norm_backward([[1.0], [3.0]], [[0.0], [2.0]], None, None, training=True)
    >>> dweight.round(4), dbias
    (array([2.]), array([4.]))
    """
    options = (flag("training", training), channels_last, input_shape)
    return _backward.run((dy, x, running_mean, running_var, weight), options, path, None, None, real("eps", eps))


def _arguments(x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    tensor = shape or (x.shape if x.ndim > 1 else (*x.shape, 1))
    x, channels = x if x.ndim > 1 else x.reshape(tensor), tensor[1:2]
    running = {"running_mean": np.zeros(channels, dtype), "running_var": np.ones(channels, dtype)}
    return {"x": x, **running, "weight": normal(channels, dtype), "training": True, "input_shape": tensor}


def _trials(spec: OpSpec, dice: Dice) -> Iterator[Trial]:
    shape = (dice.size(2, 32), dice.size(8, 128), *[dice.size(4, 40)] * 2)
    yield from both_directions(spec, _arguments(normal(shape, FLOAT32), None, FLOAT32), dice)


declare(
    forward=batch_norm,
    backward=batch_norm_backward,
    arrays=("x", *_RUNNING, "weight", "bias"),
    gradients=(Gradient("x"), Gradient("weight"), Gradient("bias")),
    shape=shape_of_x,
    samples=Samples((16, 64, 28, 28), "N,C,H,W", per_sample, _arguments, _trials),
    split=Channels(shared=(*_RUNNING, "weight", "bias")),
    updated=_RUNNING,
)
