"""Average pool over one, two and three axes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..._planning.dispatch import Path
from ..._planning.plan import Planner
from ..._planning.public import op
from ..._storage.result import OutFormat
from ..._storage.sparse import Array
from ..windows import Padding, Sizes
from .avg_drafts import draft, draft_backward

_FORWARD = {axes: Planner(f"avg_pool{axes}d", partial(draft, axes), "x", sampled=["x"]) for axes in (1, 2, 3)}
_BACKWARD = {
    axes: Planner(f"avg_pool{axes}d_backward", partial(draft_backward, axes), "dy", "x", sampled=["dy"])
    for axes in (1, 2, 3)
}


@op
def avg_pool1d(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """Average over the last axis of `(N, C, L)`, `(C, L)` or `(L,)`. See `avg_pool2d`.

    >>> import sparsenn
    >>> sparsenn.avg_pool1d([[1.0, 5.0, 2.0, 3.0]], 2)
    array([[3. , 2.5]])
    """
    options = (kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, channels_last, input_shape)
    return _FORWARD[1].run((x,), options, path, out, out_format)


@op
def avg_pool1d_backward(
    dy: Any,
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """The gradient of `avg_pool1d`. See `avg_pool2d_backward`.

    >>> import sparsenn
    >>> sparsenn.avg_pool1d_backward([[10.0, 20.0]], [[1.0, 5.0, 2.0]], 2, stride=1)
    array([[ 5., 15., 10.]])
    """
    options = (kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, channels_last, input_shape)
    return _BACKWARD[1].run((dy, x), options, path, out, out_format)


@op
def avg_pool2d(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """Average over windows of `(N, C, H, W)` or `(C, H, W)`. The result is sparse if `x` is.

    Layouts, `input_shape` and `padding` are those of `max_pool2d`. Padding is zeros, and counts towards a window's
    size unless `count_include_pad` is off. `divisor_override` replaces that size. Integers give float32.

    >>> import scipy.sparse, sparsenn
    >>> images = scipy.sparse.csr_array([[0.0, 4.0, 0.0, 0.0, 1.0, 0.0, 0.0, -2.0]])
    >>> sparsenn.avg_pool2d(images, 2, input_shape=(1, 1, 2, 4)).toarray()
    array([[ 1.25, -0.5 ]])
    """
    options = (kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, channels_last, input_shape)
    return _FORWARD[2].run((x,), options, path, out, out_format)


@op
def avg_pool2d_backward(
    dy: Any,
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """The gradient of `avg_pool2d`: each window's `dy` is shared among its cells. Sparse if `dy` is.

    `x` gives only the shape.

    >>> import numpy as np, sparsenn
    >>> sparsenn.avg_pool2d_backward([[[8.0]]], np.zeros((1, 2, 2)), 2)
    array([[[2., 2.],
            [2., 2.]]])
    """
    options = (kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, channels_last, input_shape)
    return _BACKWARD[2].run((dy, x), options, path, out, out_format)


@op
def avg_pool3d(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """Average over the last three axes of `(N, C, D, H, W)` or `(C, D, H, W)`. See `avg_pool2d`.

    >>> import numpy as np, sparsenn
    >>> sparsenn.avg_pool3d(np.arange(8.0).reshape(1, 2, 2, 2), 2)
    array([[[[3.5]]]])
    """
    options = (kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, channels_last, input_shape)
    return _FORWARD[3].run((x,), options, path, out, out_format)


@op
def avg_pool3d_backward(
    dy: Any,
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    channels_last: bool = False,
    input_shape: Sequence[int] | None = None,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """The gradient of `avg_pool3d`. See `avg_pool2d_backward`.

    >>> import numpy as np, sparsenn
    >>> sparsenn.avg_pool3d_backward([[[[8.0]]]], np.zeros((1, 2, 2, 2)), 2).ravel()
    array([1., 1., 1., 1., 1., 1., 1., 1.])
    """
    options = (kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, channels_last, input_shape)
    return _BACKWARD[3].run((dy, x), options, path, out, out_format)
