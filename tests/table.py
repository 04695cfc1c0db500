"""One record per op. The generic tests run over all of them, so a new op needs only a record here."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import assume
from hypothesis import strategies as st

import reference
import sparsenn
from support import random_array

# At, below and above the vector widths, the tile heights and the block sizes.
EDGES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 31, 32, 33, 47, 63, 64, 65, 127, 128, 129]
edges, small = st.sampled_from(EDGES), st.integers(1, 3)
seeds = st.integers(0, 2**64 - 1)


@dataclass(frozen=True)
class Op:
    forward: Callable
    backward: Callable
    reference: Callable
    reference_backward: Callable
    draw: Callable  # Hypothesis's draw -> (input shapes by name, options)
    example: tuple  # the same, fixed, with 2-D arrays
    saved: tuple = ("x",)  # what backward takes after dy; "y" is the output
    sparse_if: tuple = ()  # the result is sparse if one of these is
    gradient_sparse_if: tuple = ()
    is_exact: bool = False
    in_place: bool = False
    needs_sparse: bool = False

    @property
    def name(self):
        return self.forward.__name__


def _any_shape(draw):
    return (*draw(st.lists(small, max_size=2)), draw(st.one_of(edges, st.sampled_from([300, 1100]))))


def _draw_dropout(draw):
    p = draw(st.one_of(st.floats(0, 0.9), st.just(1)))
    return {"x": _any_shape(draw)}, {"p": p, "seed": draw(seeds), "offset": draw(seeds)}


def _draw_softmax(draw):
    shape = tuple(draw(st.permutations(_any_shape(draw))))
    return {"x": shape}, {"axis": draw(st.integers(-len(shape), len(shape) - 1))}


def _draw_pool(axes, draw):
    ceil_mode, settings = draw(st.booleans()), []
    square = draw(st.sampled_from([None, None, (2, 2), (3, 1), (3, 2)]))  # these have kernels of their own
    for axis in range(axes):
        is_last = axis == axes - 1
        kernel = draw(st.sampled_from([1, 2, 2, 3, 3, 4, 5, 9, 17] if is_last else [1, 2, 3, 4]))
        stride, dilation = draw(st.sampled_from([1, 2, 2, 3, kernel])), draw(st.sampled_from([1, 1, 2, 3]))
        if square:
            (kernel, stride), dilation = square, 1 if is_last else dilation
        extent = (kernel - 1) * dilation + 1
        padding = draw(st.one_of(st.just((0, 0)), st.tuples(*[st.integers(0, extent - 1)] * 2)))
        size = max(draw(edges if is_last else st.integers(1, 7)), extent - sum(padding))
        windows = reference.pool_windows(size, kernel, stride, padding, dilation, ceil_mode)
        assume(windows and all(windows))
        settings.append((size, kernel, stride, padding, dilation))
    sizes, *values = zip(*settings, strict=True)
    options = dict(zip(("kernel_size", "stride", "padding", "dilation"), values, strict=True), ceil_mode=ceil_mode)
    shape = (*draw(st.lists(small, min_size=1, max_size=2)), *sizes)
    if draw(st.booleans()):
        split = draw(st.integers(1, len(shape) - 1))
        return {"x": (math.prod(shape[:split]), math.prod(shape[split:]))}, options | {"input_shape": shape}
    return {"x": shape}, options


def _draw_mask(draw, shape):
    kind = draw(st.sampled_from(["none", "csr", "bool", "float32", "float64"]))
    rng, density = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from([0.02, 0.5, 0.98]))
    if kind in ("none", "csr"):
        return None if kind == "none" else sp.csr_array(rng.random(shape[-2:]) < density)
    shape = [size if draw(st.integers(0, 2)) else 1 for size in shape[draw(st.integers(0, len(shape) - 1)) :]]
    allowed = rng.random(shape) < density
    return allowed if kind == "bool" else np.where(allowed, rng.standard_normal(shape), -np.inf).astype(kind)


def _draw_attention(draw):
    queries, keys = draw(edges), draw(st.one_of(edges, st.just(400)))
    width, value_width = draw(edges), draw(edges)
    batches = draw(
        st.sampled_from(
            [
                [(), (), ()],
                [(2, 2), (2, 2), (2, 2)],
                [(2, 3), (1, 3), (3,)],
                [(1,), (2, 1), (1, 2)],
                [(2, 4), (2, 2), (2, 2)],
                [(6,), (2,), (3,)],
            ]
        )
    )
    grouped = batches[0][-1:] in ((4,), (6,))
    batch = batches[0] if grouped else np.broadcast_shapes(*batches)
    reach = st.one_of(st.none(), st.integers(0, 70))
    offset = draw(st.integers(-20, 70))
    if draw(st.booleans()):
        offset = offset + 5 * np.arange(math.prod(batches[0])).reshape(batches[0])
    options = {
        "attn_mask": _draw_mask(draw, (*batch, queries, keys)),
        "dropout_p": draw(st.sampled_from([0.0, 0.3])),
        "is_causal": draw(st.booleans()),
        "scale": draw(st.sampled_from([None, -0.1])),
        "enable_gqa": grouped,
        "window": draw(st.one_of(st.none(), st.tuples(reach, reach))),
        "query_offset": offset,
        "seed": draw(seeds),
    }
    matrices = ((queries, width), (keys, width), (keys, value_width))
    return {
        name: (*own, *matrix) for name, own, matrix in zip(("query", "key", "value"), batches, matrices, strict=True)
    }, options


def _draw_linear(draw):
    inputs, outputs = draw(st.one_of(edges, st.just(700))), draw(st.one_of(edges, st.just(300)))
    shapes = {"x": (*draw(st.sampled_from([(), (draw(edges),), (2, 9)])), inputs), "weight": (outputs, inputs)}
    return shapes | ({"bias": (outputs,)} if draw(st.booleans()) else {}), {}


def _pool(axes, input_shape):
    return Op(
        getattr(sparsenn, f"max_pool{axes}d"),
        getattr(sparsenn, f"max_pool{axes}d_backward"),
        partial(reference.max_pool, axes),
        partial(reference.max_pool_backward, axes),
        partial(_draw_pool, axes),
        ({"x": (6, 36)}, {"kernel_size": 3, "stride": 2, "padding": 1, "input_shape": input_shape}),
        sparse_if=("x",),
        gradient_sparse_if=("dy",),
        is_exact=True,
    )


OPS = [
    Op(
        sparsenn.relu,
        sparsenn.relu_backward,
        reference.relu,
        reference.relu_backward,
        lambda draw: ({"x": _any_shape(draw)}, {}),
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
    _pool(1, (6, 2, 18)),
    _pool(2, (6, 1, 4, 9)),
    _pool(3, (6, 3, 3, 4)),
    Op(
        sparsenn.scaled_dot_product_attention,
        sparsenn.scaled_dot_product_attention_backward,
        reference.attention,
        reference.attention_backward,
        _draw_attention,
        ({"query": (18, 6), "key": (12, 6), "value": (12, 4)}, {"is_causal": True, "dropout_p": 0.25, "seed": 7}),
        saved=("query", "key", "value"),
    ),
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
every_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)


def widened(arrays):
    return {name: array.astype(np.float64) for name, array in arrays.items()}


@dataclass(frozen=True)
class Call:
    """One direction of an op on its example, as small integers that every type holds exactly."""

    function: Callable
    arrays: dict
    options: dict
    needs_sparse: bool
    in_place: bool

    def __call__(self, **changes):
        """With some arguments replaced or added."""
        stored = {name: sp.csr_array(x) if self.needs_sparse else x for name, x in self.arrays.items()}
        return self.function(**stored | self.options | changes)

    @property
    def has_out(self):
        return self.function not in (sparsenn.linear_backward, sparsenn.scaled_dot_product_attention_backward)


def _calls(op):
    rng, (shapes, options) = np.random.default_rng(1), op.example

    def make(shape):
        return np.round(random_array(rng, shape, 0.5, np.float32) * 1.5) + np.float32(0)

    inputs = {name: make(shape) for name, shape in shapes.items()}
    shape = op.reference(**widened(inputs), **options).shape
    saved = {name: inputs[name] if name in inputs else np.abs(make(shape)) for name in op.saved}
    yield Call(op.forward, inputs, options, op.needs_sparse, op.in_place)
    if not op.needs_sparse:
        yield Call(op.backward, {"dy": make(shape), **saved}, options, False, op.in_place)


CALLS = [call for op in OPS for call in _calls(op)]
every_call = pytest.mark.parametrize("call", CALLS, ids=lambda call: call.function.__name__)
