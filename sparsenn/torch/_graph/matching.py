"""Which of PyTorch's calls the steps can stand for. Each rule takes a call's own arguments, and gives a step's.

A rule takes only what it fully understands. Any other call stays PyTorch's, with the reason in its node.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from sparsenn_kernels.products.lists import MAX_LIST_LENGTH

from ..._ops.drivers.along import LONGEST_ROW
from ..._ops.frozen.phases import has_gaps
from .._frozen.weights import FrozenWeight
from . import attention, products, steps
from .nodes import VIEWS, become, example, is_step, name_of, obstacle, shape_of
from .sizes import Sizes

Step = tuple[Callable[..., Any], dict[str, Any]]
_signature = cache(inspect.signature)


class Declined(Exception):
    pass


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def _floats(*nodes: Any) -> None:
    for node in nodes:
        if node is not None and (reason := obstacle(node)):
            raise Declined(reason)


def _sizes(value: Any, axes: int) -> tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,)
    _require(all(type(size) is int for size in sizes), "its window's geometry is computed")
    return sizes * axes if len(sizes) == 1 else sizes


def _number(value: Any) -> float:
    _require(isinstance(value, int | float), "one of its settings is computed")
    return float(value)


def _follows_a_step(*nodes: Any) -> None:
    """A step that is bound by memory gains only from where it stands."""
    for node in nodes:
        while name_of(node) in VIEWS and node.args:
            node = node.args[0]
        if is_step(node):
            return
    raise Declined("alone it would gain nothing")


def _may_have_zeros(x: Any) -> bool:
    while name_of(x) in VIEWS and x.args:
        x = x.args[0]
    is_dense_kind = is_step(x) and x.target in (steps.norm, attention.attend, products.product, steps.pointwise)
    return not is_dense_kind or x.kwargs.get("activation") in ("relu", "relu6", "hardswish")


def _product(x: Any, weight: Any, bias: Any, axis: int, **options: Any) -> Step:
    if name_of(weight) == "t" or (name_of(weight) == "getattr" and weight.args[1] == "T"):
        weight, options["is_flipped"] = weight.args[0], not options.get("is_flipped")
    is_frozen = isinstance(weight, fx.Node) and weight.op == "placeholder" and type(example(weight)) is FrozenWeight
    _require(is_frozen, "its weight is computed or isn't float32, and so can't be packed once")
    _floats(x, bias)
    outputs = shape_of(weight)[1 if options.get("is_flipped") else 0]
    _require(bias is None or shape_of(bias) == (outputs,), "its bias isn't a row")
    _require("geometry" in options or len(shape_of(weight)) == 2, "its weight isn't a matrix")
    return products.product, {
        "x": x,
        "weights": [weight],
        "biases": [bias],
        "axis": axis,
        "may_have_zeros": _may_have_zeros(x),
        **options,
    }


def _linear(input: Any, weight: Any, bias: Any = None) -> Step:
    return _product(input, weight, bias, -1)


def _addmm(input: Any, mat1: Any, mat2: Any) -> Step:
    return _product(mat1, mat2, input, -1, is_flipped=True)


def _matmul(input: Any, other: Any) -> Step:
    return _product(input, other, None, -1, is_flipped=True)


def _convolution(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> Step:
    _floats(input)
    axes = len(shape_of(weight)) - 2
    _require(len(shape_of(input)) == axes + 2 and type(groups) is int, "its input isn't a batch")
    pads = padding if isinstance(padding, str) else tuple((size, size) for size in _sizes(padding, axes))
    geometry = (_sizes(stride, axes), pads, _sizes(dilation, axes), groups)
    return _product(input, weight, bias, 1, geometry=geometry)


def _transposed_convolution(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Step:
    step, arguments = _convolution(input, weight, None, stride, padding, dilation, groups)
    _floats(bias)
    (_, outputs, *kernel), (strides, _, dilations, _) = shape_of(weight), arguments["geometry"]
    _require(bias is None or shape_of(bias) == (outputs * groups,), "its bias isn't a row")
    _require(not has_gaps(tuple(kernel), strides, dilations), "its stride leaves cells that no tap reaches")
    return step, arguments | {
        "biases": [bias],
        "geometry": (*arguments["geometry"], _sizes(output_padding, len(kernel))),
    }


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Step:
    _floats(input, running_mean, running_var, weight, bias)
    vectors = {"mean": running_mean, "variance": running_var, "scale": weight, "shift": bias}
    given = {name: vector for name, vector in vectors.items() if vector is not None}
    _require(all(shape_of(vector) == shape_of(input)[1:2] for vector in given.values()), "its statistics don't fit")
    return steps.pointwise, {"x": input, "axis": 1, "eps": _number(eps), **given}


def activation(input: Any, name: str) -> Step:
    _floats(input)
    return steps.pointwise, {"x": input, "activation": name}


def _activation(name: str, input: Any, inplace: Any = False) -> Step:
    _follows_a_step(input)
    return activation(input, name)


def _gelu(input: Any, *, approximate: str = "none") -> Step:
    return _activation("gelu" if approximate == "none" else "gelu_tanh", input)


def _hardtanh(input: Any, min_val: Any = -1.0, max_val: Any = 1.0, inplace: Any = False) -> Step:
    _require((min_val, max_val) == (0, 6), "it isn't ReLU6")
    return _activation("relu6", input)


def _channel_axis(x: Any, vector: Any) -> int | None:
    """The one axis along which `vector` varies, if that is the last or the second."""
    shape = shape_of(x)
    own = (1,) * (len(shape) - len(shape_of(vector))) + shape_of(vector)
    if len(own) != len(shape) or not shape:
        return None
    if own == (*[1] * (len(shape) - 1), shape[-1]):
        return -1
    return 1 if len(shape) > 2 and own == (1, shape[1], *[1] * (len(shape) - 2)) else None


def _arithmetic(keyword: str, input: Any, other: Any) -> Step:
    _floats(input, other)
    _follows_a_step(input, other)
    if keyword == "shift" and shape_of(input) == shape_of(other):
        return steps.pointwise, {"x": input, "residual": other}
    for x, vector in [(input, other), (other, input)]:
        if (axis := _channel_axis(x, vector)) is not None:
            return steps.pointwise, {"x": x, "axis": axis, keyword: vector}
        if (
            keyword == "scale"
            and len(shape := shape_of(x)) > 2
            and shape_of(vector) == (*shape[:2], *[1] * (len(shape) - 2))
        ):
            return steps.gate, {"x": x, "scale": vector}
    raise Declined("it is neither a residual nor a value for each channel")


def _norm(op: str, x: Any, normalized_shape: Any, eps: Any, **vectors: Any) -> Step:
    _floats(x, *vectors.values())
    length = shape_of(x)[-1:]
    _require(
        len(normalized_shape) == 1 and all(type(size) is int and size <= LONGEST_ROW for size in length),
        "it isn't along a short last axis",
    )
    _require(all(vector is None or shape_of(vector) == length for vector in vectors.values()), "its weight isn't a row")
    return steps.norm, {"x": x, "op": op, "eps": None if eps is None else _number(eps), **vectors}


def _layer_norm(input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Step:
    return _norm("layer_norm", input, normalized_shape, eps, weight=weight, bias=bias)


def rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Step:
    return _norm("rms_norm", input, normalized_shape, eps, weight=weight)


def _pool(op: str, x: Any, window: tuple[Any, Any, Any], **options: Any) -> Step:
    _floats(x)
    _follows_a_step(x)
    axes, (kernel_size, stride, padding) = int(op[-2]), window
    _require(len(shape_of(x)) == axes + 2, "its input isn't a batch")
    sizes = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
    return steps.pool, {"x": x, "op": op, **{name: _sizes(size, axes) for name, size in sizes.items()}, **options}


def _max_pool(
    op: str,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> Step:
    _require(return_indices is False and set(_sizes(dilation, 1)) == {1}, "it is dilated, or returns indices")
    return _pool(op, input, (kernel_size, stride, padding), ceil_mode=ceil_mode)


def _avg_pool(
    op: str,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: Any = False,
    count_include_pad: Any = True,
    divisor_override: Any = None,
) -> Step:
    options = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return _pool(op, input, (kernel_size, stride, padding), **options)


def _mean(input: Any, dim: Any = None, keepdim: Any = False) -> Step:
    _floats(input)
    _follows_a_step(input)
    rank = len(shape_of(input))
    is_spatial = dim is not None and rank in (4, 5) and {axis % rank for axis in _sizes(dim, 1)} == set(range(2, rank))
    _require(is_spatial, "it isn't over whole images")
    return steps.global_pool, {"x": input}


def _adaptive_pool(axes: int, input: Any, output_size: Any) -> Step:
    _require(set(_sizes(output_size, axes)) == {1}, "it isn't over whole images")
    return _mean(input, tuple(range(-axes, 0)))


def _cat(tensors: Any, dim: Any = 0) -> Step:
    _require(isinstance(tensors, tuple | list) and tensors, "its parts aren't known")
    _floats(*tensors)
    _follows_a_step(*tensors)
    _require(dim == 1 and len(shape_of(tensors[0])) > 3, "it isn't along the channels of images")
    return steps.concatenate, {"parts": list(tensors)}


def _attention(query: Any, key: Any, value: Any, allowed: Any, addends: list[Any], **options: Any) -> Step:
    _floats(query, key, value, *addends)
    shapes = [shape_of(x) for x in (query, key, value)]
    _require(all(len(shape) == 4 and shape[0] == shapes[0][0] for shape in shapes), "it isn't on a batch of heads")
    _require(
        shapes[1][1] == shapes[2][1] and type(shapes[0][3]) is int and shapes[0][3] <= MAX_LIST_LENGTH,
        "its heads are unusual",
    )
    _require(shapes[0][2] != 1, "it has one query, for which PyTorch's needs no plan for each length")
    _require(all(len(shape_of(mask)) <= 4 for mask in addends), "its mask has more axes than its scores")
    masks = {"allowed": allowed, "addends": addends}
    if len(addends) == 1 and name_of(chosen := _without_copy(addends[0])) == "where" and len(chosen.args) == 3:
        # A bias with the mask's value in it has every sample's scores. Its two parts are far smaller.
        condition, bias, fill = chosen.args
        is_plain = not obstacle(condition, torch.bool) and not obstacle(bias) and isinstance(fill, float)
        if is_plain and chosen.meta["epoch"] == options["epoch"]:
            masks = {"allowed": condition, "addends": [bias], "fill": fill}
    del options["epoch"]
    return attention.attend, {"query": query, "key": key, "value": value, **masks, **options}


def _without_copy(node: Any) -> Any:
    return node.args[0] if name_of(node) == "contiguous" else node


def _fused_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
    epoch: int,
) -> Step:
    _require(_number(dropout_p) == 0 and type(is_causal) is bool, "it has dropout, or a computed setting")
    _require(attn_mask is None or not is_causal, "it has both a mask and is_causal")
    is_boolean = attn_mask is not None and not obstacle(attn_mask, torch.bool)
    allowed, addends = (attn_mask, []) if is_boolean or attn_mask is None else (None, [attn_mask])
    options = {"scale": None if scale is None else _number(scale), "is_causal": is_causal, "epoch": epoch}
    step = _attention(query, key, value, allowed, addends, **options)
    _require(enable_gqa is True or shape_of(key)[1] in (1, shape_of(query)[1]), "its heads are unusual")
    return step


def spelled_attention(*, query: Any, key: Any, value: Any, scale: float, addends: list[Any], epoch: int) -> Step:
    step = _attention(query, key, value, None, addends, scale=scale, is_key_flipped=True, epoch=epoch)
    _require(shape_of(key)[1] in (1, shape_of(query)[1]), "its heads are unusual")
    return step


_RULES: dict[str, Callable[..., Step]] = {
    "linear": _linear,
    "addmm": _addmm,
    **dict.fromkeys(["matmul", "mm"], _matmul),
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], _convolution),
    **{f"conv_transpose{axes}d": _transposed_convolution for axes in (1, 2, 3)},
    **{name: partial(_activation, name) for name in ("relu", "relu6", "silu", "sigmoid", "hardsigmoid", "hardswish")},
    "gelu": _gelu,
    "hardtanh": _hardtanh,
    **dict.fromkeys(["add", "iadd"], partial(_arithmetic, "shift")),
    **dict.fromkeys(["mul", "imul"], partial(_arithmetic, "scale")),
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "rms_norm": rms_norm,
    **{f"max_pool{axes}d": partial(_max_pool, f"max_pool{axes}d") for axes in (1, 2, 3)},
    **{f"avg_pool{axes}d": partial(_avg_pool, f"avg_pool{axes}d") for axes in (1, 2, 3)},
    **{f"adaptive_avg_pool{axes}d": partial(_adaptive_pool, axes) for axes in (2, 3)},
    "mean": _mean,
    **dict.fromkeys(["cat", "concat"], _cat),
    "scaled_dot_product_attention": _fused_attention,
}


def take(node: fx.Node, sizes: Sizes, name: str, rule: Callable[..., Step], args: Any, kwargs: Any) -> None:
    if "epoch" in _signature(rule).parameters:
        kwargs = {**kwargs, "epoch": node.meta["epoch"]}
    try:
        _require(not node.meta["is_barrier"], "it writes to a tensor that something else reads")
        _require(not node.meta["has_other_strides"], "its strides can't be foreseen")
        _floats(node)
        _require(sizes.are_known([*example(node).shape, *example(node).stride()]), "its sizes depend on the data")
        try:
            _signature(rule).bind(*args, **kwargs)
        except TypeError:
            raise Declined("it has arguments that sparsenn doesn't know") from None
        step, arguments = rule(*args, **kwargs)
    except Declined as reason:
        node.meta["reason"] = str(reason)
    else:
        become(node, step, [name], shape=sizes.nodes(example(node).shape), **arguments)


def replace(node: fx.Node, sizes: Sizes) -> None:
    name = (name_of(node) or "").removesuffix("_")
    if name in _RULES and (name != "batch_norm" or node.target is functional.batch_norm):
        take(node, sizes, name.removeprefix("i"), _RULES[name], node.args, node.kwargs)
