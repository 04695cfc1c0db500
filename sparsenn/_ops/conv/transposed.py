"""The public transposed convolutions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..._planning.dispatch import Path
from ..._planning.plan import Planner
from ..._planning.public import op
from ..._storage.result import OutFormat
from ..._storage.sparse import Array
from ..windows import Pads, Sizes
from . import drafts

_forward = {
    axes: Planner(
        f"conv_transpose{axes}d",
        partial(drafts.transposed_forward, axes),
        "x",
        "weight",
        "bias?",
        sampled=["x", "weight"],
        is_eager=True,
    )
    for axes in (1, 2, 3)
}
_backward = {
    axes: Planner(
        f"conv_transpose{axes}d_backward",
        partial(drafts.backward, axes, is_transposed=True),
        "dy",
        "x",
        "weight",
        sampled=["dy", "x", "weight"],
        is_eager=True,
    )
    for axes in (1, 2, 3)
}


@op
def conv_transpose1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Pads = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    weight_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """The transpose of `conv1d`, over `(N, C, L)` or `(C, L)`. See `conv_transpose2d`.

    >>> import sparsenn
    >>> sparsenn.conv_transpose1d([[1.0, 2.0]], [[[1.0, 10.0, 100.0]]], stride=2, padding=1, output_padding=1)
    array([[ 10., 102.,  20., 200.]])
    """
    options = (stride, padding, dilation, groups, channels_last, input_shape, weight_shape, output_padding)
    return _forward[1].run((x, weight, bias), options, path, out, out_format)


@op
def conv_transpose1d_backward(
    dy: Any,
    x: Any,
    weight: Any,
    stride: Sizes = 1,
    padding: Pads = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    need_dx: bool = True,
    need_dweight: bool = True,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    weight_shape: Sequence[int] | None = None,
    path: Path = "auto",
) -> Any:
    """The gradients of `conv_transpose1d`. See `conv2d_backward`.

    >>> import sparsenn
    >>> sparsenn.conv_transpose1d_backward([[2.0, 3.0]], [[1.0]], [[[10.0, 1.0]]])
    (array([[23.]]), array([[[2., 3.]]]), array([5.]))
    """
    options = (stride, padding, dilation, groups, channels_last, input_shape, weight_shape, output_padding)
    return _backward[1].run((dy, x, weight), (need_dx, need_dweight, *options), path, None, None)


@op
def conv_transpose2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Pads = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    weight_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """The transpose of `conv2d`, as in PyTorch: each input adds its filter to the result, `stride` apart.

    `weight` is `(in, out / groups, kH, kW)`. `padding` is cut from the result's ends, and `output_padding` is added
    to the far one. The layouts and the flattened tensors are those of `conv2d`.

    >>> import numpy as np, sparsenn
    >>> sparsenn.conv_transpose2d([[[1.0, 2.0]]], np.ones((1, 1, 2, 2)), stride=2)
    array([[[1., 1., 2., 2.],
            [1., 1., 2., 2.]]])
    """
    options = (stride, padding, dilation, groups, channels_last, input_shape, weight_shape, output_padding)
    return _forward[2].run((x, weight, bias), options, path, out, out_format)


@op
def conv_transpose2d_backward(
    dy: Any,
    x: Any,
    weight: Any,
    stride: Sizes = 1,
    padding: Pads = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    need_dx: bool = True,
    need_dweight: bool = True,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    weight_shape: Sequence[int] | None = None,
    path: Path = "auto",
) -> Any:
    """The gradients of `conv_transpose2d`. See `conv2d_backward`.

    >>> import numpy as np, sparsenn
    >>> sparsenn.conv_transpose2d_backward(np.ones((1, 2, 2)), [[[3.0]]], np.ones((1, 1, 2, 2)))[0]
    array([[[4.]]])
    """
    options = (stride, padding, dilation, groups, channels_last, input_shape, weight_shape, output_padding)
    return _backward[2].run((dy, x, weight), (need_dx, need_dweight, *options), path, None, None)


@op
def conv_transpose3d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Pads = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    weight_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """The transpose of `conv3d`, over `(N, C, D, H, W)` or `(C, D, H, W)`. See `conv_transpose2d`.

    >>> import numpy as np, sparsenn
    >>> sparsenn.conv_transpose3d(np.ones((1, 2, 2, 2)), np.ones((1, 5, 2, 2, 2)), stride=2).shape
    (5, 4, 4, 4)
    """
    options = (stride, padding, dilation, groups, channels_last, input_shape, weight_shape, output_padding)
    return _forward[3].run((x, weight, bias), options, path, out, out_format)


@op
def conv_transpose3d_backward(
    dy: Any,
    x: Any,
    weight: Any,
    stride: Sizes = 1,
    padding: Pads = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    need_dx: bool = True,
    need_dweight: bool = True,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    weight_shape: Sequence[int] | None = None,
    path: Path = "auto",
) -> Any:
    """The gradients of `conv_transpose3d`. See `conv2d_backward`.

    >>> import numpy as np, sparsenn
    >>> sparsenn.conv_transpose3d_backward(np.ones((1, 2, 2, 2)), [[[[3.0]]]], np.ones((1, 1, 2, 2, 2)))[2]
    array([8.])
    """
    options = (stride, padding, dilation, groups, channels_last, input_shape, weight_shape, output_padding)
    return _backward[3].run((dy, x, weight), (need_dx, need_dweight, *options), path, None, None)
