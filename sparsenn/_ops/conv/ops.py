"""The public convolutions."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from ..._planning.dispatch import Path
from ..._planning.plan import Planner
from ..._planning.public import op
from ..._storage.result import OutFormat
from ..._storage.sparse import Array
from ..windows import Padding, Sizes
from . import drafts

_forward = {
    axes: Planner(
        f"conv{axes}d", partial(drafts.forward, axes), "x", "weight", "bias?", sampled=["x", "weight"], is_eager=True
    )
    for axes in (1, 2, 3)
}
_backward = {
    axes: Planner(
        f"conv{axes}d_backward",
        partial(drafts.backward, axes),
        "dy",
        "x",
        "weight",
        sampled=["dy", "x", "weight"],
        is_eager=True,
    )
    for axes in (1, 2, 3)
}


@op
def conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Padding | Literal["causal"] = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    weight_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """Convolution over `(N, C, L)` or `(C, L)`. `padding` may also be "causal". See `conv2d`.

    >>> import sparsenn
    >>> sparsenn.conv1d([[1.0, 2.0, 3.0]], [[[10.0, 1.0]]], padding="causal")
    array([[ 1., 12., 23.]])
    """
    options = (stride, padding, dilation, groups, channels_last, input_shape, weight_shape)
    return _forward[1].run((x, weight, bias), options, path, out, out_format)


@op
def conv1d_backward(
    dy: Any,
    x: Any,
    weight: Any,
    stride: Sizes = 1,
    padding: Padding | Literal["causal"] = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    need_dx: bool = True,
    need_dweight: bool = True,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    weight_shape: Sequence[int] | None = None,
    path: Path = "auto",
) -> Any:
    """The gradients of `conv1d`. See `conv2d_backward`.

    >>> import sparsenn
    >>> sparsenn.conv1d_backward([[1.0]], [[2.0, 3.0]], [[[10.0, 1.0]]])
    (array([[10.,  1.]]), array([[[2., 3.]]]), array([1.]))
    """
    options = (need_dx, need_dweight, stride, padding, dilation, groups, channels_last, input_shape, weight_shape)
    return _backward[1].run((dy, x, weight), options, path, None, None)


@op
def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    weight_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """Convolution over `(N, C, H, W)` or `(C, H, W)`, as in PyTorch. The result is dense.

    `weight` is `(out, in / groups, kH, kW)`. With `channels_last`, `x` and the result are `(N, H, W, C)`, which is
    fastest. A 2-D `x` or `weight`, dense or sparse, is a flattened tensor of `input_shape` or `weight_shape`.
    The sparse path skips the zeros of `x` or of `weight`, however they are stored.

    >>> import numpy as np, sparsenn
    >>> sparsenn.conv2d([[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]], np.ones((1, 1, 2, 2)))
    array([[[12., 16.]]])
    """
    options = (stride, padding, dilation, groups, channels_last, input_shape, weight_shape)
    return _forward[2].run((x, weight, bias), options, path, out, out_format)


@op
def conv2d_backward(
    dy: Any,
    x: Any,
    weight: Any,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    need_dx: bool = True,
    need_dweight: bool = True,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    weight_shape: Sequence[int] | None = None,
    path: Path = "auto",
) -> Any:
    """The gradients `(dx, dweight, dbias)` of `conv2d`, with `None` for one that isn't needed.

    A sparse `weight` gets a sparse gradient on its own pattern, and a dense one a gradient in its own order.

    >>> import numpy as np, sparsenn
    >>> dx, dweight, dbias = sparsenn.conv2d_backward(np.ones((1, 1, 2)), np.ones((1, 2, 3)), np.ones((1, 1, 2, 2)))
    >>> dx
    array([[[1., 2., 1.],
            [1., 2., 1.]]])
    """
    options = (need_dx, need_dweight, stride, padding, dilation, groups, channels_last, input_shape, weight_shape)
    return _backward[2].run((dy, x, weight), options, path, None, None)


@op
def conv3d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    weight_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """Convolution over `(N, C, D, H, W)` or `(C, D, H, W)`. See `conv2d`.

    >>> import numpy as np, sparsenn
    >>> sparsenn.conv3d(np.ones((1, 2, 2, 2)), np.ones((1, 1, 2, 2, 2)))
    array([[[[8.]]]])
    """
    options = (stride, padding, dilation, groups, channels_last, input_shape, weight_shape)
    return _forward[3].run((x, weight, bias), options, path, out, out_format)


@op
def conv3d_backward(
    dy: Any,
    x: Any,
    weight: Any,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    need_dx: bool = True,
    need_dweight: bool = True,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    weight_shape: Sequence[int] | None = None,
    path: Path = "auto",
) -> Any:
    """The gradients of `conv3d`. See `conv2d_backward`.

    >>> import numpy as np, sparsenn
    >>> sparsenn.conv3d_backward([[[[3.0]]]], np.ones((1, 2, 2, 2)), np.ones((1, 1, 2, 2, 2)))[2]
    array([3.])
    """
    options = (need_dx, need_dweight, stride, padding, dilation, groups, channels_last, input_shape, weight_shape)
    return _backward[3].run((dy, x, weight), options, path, None, None)
