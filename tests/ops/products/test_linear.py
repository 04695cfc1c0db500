"""Linear's methods, and the forms of its gradients."""

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from reference import linear as reference
from sparsenn import linear, linear_backward
from sparsenn._tools.estimates import quote
from support import assert_close, dense, random_array, run, traced

pytestmark = pytest.mark.kernels


def test_a_sparse_weights_gradient_keeps_its_pattern(path):
    weight = sp.csr_matrix(([0.0, 2.0, 3.0], [0, 2, 1], [0, 2, 3]), shape=(2, 3))
    dweight = run(linear_backward, [[1.0, 0.0]], [[4.0, 5.0, 6.0]], weight, path=path)[1]
    assert (type(dweight), dweight.data.tolist(), dweight.indices.tolist()) == (sp.csr_matrix, [4, 6, 0], [0, 2, 1])


@pytest.mark.parametrize("need_dx", [False, True])
@pytest.mark.parametrize("need_dweight", [False, True])
def test_unneeded_gradients_are_none(need_dx, need_dweight, path):
    dx, dweight, dbias = run(
        linear_backward,
        np.ones((2, 3)),
        np.ones((2, 4)),
        np.ones((3, 4)),
        need_dx=need_dx,
        need_dweight=need_dweight,
        path=path,
    )
    assert (dx is not None, dweight is not None, dbias.tolist()) == (need_dx, need_dweight, [2, 2, 2])


@pytest.mark.parametrize("order", ["C", "F"])
def test_the_weights_gradient_has_the_weights_order(order, path):
    dweight = run(linear_backward, np.ones((2, 3)), np.ones((2, 4)), np.ones((3, 4), order=order), path=path)[1]
    assert dweight.flags[f"{order}_CONTIGUOUS"]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("x_type", "step"), [(np.float32, 1), (np.float64, 1), (np.float32, 2)])
def test_a_few_rows_never_copy_a_wide_weight(order, x_type, step, rng):
    weight = np.asarray(rng.random((8 * step, 1_000_000), np.float32), order=order)[::step]
    x = sp.random_array((4, 1_000_000), density=1e-4, format="csr", dtype=x_type, rng=0)
    linear(x, weight)
    y, peak = traced(run, linear, x, weight, path="auto")
    assert peak < 2**19
    assert_close(y, dense(x @ weight.T.astype(float)))


@pytest.mark.parametrize(("outputs", "bias"), [(1, [0.5]), (65, 0.5), (65, [0.5])])
@pytest.mark.parametrize("which", ["x", "weight"])
def test_a_bias_of_one_element_reaches_every_output(outputs, bias, which, path):
    arrays = {"x": np.ones((62, 40)), "weight": np.ones((outputs, 40))}
    arrays[which] = sp.csr_array(arrays[which])
    assert (run(linear, **arrays, bias=bias, path=path) == 40.5).all()


@pytest.mark.parametrize("store", [sp.csr_array, sp.csc_matrix, sp.coo_array])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(9, 700, 33), (70, 20, 5), (3, 1, 1), (0, 4, 2), (3, 4, 0)])
def test_gradients_for_wide_sparse_data(store, order, shape, path, rng):
    rows, inputs, outputs = shape
    x, dy = random_array(rng, (rows, inputs), 0.03), rng.standard_normal((rows, outputs))
    weight = np.asarray(rng.standard_normal((outputs, inputs)), order=order)
    dx, (columns, values), _ = linear_backward(
        dy, store(x), weight, dx_on_pattern=True, dweight_columns=True, path=path
    )
    full_dx, full_dweight, _ = reference.linear_backward(dy, x, weight)
    assert (dx.format, dx.nnz) == ("csr", np.count_nonzero(x))
    assert_close(dx, full_dx * (x != 0))
    assert columns.tolist() == np.flatnonzero(x.any(axis=0)).tolist()
    assert_close(values, full_dweight[:, columns])


def test_a_gradient_by_columns_follows_the_entries():
    x = sp.csr_array(([2.0, 3.0], ([0, 1], [5, 10**9])), shape=(2, 2 * 10**9))
    weight = np.broadcast_to(1.0, (4, x.shape[1]))
    sparsenn.set_memory_limit(2**20)
    dx, (columns, values), _ = linear_backward(np.ones((2, 4)), x, weight, dx_on_pattern=True, dweight_columns=True)
    assert (dx.data.tolist(), columns.tolist(), values.tolist()) == ([4, 4], [5, 10**9], [[2, 3]] * 4)


@pytest.mark.parametrize(
    ("keyword", "x", "weight"),
    [
        ("dx_on_pattern", np.array, np.array),
        ("dweight_columns", np.array, np.array),
        ("dweight_columns", sp.csr_array, sp.csr_array),
    ],
)
def test_the_keywords_for_sparse_data_refuse_other_storage(keyword, x, weight):
    with pytest.raises(TypeError, match=f"{keyword}=True needs a sparse x"):
        linear_backward([[1.0]], x([[1.0]]), weight([[1.0]]), **{keyword: True})


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_few_rows_read_a_half_precision_weight_in_place(order, rng):
    x, weight = (
        rng.standard_normal((2, 700), np.float32),
        np.asarray(rng.standard_normal((333, 700)), np.float16, order),
    )
    sparsenn.set_memory_limit(2**16)
    assert_close(linear(x, weight), reference.linear(x.astype(float), weight.astype(float)))


@pytest.mark.parametrize("density", [0.2, 1])
@pytest.mark.parametrize("shape", [(64, 420, 420), (271, 200, 20), (600, 1000, 700)])
def test_no_price_depends_on_the_thread_count(shape, density, rng):
    """Prices pick the route, and routes round differently."""
    rows, inputs, outputs = shape
    x, weight = random_array(rng, (rows, inputs), density, np.float32), np.ones((outputs, inputs), np.float32)
    prices = []
    for threads in (1, 2, 7):
        sparsenn.set_num_threads(threads)
        prices.append(quote(linear, x, weight).methods)
    assert prices[0] == prices[1] == prices[2]
