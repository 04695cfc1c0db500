"""The linear layer."""

from hypothesis import strategies as st

import sparsenn
from reference import linear as reference

from . import Op, edges


def _draw_linear(draw):
    inputs, outputs = draw(st.one_of(edges, st.just(700))), draw(st.one_of(edges, st.just(300)))
    shapes = {"x": (*draw(st.sampled_from([(), (draw(edges),), (2, 9)])), inputs), "weight": (outputs, inputs)}
    return shapes | ({"bias": (outputs,)} if draw(st.booleans()) else {}), {}


OPS = [
    Op(
        sparsenn.linear,
        sparsenn.linear_backward,
        reference.linear,
        reference.linear_backward,
        _draw_linear,
        ({"x": (6, 36), "weight": (10, 36), "bias": (10,)}, {}),
        saved=("x", "weight"),
    ),
]
