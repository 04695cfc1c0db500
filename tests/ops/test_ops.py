"""Every op against its float64 reference, over shapes, geometry, density and storage."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsenn
from support import (
    PATHS,
    TOLERANCE,
    assert_canonical,
    assert_close,
    assert_same,
    dense,
    parts,
    paths_allowed,
    random_array,
    run,
    sparse,
)
from table import every_op, widened

pytestmark = pytest.mark.kernels
densities = st.sampled_from([0.0, 0.01, 0.2, 0.7, 1.0])


def draw_arrays(draw, shapes, dtype, with_ties=False):
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    arrays = {name: random_array(rng, shape, draw(densities), dtype) for name, shape in shapes.items()}
    if with_ties and draw(st.booleans()):
        values = draw(st.sampled_from([[-2, -1, 0, 1], [-2, -1], [-np.inf, -1, 0, np.inf, np.nan], [-np.inf]]))
        arrays = {name: np.where(x != 0, rng.choice(values, x.shape), 0).astype(dtype) for name, x in arrays.items()}
    return arrays


def draw_storage(draw, x, must_be_sparse=False):
    if not x.ndim:  # SciPy has no such array
        return x
    return sparse(x) if must_be_sparse else draw(st.sampled_from([np.asarray, sparse, np.asfortranarray]))(x)


def check_storage(result, operands, rule, stores_zeros):
    assert sp.issparse(result) == any(sp.issparse(operands.get(name)) for name in rule)
    if sp.issparse(result):
        assert_canonical(result, stores_zeros)


def check_both_directions(op, dtype, draw):
    shapes, options = op.draw(draw)
    inputs = draw_arrays(draw, shapes, dtype, with_ties=op.is_exact)
    stored = {name: draw_storage(draw, x, op.needs_sparse) for name, x in inputs.items()}
    expected = op.reference(**widened(inputs), **options)
    outputs = [run(op.forward, **stored, **options, path=path) for path in (*PATHS, "auto")]
    for y in outputs:
        assert y.dtype == dtype
        check_storage(y, stored, op.sparse_if, op.needs_sparse)
        assert_close(y, expected)
        if op.is_relative:
            np.testing.assert_allclose(dense(y), expected, rtol=TOLERANCE[y.dtype] / 4)
        if op.is_exact:
            assert_same(y, outputs[0])

    dy = draw_arrays(draw, {"dy": expected.shape}, dtype)["dy"]
    saved = {"dy": draw_storage(draw, dy)} | {name: stored.get(name, outputs[0]) for name in op.saved}
    gradients = parts(op.reference_backward(dy.astype(np.float64), **widened(inputs), **options))
    if sp.issparse(stored.get("weight")) and op.keeps_weight_pattern:
        gradients = (gradients[0], gradients[1] * (inputs["weight"] != 0), gradients[2])
    for path in (*PATHS, "auto"):
        results = parts(run(op.backward, **saved, **options, path=path))
        check_storage(results[0], saved, op.gradient_sparse_if, "y" in op.saved)
        for result, gradient in zip(results, gradients, strict=True):
            assert result.dtype == dtype
            assert_close(result, gradient)


@every_op
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
@given(data=st.data())
def test_matches_the_reference(op, dtype, data):
    check_both_directions(op, dtype, data.draw)


@pytest.mark.slow
@every_op
@given(data=st.data())
def test_matches_the_reference_when_cut_into_many_pieces(op, tiny_pieces, data):
    check_both_directions(op, np.float32, data.draw)


def gradient_error(function, gradient, x, dy, rng):
    """How far a gradient is from the central difference along one random direction, in x's own pattern."""
    direction, step = rng.standard_normal(x.shape) * (x != 0), 1e-7
    measured = np.sum(dy * (dense(function(x + step * direction)) - dense(function(x - step * direction)))) / (2 * step)
    return abs(measured - np.sum(dense(gradient) * direction)) / (1 + abs(measured))


def test_the_gradient_check_notices_a_slightly_wrong_gradient(rng):
    x, dy = rng.standard_normal((2, 50))
    assert gradient_error(np.sin, dy * np.cos(x), x, dy, rng) < 1e-5
    assert gradient_error(np.sin, 1.001 * dy * np.cos(x), x, dy, rng) > 1e-5


@every_op
@settings(max_examples=10)
@given(data=st.data())
def test_vjp_matches_central_differences(op, path, data):
    shapes, options = op.draw(data.draw)
    rng, store = np.random.default_rng(0), sparse if op.needs_sparse else np.asarray
    inputs = {name: random_array(rng, shape, 0.8) for name, shape in shapes.items()}
    y, backward = sparsenn.vjp(op.forward, **{name: store(x) for name, x in inputs.items()}, **options, path=path)
    dy = rng.standard_normal(y.shape)
    with sparsenn.trace() as decisions:
        gradients = parts(backward(dy))
    assert decisions[0].path in paths_allowed(op.backward, path)
    for (name, x), gradient in zip(inputs.items(), gradients, strict=False):

        def function(moved, name=name):
            return op.forward(**inputs | {name: store(moved)}, **options, path=path)

        assert gradient_error(function, gradient, x, dy, rng) < 1e-5
