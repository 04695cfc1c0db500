"""What modifies attention's scores: a bias and its gradient, patterns per head, and the cap."""

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from attention_support import KERNELS, attention, backward, check, check_kernel, make
from support import assert_close, assert_same, traced

pytestmark = pytest.mark.kernels
with_and_without_dropout = pytest.mark.parametrize(
    ("kernel", "dropout"), [(kernel, p) for kernel in KERNELS for p in (0.0, 0.3) if kernel != "few" or not p]
)


def make_for(kernel, rng, dtype=np.float32, batch=(2, 3), keys=150):
    return make(rng, dtype, batch, 5 if kernel == "few" else 70, keys)


def random_edges(rng, arrays, density=0.3):
    return sp.csr_array(rng.random((arrays[1].shape[-2], arrays[2].shape[-2])) < density)


def test_a_shared_bias_sums_its_samples(path):
    zeros, v = np.zeros((2, 2, 1)), np.array([[1.0, 3.0], [0.0, 8.0]])[..., None]
    dbias = backward(np.ones((2, 1, 1)), zeros[:, :1], zeros, v, np.zeros((1, 2)), need_dbias=True, path=path)[3]
    assert_close(dbias, np.array([[-2.5, 2.5]]))


@with_and_without_dropout
@pytest.mark.parametrize("softcap", [None, 0.7])
def test_a_dense_bias(kernel, dropout, softcap, dtype, rng):
    arrays = make_for(kernel, rng, dtype)
    bias = rng.standard_normal((3, arrays[0].shape[-2], 150)).astype(dtype)
    options = {"attn_mask": bias, "need_dbias": True, "dropout_p": dropout, "seed": 1, "softcap": softcap}
    check_kernel(arrays, kernel, **options)
    check_kernel(arrays, kernel, **options, window=(30, 50), query_offset=40)


@with_and_without_dropout
@pytest.mark.parametrize("leading", [(), (3,), (2, 1), (2, 3)])
def test_an_edge_bias(kernel, dropout, leading, rng):
    arrays = make_for(kernel, rng, keys=600)
    edges = random_edges(rng, arrays, 0.6)
    bias = rng.standard_normal((*leading, edges.nnz), np.float32)
    bias[..., ::7] = -np.inf
    options = {"attn_mask": edges, "edge_bias": bias, "need_dbias": True, "dropout_p": dropout, "seed": 1}
    check_kernel(arrays, kernel, **options)
    check_kernel(arrays, kernel, **options, window=(30, 50), query_offset=140, softcap=2.0)


def test_edge_biases_of_any_layout_and_type(path, rng):
    arrays = make(rng, np.float32, (3,))
    edges = random_edges(rng, arrays)
    wide = sp.csr_matrix((edges.data, edges.indices, edges.indptr), edges.shape)
    wide.indices = wide.indices.astype(np.int64)
    values = rng.standard_normal((edges.nnz, 3))
    for bias in (values.T, values[:, 0].astype(np.float16), np.broadcast_to(np.float32(1), (3, edges.nnz))):
        assert backward(*arrays, wide, edge_bias=bias, need_dbias=True, path=path)[3].dtype == bias.dtype
        check(arrays, path, attn_mask=wide, edge_bias=bias, need_dbias=bias.dtype != np.float16)
    check(arrays, path, attn_mask=sp.csr_array(edges.shape, dtype=bool), edge_bias=np.zeros(0), need_dbias=True)


@with_and_without_dropout
@pytest.mark.parametrize("leading", [(3,), (2, 1), (1, 1), (2, 3)])
def test_a_pattern_per_sample_or_head(kernel, dropout, leading, rng):
    arrays = make_for(kernel, rng)
    mask = sp.coo_array(rng.random((*leading, arrays[0].shape[-2], 150)) < 0.2)
    mask.data[::5] = False
    check_kernel(arrays, kernel, attn_mask=mask, dropout_p=dropout, seed=1)


@pytest.mark.parametrize("kernel", KERNELS)
def test_capped_scores_ignore_what_is_excluded(kernel, rng):
    clean = make_for(kernel, rng)
    poisoned, bias = [x.copy() for x in clean], rng.standard_normal(150, np.float32)
    poisoned[2][..., 7, :] = poisoned[3][..., 90, :] = np.nan
    bias[[7, 90]] = -np.inf
    check_kernel(poisoned, kernel, clean=clean, attn_mask=bias, softcap=1.0, need_dbias=True)


def test_a_cap_far_from_the_scores(path, rng):
    arrays = make(rng, np.float32)
    check(arrays, path, softcap=1e6)
    check(arrays, path, softcap=1e-4)


def test_grouped_heads_with_a_bias_for_each(path, rng):
    dy, q, k, v = make(rng, np.float32, (2, 6))
    check([dy, q, k[:, :2], v[:, :3]], path, enable_gqa=True, attn_mask=rng.random((6, 70, 150)), need_dbias=True)


def test_vjp_finds_the_gradient_of_the_bias(rng):
    dy, *inputs = make(rng, np.float32)
    options = {"attn_mask": rng.random((70, 150), np.float32), "dropout_p": 0.5, "seed": 3, "softcap": 2.0}
    gradients = sparsenn.vjp(attention, *inputs, **options)[1](dy, need_dbias=True)
    assert_close(gradients[3], backward(dy, *inputs, **options, need_dbias=True)[3])
    assert_same(gradients[0], sparsenn.vjp(attention, *inputs, **options)[1](dy)[0])


def test_a_shared_bias_is_never_expanded(path, rng):
    arrays, bias = make(rng, np.float32, (32,), 400, 400, 1), np.zeros((400, 400), np.float32)
    backward(*arrays, bias, need_dbias=True, path=path)
    _, peak = traced(backward, *arrays, bias, need_dbias=True, path=path)
    assert peak < 4 * bias.nbytes


def test_what_makes_no_sense_raises(rng):
    arrays = make(rng, np.float32, queries=2, keys=2)

    def pattern(data, indices):
        return sp.csr_array((data, indices, [0, 2, 2]), shape=(2, 2))

    edges, bias = pattern([True, True], [0, 1]), np.zeros(2)
    for message, options in [
        ("needs a bias", {"need_dbias": True}),
        ("needs a bias", {"need_dbias": True, "attn_mask": edges}),
        ("needs a 2-D sparse", {"edge_bias": bias}),
        ("needs a 2-D sparse", {"edge_bias": bias, "attn_mask": edges.toarray()}),
        ("needs a 2-D sparse", {"edge_bias": bias, "attn_mask": sp.coo_array(edges.toarray()[None])}),
        ("canonical CSR", {"edge_bias": bias, "attn_mask": edges.tocsc()}),
        ("canonical CSR", {"edge_bias": bias, "attn_mask": pattern([True, True], [1, 0])}),
        ("canonical CSR", {"edge_bias": bias, "attn_mask": pattern([True, True], [0, 0])}),
        ("canonical CSR", {"edge_bias": bias, "attn_mask": pattern([True, False], [0, 1])}),
        ("a value per entry", {"edge_bias": bias[:1], "attn_mask": edges}),
        ("a value per entry", {"edge_bias": 0.0, "attn_mask": edges}),
        ("leading axes that broadcast", {"edge_bias": np.zeros((3, 2)), "attn_mask": edges}),
        ("must broadcast", {"attn_mask": sp.coo_array(np.ones((3, 2, 2), bool))}),
        *[("softcap must be positive", {"softcap": cap}) for cap in (0, -1.0, np.nan, np.inf, 1e39)],
    ]:
        with pytest.raises(ValueError, match=message):
            backward(*arrays, **options)
