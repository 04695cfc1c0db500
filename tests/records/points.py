"""Sparse convolution."""

import numpy as np
from hypothesis import strategies as st

import sparsenn
from reference import points as reference

from . import Op, small

_CHANNELS = st.sampled_from([1, 2, 3, 16, 17, 33, 48, 65, 130])


def draw_sites(draw):
    """The arguments of `neighbor_map`."""
    axes, submanifold = draw(small), draw(st.booleans())

    def for_each_axis(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(axes))

    kernel = for_each_axis(3, 1, 5 if axes < 3 else 3) if submanifold else for_each_axis(2, 3, 1)
    stride, padding = ((1,) * axes, (0,) * axes) if submanifold else (for_each_axis(1, 2, 3), for_each_axis(0, 1, 3))
    dilation = for_each_axis(1, 1, 2, 3)
    sides = for_each_axis(*[(40, 1, 700), (9, 1, 30), (4, 1, 9)][axes - 1])
    shape = tuple(max(side, (taps - 1) * gap + 1) for side, taps, gap in zip(sides, kernel, dilation, strict=True))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    is_occupied = rng.random((draw(small), *shape)) < draw(st.sampled_from([0.3, 0.03, 1.0, 0.0]))
    sizes = {"kernel_size": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    return rng.permutation(np.argwhere(is_occupied)), sizes | {"spatial_shape": shape, "submanifold": submanifold}


def _draw(draw):
    (coordinates, options), inputs, outputs = draw_sites(draw), draw(_CHANNELS), draw(_CHANNELS)
    shapes = {"x": (len(coordinates), inputs), "weight": (outputs, inputs, *options["kernel_size"])}
    bias = {"bias": (outputs,)} if draw(st.booleans()) else {}
    return shapes | bias, {"neighbors": sparsenn.neighbor_map(coordinates, **options)}


_LINE = sparsenn.neighbor_map([[0, site] for site in (4, 0, 1, 7, 3, 2)], 3, spatial_shape=[8], submanifold=True)
_WEIGHT = np.random.default_rng(0).integers(-2, 3, (4, 36, 3), np.int8)  # an option, since it can't be 2-D
OPS = [
    Op(
        sparsenn.sparse_conv,
        sparsenn.sparse_conv_backward,
        reference.sparse_conv,
        reference.sparse_conv_backward,
        _draw,
        ({"x": (6, 36), "bias": (4,)}, {"neighbors": _LINE, "weight": _WEIGHT}),
        saved=("x", "weight"),
    )
]
