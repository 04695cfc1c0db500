"""Linear's methods, and the forms of its gradients."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp

from sparsenn import linear, linear_backward
from support import assert_close, dense, run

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
    tracemalloc.start()
    y = run(linear, x, weight, path="auto")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**19
    assert_close(y, dense(x @ weight.T.astype(float)))


@pytest.mark.parametrize(("outputs", "bias"), [(1, [0.5]), (65, 0.5), (65, [0.5])])
@pytest.mark.parametrize("which", ["x", "weight"])
def test_a_bias_of_one_element_reaches_every_output(outputs, bias, which, path):
    arrays = {"x": np.ones((62, 40)), "weight": np.ones((outputs, 40))}
    arrays[which] = sp.csr_array(arrays[which])
    assert (run(linear, **arrays, bias=bias, path=path) == 40.5).all()
