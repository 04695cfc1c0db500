"""Max-pool over one, two and three axes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..._planning.dispatch import Path
from ..._planning.plan import Planner
from ..._planning.public import op
from ..._storage.result import OutFormat
from ..._storage.sparse import Array
from ..windows import Padding, Sizes
from .max_drafts import draft, draft_backward

_FORWARD = {axes: Planner(f"max_pool{axes}d", partial(draft, axes), "x", sampled=["x"]) for axes in (1, 2, 3)}
_BACKWARD = {
    axes: Planner(f"max_pool{axes}d_backward", partial(draft_backward, axes), "dy", "x", "indices?", sampled=["dy"])
    for axes in (1, 2, 3)
}


@op
def max_pool1d(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """Max-pool over the last axis of `(N, C, L)`, `(C, L)` or `(L,)`. See `max_pool2d`.

    >>> import sparsenn
    >>> sparsenn.max_pool1d([[1, 5, 2, 3]], 2)
    array([[5, 3]])
    """
    options = (kernel_size, stride, padding, dilation, ceil_mode, channels_last, input_shape, return_indices)
    return _FORWARD[1].run((x,), options, path, out, out_format)


@op
def max_pool1d_backward(
    dy: Any,
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    indices: Any = None,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """The gradient of `max_pool1d`. See `max_pool2d_backward`.

    >>> import sparsenn
    >>> sparsenn.max_pool1d_backward([[10.0, 20.0]], [[1.0, 5.0, 2.0]], 2, stride=1)
    array([[ 0., 30.,  0.]])
    """
    options = (kernel_size, stride, padding, dilation, ceil_mode, channels_last, input_shape)
    return _BACKWARD[1].run((dy, x, indices), options, path, out, out_format)


@op
def max_pool2d(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """Max-pool over the last two axes of `(N, C, H, W)` or `(C, H, W)`. The result is sparse if `x` is.

    A 2-D `x` is a flattened tensor whose shape is `input_shape`, and the result is flattened at the same
    axis. An unstored zero competes like any other, and padding never does. NaN wins, and the first maximum
    wins a tie. With `return_indices`, also returns each winner's int64 position within its plane.
    With `channels_last`, every array is `(N, H, W, C)` or `(H, W, C)`, and indices are still `h * W + w`.

    >>> import scipy.sparse, sparsenn
    >>> images = scipy.sparse.csr_array([[0.0, 4.0, 0.0, 0.0, 1.0, 0.0, 0.0, -2.0]])
    >>> sparsenn.max_pool2d(images, 2, input_shape=(1, 1, 2, 4)).toarray()
    array([[4., 0.]])
    """
    options = (kernel_size, stride, padding, dilation, ceil_mode, channels_last, input_shape, return_indices)
    return _FORWARD[2].run((x,), options, path, out, out_format)


@op
def max_pool2d_backward(
    dy: Any,
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    indices: Any = None,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """The gradient of `max_pool2d`: each window's `dy` goes to its winner. Sparse if `dy` is.

    The winners are found again from `x`, unless the forward call's `indices` are given.

    >>> import numpy as np, sparsenn
    >>> sparsenn.max_pool2d_backward([[[7.0]]], np.zeros((1, 2, 2)), 2)
    array([[[7., 0.],
            [0., 0.]]])
    """
    options = (kernel_size, stride, padding, dilation, ceil_mode, channels_last, input_shape)
    return _BACKWARD[2].run((dy, x, indices), options, path, out, out_format)


@op
def max_pool3d(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """Max-pool over the last three axes of `(N, C, D, H, W)` or `(C, D, H, W)`. See `max_pool2d`.

    >>> import numpy as np, sparsenn
    >>> sparsenn.max_pool3d(np.arange(8).reshape(1, 2, 2, 2), 2)
    array([[[[7]]]])
    """
    options = (kernel_size, stride, padding, dilation, ceil_mode, channels_last, input_shape, return_indices)
    return _FORWARD[3].run((x,), options, path, out, out_format)


@op
def max_pool3d_backward(
    dy: Any,
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    indices: Any = None,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """The gradient of `max_pool3d`. See `max_pool2d_backward`.

    >>> import numpy as np, sparsenn
    >>> sparsenn.max_pool3d_backward([[[[3.0]]]], np.arange(8.0).reshape(1, 2, 2, 2), 2).ravel()
    array([0., 0., 0., 0., 0., 0., 0., 3.])
    """
    options = (kernel_size, stride, padding, dilation, ceil_mode, channels_last, input_shape)
    return _BACKWARD[3].run((dy, x, indices), options, path, out, out_format)
