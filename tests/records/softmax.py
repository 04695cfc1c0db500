"""Softmax."""

from hypothesis import strategies as st

import sparsenn
from reference import softmax as reference

from . import Op, any_shape


def _draw_softmax(draw):
    shape = tuple(draw(st.permutations(any_shape(draw))))
    return {"x": shape}, {"axis": draw(st.integers(-len(shape), len(shape) - 1))}


OPS = [
    Op(
        sparsenn.softmax,
        sparsenn.softmax_backward,
        reference.softmax,
        reference.softmax_backward,
        _draw_softmax,
        ({"x": (6, 36)}, {}),
        saved=("y",),
        gradient_sparse_if=("y",),
        in_place=True,
    ),
    Op(
        sparsenn.sparse_softmax,
        sparsenn.softmax_backward,
        reference.sparse_softmax,
        reference.sparse_softmax_backward,
        _draw_softmax,
        ({"x": (6, 36)}, {"axis": 0}),
        saved=("y",),
        sparse_if=("x",),
        gradient_sparse_if=("y",),
        needs_sparse=True,
    ),
]
