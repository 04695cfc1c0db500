"""Small cases of the faults that users of other libraries have met, on both paths and both storages."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import sparsenn
from sparsenn import max_pool1d, max_pool1d_backward, max_pool2d, max_pool2d_backward
from sparsenn import scaled_dot_product_attention as attention
from sparsenn import scaled_dot_product_attention_backward as attention_backward
from support import dense, run, sparse

pytestmark = pytest.mark.kernels


def check(op, arrays, expected, path, tolerance=0.0, **options):
    """With every mix of dense and sparse operands."""
    for storages in itertools.product((np.asarray, sparse), repeat=len(arrays)):
        operands = [store(np.array(x, float)) for store, x in zip(storages, arrays, strict=True)]
        results = run(op, *operands, **options, path=path)
        for result, wanted in (
            zip(results, expected, strict=True) if isinstance(results, tuple) else [(results, expected)]
        ):
            assert dense(result).shape == np.shape(wanted)
            assert_allclose(dense(result), wanted, rtol=0, atol=tolerance)


IMAGE = {"kernel_size": 2, "input_shape": (2, 2)}
EXACT = [
    (max_pool2d_backward, [[[7]], [[0, 0], [0, 0]]], [[7, 0], [0, 0]], IMAGE),
    (max_pool1d_backward, [[[10, 20]], [[1, 5, 2]]], [[0, 30, 0]], {"kernel_size": 2, "stride": 1}),
    (max_pool2d, [[[-3, 0], [0, 0]]], [[0]], IMAGE),
    (max_pool2d_backward, [[[1]], [[-3, 0], [0, 0]]], [[0, 1], [0, 0]], IMAGE),
    (max_pool1d, [[[-1, -2]]], [[-1, -1, -2]], {"kernel_size": 2, "stride": 1, "padding": 1}),
    (
        max_pool2d,
        [[-np.arange(1, 17)]],
        [[-1, -2, -4, -5, -6, -8, -13, -14, -16]],
        {"kernel_size": 2, "padding": 1, "input_shape": (1, 1, 4, 4)},
    ),
    (max_pool1d, [[1, 2, 3, 4, 5]], [2, 5], {"kernel_size": 3, "padding": 1, "ceil_mode": True}),
    (max_pool1d_backward, [[1], [1, nan, inf, nan]], [0, 1, 0, 0], {"kernel_size": 4}),
    (sparsenn.relu, [[nan, -1, 2]], [nan, 0, 2], {}),
    (sparsenn.relu_backward, [[1, nan, inf, 4], [nan, -1, 0, 2]], [1, 0, 0, 4], {}),
    (sparsenn.dropout, [[0, 2, 0, 4]], [0, 4, 0, 8], {"seed": 1}),
    (sparsenn.dropout, [[nan, 2, inf, 4]], [0, 0, 0, 0], {"p": 1}),
    (sparsenn.dropout, [[0, 2, 0, 4]], [0, 2, 0, 4], {"p": 0}),
    (sparsenn.dropout, [[0, 2, 0, 4]], [0, 2, 0, 4], {"training": False}),
    (sparsenn.softmax, [[[-inf, 50], [-inf, -inf], [nan, 0], [inf, 0]]], [[0, 1], [0, 0], [nan, nan], [nan, nan]], {}),
    (sparsenn.softmax_backward, [[1, 0], [0.5, 0.5]], [0.25, -0.25], {}),
    (sparsenn.softmax_backward, [[1, nan, 0], [0.5, 0, 0.5]], [0.25, 0, -0.25], {}),
]
ONE_QUERY = [[0]], [[0], [0]], [[1], [3]]
HALF_MASKED = {"attn_mask": np.array([[True, True], [False, False]])}
ROUNDED = [
    (sparsenn.softmax, [[0, 0, 1]], [0.2119, 0.2119, 0.5761], {}),
    (sparsenn.softmax, [[1, -1]], [0.8808, 0.1192], {}),
    (attention, [[[0], [0]], [[0], [0]], [[1], [3]]], [[2], [0]], HALF_MASKED),
    (
        attention_backward,
        [[[1], [1]], [[0], [0]], [[0], [0]], [[1], [3]]],
        ([[0], [0]], [[0], [0]], [[0.5], [0.5]]),
        HALF_MASKED,
    ),
    (attention, [[[0]], [[0]] * 3, [[1], [2], [3]]], [[1]], {"is_causal": True}),
    (attention, [[[0]], [[0]] * 3, [[1], [2], [3]]], [[2]], {"is_causal": True, "query_offset": 2}),
    (attention, [[[[0]]] * 4, [[[0]]] * 2, [[[10]], [[20]]]], [[[10]], [[10]], [[20]], [[20]]], {"enable_gqa": True}),
    (
        attention_backward,
        [[[[1]]] * 4, [[[0]]] * 4, [[[0]]] * 2, [[[10]], [[20]]]],
        ([[[0]]] * 4, [[[0]]] * 2, [[[2]]] * 2),
        {"enable_gqa": True},
    ),
    (attention, ONE_QUERY, [[1]], {"attn_mask": [True, False]}),
    (attention, ONE_QUERY, [[1.5379]], {"attn_mask": [1.0, 0.0]}),
    (
        attention_backward,
        [[[1]], [[0]], [[0]] * 64, [[0]] * 64],
        ([[0]], [[0]] * 64, [[1 / 64]] * 64),
        {"attn_mask": [-1e9] * 64},
    ),
]


@pytest.mark.parametrize(("op", "arrays", "expected", "options"), EXACT)
def test_exact(op, arrays, expected, options, path):
    check(op, arrays, expected, path, **options)


@pytest.mark.parametrize(("op", "arrays", "expected", "options"), ROUNDED)
def test_to_four_places(op, arrays, expected, options, path):
    check(op, arrays, expected, path, 5e-5, **options)


def test_pool_backward_of_all_zeros(path):
    dx = run(
        max_pool2d_backward, sp.csr_array((2, 75)), sp.csr_array((2, 300)), 2, input_shape=(2, 3, 10, 10), path=path
    )
    assert (type(dx), dx.shape, dx.nnz) == (sp.csr_array, (2, 300), 0)


def test_duplicates_are_summed_before_relu(path):
    assert run(sparsenn.relu, sp.csr_array(([3.0, -5.0], [0, 0], [0, 2]), shape=(1, 1)), path=path).nnz == 0


@pytest.mark.parametrize(
    ("kind", "values"), [(sp.csr_matrix, [[-1, 2]]), (sp.csr_array, [[-1, 2]]), (sp.csr_array, [-1, 2])]
)
@pytest.mark.parametrize("index_types", list(itertools.product((np.int32, np.int64), repeat=2)))
def test_relu_keeps_class_and_shape(kind, values, index_types, path):
    x = kind(np.array(values, float))
    x.indices, x.indptr = x.indices.astype(index_types[0]), x.indptr.astype(index_types[1])
    y = run(sparsenn.relu, x, path=path)
    assert (type(y), y.shape, y.toarray().ravel().tolist()) == (kind, x.shape, [0, 2])


def test_sparse_softmax_counts_stored_zeros_only(path):
    assert_array_equal(run(sparsenn.sparse_softmax, sp.csr_array([[0.0, 0.0, 1.0]]), path=path).toarray(), [[0, 0, 1]])
    y = run(sparsenn.sparse_softmax, sp.csr_array(([0.0, 0.0, -inf], [0, 1, 2], [0, 2, 2, 3]), shape=(3, 3)), path=path)
    assert (y.data.tolist(), y.indices.tolist(), y.indptr.tolist()) == ([0.5, 0.5, 0], [0, 1, 2], [0, 2, 2, 3])


def test_an_identity_mask_of_100_000_tokens(path, rng):
    q, v = rng.standard_normal((2, 100_000, 4))
    sparsenn.set_memory_limit(32 * 2**20)
    assert_array_equal(run(attention, q, q, v, sp.eye_array(100_000, dtype=bool), path=path), v)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "wholly in the padding", lambda: max_pool1d([[7.0]], 2, 1, 1, 2)),
        (ValueError, "dropout: p is the probability of dropping.*1.5", lambda: sparsenn.dropout([1.0], 1.5)),
        (TypeError, r"astype\(bool\)", lambda: attention(*ONE_QUERY, [1, 0])),
        (TypeError, r"astype\(bool\)", lambda: attention(*ONE_QUERY, sp.csr_array([[1.0, 0.0]]))),
        (TypeError, "must be a SciPy sparse array", lambda: sparsenn.sparse_softmax([1.0])),
    ],
)
def test_errors(error, message, call):
    with pytest.raises(error, match=message):
        call()
