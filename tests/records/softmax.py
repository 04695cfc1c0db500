"""Softmax."""

import sparsenn
from reference import softmax as reference

from . import Op, with_any_axis

OPS = [
    Op(
        sparsenn.softmax,
        sparsenn.softmax_backward,
        reference.softmax,
        reference.softmax_backward,
        with_any_axis,
        ({"x": (6, 36)}, {}),
        saved=("y",),
        is_relative=True,
        gradient_sparse_if=("y",),
        in_place=True,
    ),
    Op(
        sparsenn.sparse_softmax,
        sparsenn.softmax_backward,
        reference.sparse_softmax,
        reference.sparse_softmax_backward,
        with_any_axis,
        ({"x": (6, 36)}, {"axis": 0}),
        saved=("y",),
        is_relative=True,
        sparse_if=("x",),
        gradient_sparse_if=("y",),
        needs_sparse=True,
    ),
]
