"""The rules of products, norms, pools and reductions."""

from functools import partial
from typing import Any, Literal

import torch

from ...._model import compose
from ...._model.graph import Node
from ...._model.ops import BatchNorm, Conv, CumSum, LayerNorm, Linear, Pool, Reduce, Softmax
from ...._model.ops.windows import Padding
from ...._model.sizes import product
from ...._model.types import FLOAT32
from ...._ops.frozen.phases import has_gaps
from .site import Rule, Site, axis_of, integers, is_constant, number, require

_COMPUTED_WEIGHT = "its weight is computed, and so can't be packed once"


def linear(site: Site, x: Node, weight: Node, bias: Node | None = None) -> Node:
    require(is_constant(weight), _COMPUTED_WEIGHT)
    return site.add(Linear(), x, weight, bias=bias)


def _matmul(site: Site, x: Node, other: Node | None = None, mat2: Node | None = None) -> Node:
    right = other or mat2  # `matmul` and `mm` name it differently
    assert right is not None
    if right.rank == 2 and is_constant(right):
        return site.add(Linear(is_flipped=True), x, right)
    require(site.dtype == FLOAT32, "it isn't on floats")
    require(right.rank != 2, _COMPUTED_WEIGHT)
    require(min(x.rank, right.rank) > 2, "it isn't a product of two batches of matrices")
    return compose.matmul(site.graph, site.floats(x), site.floats(right))


def _added_product(site: Site, addend: Node, left: Node, right: Node, beta: float, alpha: float) -> Node:
    """Return `beta * addend + alpha * (left @ right)`. With a `beta` of 0, PyTorch doesn't read the addend."""
    if right.rank == 2 and is_constant(right) and addend.shape == right.shape[1:] and beta == alpha == 1:
        return site.add(Linear(is_flipped=True), left, right, bias=addend)
    scaled = compose.apply(site.graph, "multiply", _matmul(site, left, right), number(alpha))
    if beta == 0:
        return scaled
    return compose.apply(
        site.graph, "add", scaled, compose.apply(site.graph, "multiply", site.floats(addend), number(beta))
    )


def _addmm(site: Site, addend: Node, mat1: Node, mat2: Node, beta: float = 1, alpha: float = 1) -> Node:
    return _added_product(site, addend, mat1, mat2, beta, alpha)


def _baddbmm(site: Site, addend: Node, batch1: Node, batch2: Node, beta: float = 1, alpha: float = 1) -> Node:
    return _added_product(site, addend, batch1, batch2, beta, alpha)


def _padding(padding: Any, axes: int) -> Padding:
    if padding == "same":
        return "same"
    return tuple([(width, width) for width in integers(0 if padding == "valid" else padding, axes)])


def _convolution(
    site: Site,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_padding: Any = None,
) -> Node:
    require(is_constant(weight), _COMPUTED_WEIGHT)
    require(x.rank == weight.rank, "its input isn't a batch")
    axes = weight.rank - 2
    conv = Conv(
        stride=integers(stride, axes),
        padding=_padding(padding, axes),
        dilation=integers(dilation, axes),
        groups=integers(groups)[0],
        output_padding=None if output_padding is None else integers(output_padding, axes),
    )
    leaves_gaps = conv.is_transposed and has_gaps(integers(weight.shape[2:]), conv.stride, conv.dilation)
    require(not leaves_gaps, "its stride leaves cells that no tap reaches")
    return site.add(conv, x, weight, bias=bias)


def _weight_norm(site: Site, v: Node, g: Node, dim: int = 0) -> Node:
    """Spell out `v * g / |v|`, which a pass folds once."""
    require(is_constant(v) and is_constant(g) and dim >= 0, _COMPUTED_WEIGHT)
    apply = partial(compose.apply, site.graph)
    squares = site.add(Reduce("sum", tuple([axis for axis in range(v.rank) if axis != dim])), apply("multiply", v, v))
    return apply("multiply", v, apply("divide", g, apply("sqrt", squares)))


def _batch_norm(
    site: Site,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    running_mean: Node | None,
    running_var: Node | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Node:
    require(not training, "it uses the batch's own statistics")
    return site.add(BatchNorm(number(eps)), x, mean=running_mean, variance=running_var, scale=weight, shift=bias)


def _instance_norm(
    site: Site,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    running_mean: Node | None,
    running_var: Node | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Node:
    if not use_input_stats:
        return site.add(BatchNorm(number(eps)), x, mean=running_mean, variance=running_var, scale=weight, shift=bias)
    require(running_mean is None and running_var is None, "it updates its statistics")
    return _group_norm(site, x, x.shape[1], weight, bias, eps)


def _group_norm(
    site: Site,
    x: Node,
    num_groups: Any,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Node:
    return compose.group_norm(
        site.graph, site.floats(x), num_groups, number(eps), site.floats(weight), site.floats(bias)
    )


def layer_norm(
    site: Site,
    x: Node,
    normalized_shape: list[Any],
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Node:
    first_axis = x.rank - len(normalized_shape)
    norm = LayerNorm(number(eps))
    return compose.layer_norm(site.graph, site.floats(x), first_axis, norm, site.floats(weight), site.floats(bias))


def _rms_norm(site: Site, x: Node, normalized_shape: list[Any], weight: Node | None = None, eps: Any = None) -> Node:
    norm = LayerNorm(torch.finfo(torch.float32).eps if eps is None else number(eps), is_centred=False)
    return compose.layer_norm(
        site.graph, site.floats(x), x.rank - len(normalized_shape), norm, site.floats(weight), None
    )


def _pool(
    kind: Literal["max", "average"],
    axes: int,
    site: Site,
    x: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Node:
    require(x.rank == axes + 2, "its input isn't a batch")
    pool = Pool(
        kind=kind,
        kernel=integers(kernel_size, axes),
        stride=integers(stride or kernel_size, axes),
        padding=_padding(padding, axes),
        dilation=integers(dilation, axes),
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        divisor=divisor_override,
    )
    return site.add(pool, x)


def _adaptive_pool(axes: int, site: Site, x: Node, output_size: Any) -> Node:
    if site.shape == x.shape:
        return x
    require(site.shape[-axes:] == (1,) * axes, "it isn't over whole images")
    return site.add(Reduce("mean", tuple(range(x.rank - axes, x.rank))), x)


def _reduce(kind: Any, site: Site, x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Node:
    axes = range(x.rank) if dim in (None, []) else sorted([axis_of(x, each) for each in integers(dim)])
    require(axes, "it is on a single number")
    return compose.reshape(site.graph, site.add(Reduce(kind, tuple(axes)), x), site.shape)


def _variance(
    site: Site, x: Node, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Node:
    lost_degrees = int(unbiased) if correction is None else correction
    variance = _reduce("variance", site, x, dim)
    if not lost_degrees:
        return variance
    count = number(product(x.shape) // product(site.shape))
    require(count > lost_degrees, "it has too few values")
    return compose.apply(site.graph, "multiply", variance, count / (count - lost_degrees))


def _std(site: Site, x: Node, **options: Any) -> Node:
    return compose.apply(site.graph, "sqrt", _variance(site, x, **options))


def _vector_norm(site: Site, x: Node, ord: float = 2, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Node:
    require(ord == 2 and p == 2 and site.dtype == FLOAT32, "it isn't the Euclidean norm")
    squares = compose.apply(site.graph, "multiply", site.floats(x), site.floats(x))
    return compose.apply(site.graph, "sqrt", _reduce("sum", site, squares, dim))


def _cumsum(site: Site, x: Node, dim: int, dtype: Any = None) -> Node:
    return site.add(CumSum(axis_of(x, dim)), x)


def _softmax(site: Site, x: Node, dim: int, dtype: Any = None) -> Node:
    return site.add(Softmax(axis_of(x, dim)), x)


def _log_softmax(site: Site, x: Node, dim: int, dtype: Any = None) -> Node:
    return compose.log_softmax(site.graph, site.floats(x), axis_of(x, dim))


RULES: dict[str, Rule] = {
    "linear": linear,
    **dict.fromkeys(["matmul", "mm", "bmm"], _matmul),
    "addmm": _addmm,
    "baddbmm": _baddbmm,
    **{f"conv{axes}d": _convolution for axes in (1, 2, 3)},
    **{f"conv_transpose{axes}d": partial(_convolution, output_padding=0) for axes in (1, 2, 3)},
    "_weight_norm": _weight_norm,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "group_norm": _group_norm,
    "layer_norm": layer_norm,
    "rms_norm": _rms_norm,
    **{f"max_pool{axes}d": partial(_pool, "max", axes) for axes in (1, 2, 3)},
    **{f"avg_pool{axes}d": partial(_pool, "average", axes) for axes in (1, 2, 3)},
    **{f"adaptive_avg_pool{axes}d": partial(_adaptive_pool, axes) for axes in (1, 2, 3)},
    "sum": partial(_reduce, "sum"),
    "mean": partial(_reduce, "mean"),
    "amax": partial(_reduce, "max"),
    "amin": partial(_reduce, "min"),
    "var": _variance,
    "std": _std,
    **dict.fromkeys(["linalg_vector_norm", "norm"], _vector_norm),
    "cumsum": _cumsum,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
}
