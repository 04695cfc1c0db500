"""Layer and RMS normalisation."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..._arguments import real
from ..._planning.dispatch import Path
from ..._planning.plan import Planner
from ..._planning.public import op
from ..._planning.spec import Arguments, Gradient, declare, shape_of_x
from ..._planning.splits import Rows
from ..._storage.operands import DType
from ..._storage.result import OutFormat
from ..._storage.sparse import Array, Shape
from ..sampling import matrix_samples, normal
from . import drafts

_layer = Planner("layer_norm", drafts.layer_norm, "x", "weight?", "bias?")
_layer_backward = Planner("layer_norm_backward", partial(drafts.backward, True), "dy", "x", "weight?")
_rms = Planner("rms_norm", drafts.rms_norm, "x", "weight?")
_rms_backward = Planner("rms_norm_backward", partial(drafts.backward, False), "dy", "x", "weight?")


@op
def layer_norm(
    x: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axes, whose sizes are `normalized_shape`.

    >>> import numpy as np, sparsenn
    >>> sparsenn.layer_norm(np.float32([30000, 30001, 30002]), 3).round(4)
    array([-1.2247,  0.    ,  1.2247], dtype=float32)
    """
    return _layer.run((x, weight, bias), (normalized_shape,), path, out, out_format, real("eps", eps))


@op
def layer_norm_backward(
    dy: Any,
    x: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    eps: float = 1e-5,
    *,
    path: Path = "auto",
) -> Any:
    """`(dx, dweight, dbias)` for `layer_norm`. The last two are returned even if it had no weight or bias.

    >>> import sparsenn
    >>> dx, dweight, dbias = sparsenn.layer_norm_backward([1.0, 3.0], [0.0, 2.0], 2)
    >>> dweight.round(4), dbias
    (array([-1.,  3.]), array([1., 3.]))
    """
    return _layer_backward.run((dy, x, weight), (normalized_shape,), path, None, None, real("eps", eps))


@op
def rms_norm(
    x: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    eps: float | None = None,
    *,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """`x / sqrt(mean(x**2) + eps) * weight`, over the last axes. Sparse if `x` is.

    `eps=None` is the epsilon of the type that it is computed in.

    >>> import sparsenn
    >>> sparsenn.rms_norm([0.0, 0.0, 0.0, 3.0], 4).round(4)
    array([0., 0., 0., 2.])
    """
    return _rms.run((x, weight), (normalized_shape,), path, out, out_format, _optional_eps(eps))


@op
def rms_norm_backward(
    dy: Any,
    x: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    eps: float | None = None,
    *,
    path: Path = "auto",
) -> Any:
    """`(dx, dweight)` for `rms_norm`, both dense. The second is returned even if it had no weight.

    >>> import sparsenn
    >>> dx, dweight = sparsenn.rms_norm_backward([1.0, 0.0], [2.0, 2.0], 2)
    >>> dx.round(4), dweight.round(4)
    (array([ 0.25, -0.25]), array([1., 0.]))
    """
    return _rms_backward.run((dy, x, weight), (normalized_shape,), path, None, None, _optional_eps(eps))


def _optional_eps(eps: Any) -> float | None:
    return None if eps is None else real("eps", eps)


def _sample_call(x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    return {"x": x, "normalized_shape": x.shape[-1], "weight": normal(x.shape[-1:], dtype)}


for _forward, _backward, _shared in [
    (layer_norm, layer_norm_backward, ("weight", "bias")),
    (rms_norm, rms_norm_backward, ("weight",)),
]:
    declare(
        forward=_forward,
        backward=_backward,
        arrays=("x", *_shared),
        gradients=tuple(Gradient(name) for name in ("x", *_shared)),
        shape=shape_of_x,
        samples=matrix_samples()._replace(arguments=_sample_call),
        split=Rows(trailing_shape="normalized_shape", shared=_shared),
    )
