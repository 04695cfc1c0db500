"""The public names, and `density`, `compare` and `vjp`."""

import math
import pickle
import types

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from sparsenn_kernels import relu as relu_kernels
from support import assert_same
from table import every_call


def test_only_the_documented_names_are_public():
    names = {
        name
        for name, value in vars(sparsenn).items()
        if not name.startswith("_") and not isinstance(value, types.ModuleType)
    }
    assert names == set(sparsenn.__all__)
    assert all(">>>" in getattr(sparsenn, name).__doc__ for name in names - {"Decision"})
    assert pickle.loads(pickle.dumps(sparsenn.relu)) is sparsenn.relu


def test_density_is_exact():
    assert sparsenn.density([0.0, -0.0, np.nan, 1e-300]) == 0.5
    assert sparsenn.density(sp.coo_array(([3, -3, 0, 1], ([0, 0, 1, 1], [0, 0, 0, 1])), shape=(2, 2))) == 0.25


@every_call
def test_compare(call, monkeypatch):
    monkeypatch.setattr("sparsenn._tools.compare._BUDGET_SECONDS", 0.001)
    options = {name: value for name, value in call.options.items() if name != "seed" or "dy" in call.arrays}
    comparison = sparsenn.compare(
        call.function, **{name: sp.csr_array(x) for name, x in call.arrays.items()}, **options
    )
    assert list(comparison.seconds) == ["dense", "sparse", "auto"]
    assert all(0 < seconds < math.inf for seconds in comparison.seconds.values())
    assert f"chose {comparison.chosen}" in str(comparison)


def test_compare_skips_a_path_that_would_not_fit():
    x = sp.eye_array(1_000_000, format="csr")
    comparison = sparsenn.compare(sparsenn.max_pool2d, x, 2, input_shape=x.shape)
    assert (comparison.seconds["dense"], comparison.chosen) == (math.inf, "sparse")
    assert "skipped" in str(comparison)


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("wrong", [1.01, np.nan, 0.0])
def test_compare_notices_disagreement(store, wrong, monkeypatch):
    right = relu_kernels.relu_csr_forward

    def faulty(x, y, *rows):
        count = right(x, y, *rows)
        y.data[0] *= wrong
        return count

    monkeypatch.setattr(relu_kernels, "relu_csr_forward", faulty)
    with pytest.raises(RuntimeError, match="disagree"):
        sparsenn.compare(sparsenn.relu, store(np.eye(3)))


def test_compare_leaves_the_callers_arrays_alone():
    x = np.array([-1.0, 2.0])
    sparsenn.compare(sparsenn.dropout, x, out=x)
    assert x.tolist() == [-1, 2]


def test_vjp_returns_what_the_ops_do(rng):
    x, q = rng.standard_normal((2, 3, 8)), rng.standard_normal((5, 4))
    (y, indices), backward = sparsenn.vjp(sparsenn.max_pool1d, x, 2, return_indices=True)
    assert_same((y, indices), sparsenn.max_pool1d(x, 2, return_indices=True))
    out = np.empty_like(x)
    assert backward(y, out=out) is out

    (output, lse), backward = sparsenn.vjp(
        sparsenn.scaled_dot_product_attention, q, q, np.eye(5), None, 0.5, return_lse=True
    )
    assert lse.shape == (5,)
    np.testing.assert_allclose(backward(np.eye(5))[2], output.T)  # both are the weights, under one fresh mask

    y, backward = sparsenn.vjp(sparsenn.linear, q, q, out=np.empty((5, 5)))
    assert backward(y, need_dx=False)[0] is None


@pytest.mark.parametrize("tool", [sparsenn.vjp, sparsenn.compare])
def test_tools_take_only_our_ops(tool):
    for arguments in ((np.exp, [1.0]), ("relu", [1.0]), (sparsenn.relu,)):
        with pytest.raises(TypeError, match=f"^{tool.__name__}: "):
            tool(*arguments)
    with pytest.raises(TypeError, match="forward op"):
        sparsenn.vjp(sparsenn.relu_backward, [1.0], [1.0])


def test_the_op_may_be_passed_by_name():
    assert sparsenn.vjp(op=sparsenn.relu, x=[-1.0, 2.0])[0].tolist() == [0, 2]
    assert sparsenn.compare(op=sparsenn.relu, x=[-1.0, 2.0]).chosen == "dense"
