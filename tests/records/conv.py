"""Convolution."""

import math
from functools import partial

from hypothesis import strategies as st

import sparsenn
from reference import conv as reference

from . import Op, edges, small

_CHANNELS = st.sampled_from([1, 1, 2, 3, 5, 16, 17, 33, 48, 65, 130])


def _draw_axis(draw, is_last):
    kernel, stride = (
        draw(st.sampled_from([1, 1, 2, 3, 3, 5] if is_last else [1, 2, 3])),
        draw(st.sampled_from([1, 1, 1, 2, 3])),
    )
    dilation, padding = (
        draw(st.sampled_from([1, 1, 1, 2, 4, 11])),
        draw(st.one_of(st.just((0, 0)), st.tuples(*[st.integers(0, 4)] * 2))),
    )
    size = max(draw(edges if is_last else st.integers(1, 5)), (kernel - 1) * dilation + 1 - sum(padding))
    return size, kernel, stride, padding, dilation


def draw_conv(axes, draw, is_transposed=False):
    groups, inputs, outputs = draw(
        st.one_of(
            st.tuples(st.just(1), _CHANNELS, _CHANNELS),
            st.tuples(small, st.sampled_from([1, 4, 17]), st.sampled_from([1, 2, 20])),
            st.tuples(_CHANNELS, st.just(1), st.just(1)),
        )
    )
    sizes, kernel, *values = zip(*[_draw_axis(draw, axis == axes - 1) for axis in range(axes)], strict=True)
    options = dict(
        zip(("stride", "padding", "dilation"), values, strict=True), groups=groups, channels_last=draw(st.booleans())
    )
    if is_transposed:
        options["output_padding"] = tuple(
            draw(st.integers(0, max(pair) - 1)) for pair in zip(values[0], values[2], strict=True)
        )
        most = [33, 9, 3][axes - 1]
        sizes = [
            min(size, most) + math.ceil(sum(pads) / step) for size, step, pads in zip(sizes, *values[:2], strict=True)
        ]
    elif draw(st.integers(0, 5)) == 5:
        options["padding"] = draw(st.sampled_from(["same", "causal"][: 1 + (axes == 1)]))
    batch = draw(st.lists(small, max_size=1))
    x = (*batch, *sizes, groups * inputs) if options["channels_last"] else (*batch, groups * inputs, *sizes)
    weight = (groups * inputs, outputs, *kernel) if is_transposed else (groups * outputs, inputs, *kernel)
    if draw(st.booleans()):
        split = len(x) - 1 if options["channels_last"] and draw(st.booleans()) else len(batch)
        x, options["input_shape"] = (math.prod(x[:split]), math.prod(x[split:])), x
    if draw(st.booleans()):
        weight, options["weight_shape"] = (weight[0], math.prod(weight[1:])), weight
    return {"x": x, "weight": weight} | ({"bias": (groups * outputs,)} if draw(st.booleans()) else {}), options


def _conv(axes, input_shape, weight_shape):
    return Op(
        getattr(sparsenn, f"conv{axes}d"),
        getattr(sparsenn, f"conv{axes}d_backward"),
        partial(reference.conv, axes),
        partial(reference.conv_backward, axes),
        partial(draw_conv, axes),
        (
            {"x": (6, 36), "weight": (4, math.prod(weight_shape[1:])), "bias": (4,)},
            {"padding": 1, "input_shape": input_shape, "weight_shape": weight_shape},
        ),
        saved=("x", "weight"),
    )


def _transposed(axes, input_shape, weight_shape):
    options = {"stride": 2, "padding": 1, "output_padding": 1, "input_shape": input_shape, "weight_shape": weight_shape}
    return Op(
        getattr(sparsenn, f"conv_transpose{axes}d"),
        getattr(sparsenn, f"conv_transpose{axes}d_backward"),
        partial(reference.conv_transpose, axes),
        partial(reference.conv_transpose_backward, axes),
        partial(draw_conv, axes, is_transposed=True),
        ({"x": (6, 36), "weight": (2, math.prod(weight_shape[1:])), "bias": (4,)}, options),
        saved=("x", "weight"),
    )


OPS = [
    _transposed(1, (6, 2, 18), (2, 4, 3)),
    _transposed(2, (6, 2, 3, 6), (2, 4, 2, 3)),
    _transposed(3, (6, 2, 3, 3, 2), (2, 4, 2, 1, 2)),
    _conv(1, (6, 2, 18), (4, 2, 3)),
    _conv(2, (6, 2, 3, 6), (4, 2, 2, 3)),
    _conv(3, (6, 1, 3, 3, 4), (4, 1, 2, 1, 2)),
]
