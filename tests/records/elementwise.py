"""Ops that treat each entry alone."""

from hypothesis import strategies as st

import sparsenn
from reference import elementwise as reference

from . import Op, any_shape, seeds


def _draw_dropout(draw):
    p = draw(st.one_of(st.floats(0, 0.9), st.just(1)))
    return {"x": any_shape(draw)}, {"p": p, "seed": draw(seeds), "offset": draw(seeds)}


OPS = [
    Op(
        sparsenn.relu,
        sparsenn.relu_backward,
        reference.relu,
        reference.relu_backward,
        lambda draw: ({"x": any_shape(draw)}, {}),
        ({"x": (6, 36)}, {}),
        sparse_if=("x",),
        gradient_sparse_if=("dy", "x"),
        is_exact=True,
        in_place=True,
    ),
    Op(
        sparsenn.dropout,
        sparsenn.dropout_backward,
        reference.dropout,
        reference.dropout_backward,
        _draw_dropout,
        ({"x": (6, 36)}, {"p": 0.25, "seed": 7}),
        saved=(),
        sparse_if=("x",),
        gradient_sparse_if=("dy",),
        is_exact=True,
        in_place=True,
    ),
]
