"""Max-pool over one, two and three axes."""

from collections.abc import Sequence
from typing import Any

from ..._dispatch import Path
from ..._planning.public import op
from ..._storage.results import OutFormat
from ..._storage.sparse import Array
from ..windows import Padding, Sizes
from . import calls
from .geometry import Window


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
    window = Window(1, kernel_size, stride, padding, dilation, ceil_mode, input_shape)
    return calls.forward(x, window, return_indices, path, out, out_format)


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
    window = Window(1, kernel_size, stride, padding, dilation, ceil_mode, input_shape)
    return calls.backward(dy, x, window, indices, path, out, out_format)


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
    input_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """Max-pool over the last two axes of `(N, C, H, W)` or `(C, H, W)`. The result is sparse if `x` is.

    A 2-D `x` is a flattened tensor whose shape is `input_shape`, and the result is flattened at the same
    axis. An unstored zero competes like any other, and padding never does. NaN wins, and the first maximum
    wins a tie. With `return_indices`, also returns each winner's int64 position within its plane.

    >>> import scipy.sparse, sparsenn
    >>> images = scipy.sparse.csr_array([[0.0, 4.0, 0.0, 0.0, 1.0, 0.0, 0.0, -2.0]])
    >>> sparsenn.max_pool2d(images, 2, input_shape=(1, 1, 2, 4)).toarray()
    array([[4., 0.]])
    """
    window = Window(2, kernel_size, stride, padding, dilation, ceil_mode, input_shape)
    return calls.forward(x, window, return_indices, path, out, out_format)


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
    window = Window(2, kernel_size, stride, padding, dilation, ceil_mode, input_shape)
    return calls.backward(dy, x, window, indices, path, out, out_format)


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
    window = Window(3, kernel_size, stride, padding, dilation, ceil_mode, input_shape)
    return calls.forward(x, window, return_indices, path, out, out_format)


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
    window = Window(3, kernel_size, stride, padding, dilation, ceil_mode, input_shape)
    return calls.backward(dy, x, window, indices, path, out, out_format)
