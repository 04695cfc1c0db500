"""Pooling."""

import math
from functools import partial

from hypothesis import assume
from hypothesis import strategies as st

import sparsenn
from reference import pool as reference

from . import Op, edges, small


def _draw_pool(axes, may_dilate, draw):
    ceil_mode, settings = draw(st.booleans()), []
    square = draw(st.sampled_from([None, None, (2, 2), (3, 1), (3, 2)]))  # these have kernels of their own
    for axis in range(axes):
        is_last = axis == axes - 1
        kernel = draw(st.sampled_from([1, 2, 2, 3, 3, 4, 5, 9, 17] if is_last else [1, 2, 3, 4]))
        stride, dilation = draw(st.sampled_from([1, 2, 2, 3, kernel])), draw(st.sampled_from([1, 1, 2, 3]))
        if square:
            (kernel, stride), dilation = square, 1 if is_last else dilation
        dilation = dilation if may_dilate else 1
        extent = (kernel - 1) * dilation + 1
        padding = draw(st.one_of(st.just((0, 0)), st.tuples(*[st.integers(0, extent - 1)] * 2)))
        size = max(draw(edges if is_last else st.integers(1, 7)), extent - sum(padding))
        windows = reference.pool_windows(size, kernel, stride, padding, dilation, ceil_mode)
        assume(windows and all(windows))
        settings.append((size, kernel, stride, padding, dilation))
    sizes, *values = zip(*settings, strict=True)
    options = dict(zip(("kernel_size", "stride", "padding", "dilation"), values, strict=True), ceil_mode=ceil_mode)
    batch = draw(st.lists(small, max_size=1))
    if draw(st.sampled_from([False, False, True])):
        shape, options["channels_last"] = (*batch, *sizes, draw(st.sampled_from([1, 2, 3, 33]))), True
    else:
        shape = (*batch, draw(small), *sizes)
    if draw(st.booleans()):
        split = draw(st.integers(1, len(shape) - 1))
        return {"x": (math.prod(shape[:split]), math.prod(shape[split:]))}, options | {"input_shape": shape}
    return {"x": shape}, options


def _draw_average(axes, draw):
    shapes, options = _draw_pool(axes, False, draw)
    del options["dilation"]
    override = draw(st.sampled_from([None, None, None, 1, -3]))
    return shapes, options | {"count_include_pad": draw(st.booleans()), "divisor_override": override}


def _pool(kind, axes, input_shape):
    return Op(
        getattr(sparsenn, f"{kind}_pool{axes}d"),
        getattr(sparsenn, f"{kind}_pool{axes}d_backward"),
        partial(getattr(reference, f"{kind}_pool"), axes),
        partial(getattr(reference, f"{kind}_pool_backward"), axes),
        partial(_draw_pool, axes, True) if kind == "max" else partial(_draw_average, axes),
        ({"x": (6, 36)}, {"kernel_size": 3, "stride": 2, "padding": 1, "input_shape": input_shape}),
        sparse_if=("x",),
        gradient_sparse_if=("dy",),
        is_exact=kind == "max",
    )


_SHAPES = {1: (6, 2, 18), 2: (6, 1, 4, 9), 3: (6, 3, 3, 4)}
OPS = [_pool(kind, axes, shape) for kind in ("max", "avg") for axes, shape in _SHAPES.items()]
