"""Frozen linear layers on 16-bit integers, against float64 and the documented bound."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import sparsenn
from sparsenn._ops.frozen import int16
from sparsenn._planning.dispatch import ForcedRoute
from support import DATA, kernels_run, random_array

pytestmark = pytest.mark.kernels
ROUTES = [ForcedRoute("engine/every_input"), "sparse"]
SIZES = st.sampled_from([1, 2, 3, 6, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129, 257, 1025])


def rounded_layer(weight, *args, **kwargs):
    return sparsenn.freeze(sparsenn.linear, weight, *args, precision="int16", **kwargs)


def assert_within_bound(y, x, weight):
    x, weight = x.astype(float), weight.astype(float)
    bound = 4e-5 * np.sqrt(x.shape[1]) * np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weight, axis=1))
    assert y.dtype == np.float32
    assert np.all(np.abs(y - x @ weight.T) <= bound)


def stored_weight(layer):
    return layer.__reduce__()[1][1]["weight"]


@given(
    sizes=st.tuples(SIZES, SIZES, SIZES),
    density=st.sampled_from([0.02, 0.5, 1.0]),
    store=st.sampled_from([np.asarray, np.asfortranarray, lambda x: x[::-1, ::-1].copy()[::-1, ::-1]]),
)
def test_every_size_and_layout(sizes, density, store, rng):
    rows, inputs, outputs = sizes
    x, weight = random_array(rng, (rows, inputs), density, np.float32), rng.standard_normal((outputs, inputs), "f")
    layer = rounded_layer(store(weight))
    with kernels_run() as names:
        dense, skipping = (layer(store(x), path=path) for path in ROUTES)
    assert names >= {"quantise_rows", "gather_by_lists"}
    assert_within_bound(dense, x, weight)
    np.testing.assert_array_equal(skipping, dense)
    np.testing.assert_array_equal(layer(sp.csr_array(x)), dense)


def hard_rows(inputs, rng):
    """One huge value, equal values, alternating signs, and ordinary ones."""
    spike = rng.standard_normal(inputs)
    spike[-1] = 1e6
    rows = [spike, np.eye(1, inputs)[0], np.ones(inputs), -np.ones(inputs), (-1) ** np.arange(inputs)]
    return np.array([*rows, rng.standard_normal(inputs), np.zeros(inputs)], np.float32)


@pytest.mark.parametrize("inputs", [1, 2, 3, 384, 20_000, 400_000])
def test_no_row_overflows_a_sum(inputs, rng):
    rows = hard_rows(inputs, rng)
    layer = rounded_layer(rows)
    assert layer._weight.filters.is_rounded
    assert_within_bound(layer(rows), rows, rows)


@pytest.mark.parametrize(
    ("x_size", "weight_size"),
    [(1e-30, 1), (1, 1e-30), (1e30, 1e-9), (1e-9, 1e28), (1e30, 1e-30), (1e-30, 1e28), (1e-17, 1e-17), (1e11, 1e11)],
)
def test_rows_of_any_size(x_size, weight_size, rng):
    x, weight = hard_rows(300, rng) * np.float32(x_size), hard_rows(300, rng) * np.float32(weight_size)
    assert_within_bound(rounded_layer(weight)(x), x, weight)


@pytest.mark.parametrize("activation", [None, "relu", "relu6", "gelu", "silu"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_leaves_the_others_alone(value, activation, rng):
    x, layer = (
        rng.standard_normal((9, 70), "f"),
        rounded_layer(rng.standard_normal((20, 70), "f"), activation=activation),
    )
    clean = layer(x)
    x[4, 69] = value
    for path in ROUTES:
        y = layer(x, path=path)
        assert np.isnan(y[4]).all()
        np.testing.assert_array_equal(np.delete(y, 4, 0), np.delete(clean, 4, 0))


def test_a_row_whose_length_overflows_is_not_silently_zero():
    layer = rounded_layer(np.full((3, 400), -1e-9, "f"), activation="relu")
    assert np.isnan(layer(np.full((1, 400), 3e38, "f"))).all()


def test_a_row_near_the_largest_norm_gives_a_finite_result():
    x, weight = np.full((1, 100), 3e37, "f"), np.full((3, 100), 1e-9, "f")
    assert_within_bound(rounded_layer(weight)(x), x, weight)


def test_a_row_depends_neither_on_its_batch_nor_on_the_threads(rng, tiny_pieces):
    x, layer = random_array(rng, (600, 700), 0.3, np.float32), rounded_layer(rng.standard_normal((300, 700), "f"))
    sparsenn.set_num_threads(5)
    whole = layer(x)
    sparsenn.set_num_threads(1)
    for row in (0, 301, 599):
        np.testing.assert_array_equal(layer(x[row]), whole[row])


def test_the_epilogue_is_float32(rng):
    x, weight, bias, residual = (rng.standard_normal(shape, "f") for shape in [(2, 9, 50), (70, 50), 70, (2, 9, 70)])
    expected = np.maximum(rounded_layer(weight)(x) + bias + residual, 0)
    np.testing.assert_array_equal(rounded_layer(weight, bias, activation="relu")(x, residual=residual), expected)


@pytest.mark.parametrize("inputs", [3, 64, 3001])
def test_a_pickle_holds_the_rounded_values_and_rounds_them_no_further(inputs, rng):
    weight = np.concatenate([rng.standard_normal((3000, inputs), "f"), hard_rows(inputs, rng)])
    layer, x = rounded_layer(weight), rng.standard_normal((5, inputs), "f")
    loaded = pickle.loads(pickle.dumps(layer))
    assert "precision='int16'" in repr(loaded)
    assert 0 < np.abs(stored_weight(layer) - weight)[:3000].max() < 1e-3
    np.testing.assert_array_equal(stored_weight(loaded), stored_weight(layer))
    np.testing.assert_allclose(loaded(x), layer(x), rtol=1e-6)


def test_a_stored_layer_loads():
    layer = pickle.loads((DATA / "frozen-int16-layer.pickle").read_bytes())
    assert "precision='int16'" in repr(layer)
    np.testing.assert_allclose(layer([[1, 2]]), [[21.5, 0]], rtol=1e-4)


def test_the_weight_takes_half_the_bytes(rng):
    weight = rng.standard_normal((1536, 384), "f")
    assert rounded_layer(weight).nbytes < 0.51 * weight.nbytes


@pytest.mark.parametrize("weight", [np.eye(9), np.full((9, 9), np.inf), np.full((9, 9), 1e37), np.ones((1, 400_001))])
def test_a_pruned_corrupt_or_huge_weight_stays_float32(weight, rng):
    weight, x = weight.astype(np.float32), rng.random((3, weight.shape[1]), "f")
    np.testing.assert_array_equal(rounded_layer(weight)(x), sparsenn.freeze(sparsenn.linear, weight)(x))


@pytest.mark.parametrize(
    ("op", "weight", "precision", "words"),
    [
        (sparsenn.linear, np.ones((2, 2), "f"), "int8", "must be 'float32' or 'int16', got 'int8'"),
        (sparsenn.linear, np.ones((2, 2), "f"), np.int16, "must be 'float32' or 'int16'"),
        (sparsenn.linear, np.ones((2, 2)), "int16", "got a float64 weight"),
        (sparsenn.conv1d, np.ones((2, 2, 1), "f"), "int16", "only for linear"),
    ],
)
def test_what_cannot_be_rounded(op, weight, precision, words):
    with pytest.raises(ValueError, match=f"^freeze: precision.*{words}"):
        sparsenn.freeze(op, weight, precision=precision)


@pytest.mark.parametrize(
    ("name", "features", "gains"),
    [
        ("znver1", "+avx2,-avx512f", False),
        ("znver3", "+avx2,-avx512f", True),
        ("alderlake", "+avx2,-avx512f,+avxvnni", True),
        ("skylake-avx512", "+avx2,+avx512f,-avx512vnni", False),
        ("znver4", "+avx2,+avx512f,+avx512vnni", True),
        ("neoverse-n1", "+neon", False),
    ],
)
def test_which_cpus_multiply_faster(name, features, gains, monkeypatch):
    monkeypatch.setattr(int16.target, "cpu", lambda: ("", name, features))
    assert int16.multiplies_faster() is gains
