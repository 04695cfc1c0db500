"""Attention's masks, special values and saved results."""

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from attention_support import attention, backward, check, make
from reference import attention as reference
from sparsenn._ops.seeds import advanced_seed
from support import assert_close, assert_same, run

pytestmark = pytest.mark.kernels

MASK_FORMS = pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        np.asfortranarray,
        sp.coo_array,
        lambda m: np.where(m, 0, -np.inf),
        lambda m: np.where(m, 0, -np.inf).astype(">f2"),
    ],
)


@MASK_FORMS
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_excluded_keys_and_empty_rows_may_hold_anything(form, poison, path, dtype, rng):
    clean, mask = make(rng, dtype), rng.random((70, 150)) < 0.5
    mask[:, [3, 77, 149]] = mask[[5, 69]] = False
    dy, q, k, v = poisoned = [x.copy() for x in clean]
    k[:, [3, 149]] = v[:, [77, 149]] = q[:, 5] = dy[:, 69] = poison
    check(poisoned, path, clean, attn_mask=form(mask), dropout_p=0.2, seed=1)


@pytest.mark.parametrize("which", [1, 2, 3])
def test_a_nan_reaches_only_the_rows_and_keys_that_meet_it(which, path, rng):
    clean = make(rng, np.float32, (), 100, 100)
    poisoned = [x.copy() for x in clean]
    poisoned[which][50] = np.nan
    results, expected = (
        (attention(*arrays[1:], window=(2, 0), path=path), *backward(*arrays, window=(2, 0), path=path))
        for arrays in (poisoned, clean)
    )
    far = np.abs(np.arange(100) - 50) > 2
    assert np.isnan(results[0][50]).all()
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result[far], wanted[far])


@pytest.mark.parametrize("value", [-1e20, "min", np.finfo(np.float64).min])
def test_finite_mask_values_never_exclude(value, path, dtype, rng):
    """A whole row of such values swallows the scores, so its weights are equal."""
    (dy, q, k, v), mask = make(rng, dtype, ()), np.zeros((70, 150), dtype if value == "min" else float)
    mask[0] = mask[:, 100:] = np.finfo(dtype).min if value == "min" else value
    weights = reference.softmax(q.astype(float) @ k.T / np.sqrt(12) + mask)
    assert np.all(weights[0] == 1 / 150)
    output, lse = run(attention, q, k, v, mask, return_lse=True, path=path)
    assert_close(output, weights @ v)
    gradients = run(backward, dy, q, k, v, mask, need_dbias=True, output=output, lse=lse, path=path)
    slopes = dy.astype(float) @ v.T
    dscores = weights * (slopes - (weights * slopes).sum(1, keepdims=True))
    expected = (dscores @ k / np.sqrt(12), dscores.T @ q / np.sqrt(12), weights.T @ dy, dscores)
    for gradient, wanted in zip(gradients, expected, strict=True):
        assert_close(gradient, wanted, dtype)


def test_growing_scores_rescale_what_is_summed(path, dtype, rng):
    check(make(rng, dtype, keys=700), path, attn_mask=np.linspace(-30, 5, 700).astype(dtype))


@pytest.mark.parametrize("before", [1, 40, 5000])
def test_dropout_across_a_change_of_key(before, path, rng):
    check(make(rng, np.float32), path, dropout_p=0.5, seed=advanced_seed(2**64 - 0x9E3779B97F4A7C15, 2**32 - before))


def test_dropping_everything(path, rng):
    check(make(rng, np.float32), path, dropout_p=1.0, seed=0)


@pytest.mark.parametrize("sizes", [{"queries": 0}, {"keys": 0}, {"width": 0}, {"batch": (0, 2)}])
@pytest.mark.parametrize("masked", [False, True])
def test_empty_axes(sizes, masked, path, rng):
    arrays = make(rng, np.float32, **sizes)
    check(arrays, path, attn_mask=np.ones((arrays[1].shape[-2], arrays[2].shape[-2]), bool) if masked else None)


def test_strided_and_broadcast_views(path, rng):
    dy, q, k, v = (rng.standard_normal((2, 70, 3, 20)).swapaxes(1, 2) for _ in range(4))
    mask = np.broadcast_to(rng.random(70) < 0.7, (2, 3, 70, 70))
    check([np.broadcast_to(1.0, dy.shape), q[:, :, ::-1], np.broadcast_to(k[:1], k.shape), v], path, attn_mask=mask)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "query_offset": 149},
        {"is_causal": True, "query_offset": np.array([[100], [149]])},
        {"window": (70, 3), "query_offset": np.array([[-2], [149]])},
        {"is_causal": True, "query_offset": 10 * np.arange(12)},
        {"attn_mask": np.arange(150) < np.array([100, 150]).reshape(2, 1, 1, 1)},
        {"attn_mask": np.arange(150) < 10 * np.arange(1, 13).reshape(12, 1, 1)},
        {"attn_mask": sp.csr_array(np.arange(150)[None] % 3 == 0)},
    ],
)
@pytest.mark.parametrize("dropout_p", [0, 0.3])
def test_decoding_with_grouped_heads(options, dropout_p, path, rng):
    dy, q, k, v = make(rng, np.float32, (2, 12), queries=1, width=20)
    check([dy, q, k[:, :2], v[:, :2]], path, enable_gqa=True, dropout_p=dropout_p, seed=2, **options)


@pytest.mark.parametrize("queries", [2, 3, 4, 7, 8])
@pytest.mark.parametrize("width", [17, 32, 41])
def test_a_few_queries(queries, width, dtype, rng):
    arrays = make(rng, dtype, queries=queries, width=width)
    check(arrays, "dense")
    check([x[..., ::-1, 1:] for x in arrays], "dense", is_causal=True, query_offset=np.array([-2, 140]))
    bias = np.linspace(-30, 5, 150) + np.where(rng.random((queries, 150)) < 0.3, -np.inf, rng.random((queries, 1)))
    check(arrays, "dense", attn_mask=bias, window=(70, 40), query_offset=90)


@MASK_FORMS
def test_a_few_queries_ignore_what_they_exclude(form, dtype, rng):
    clean, mask = make(rng, dtype, queries=5, width=20), rng.random((5, 150)) < 0.5
    mask[:, [3, 77]] = mask[2] = False
    _, q, k, v = poisoned = [x.copy() for x in clean]
    k[:, 3] = v[0, 77] = q[:, 2] = np.nan
    check(poisoned, "dense", clean, attn_mask=form(mask))


@pytest.mark.parametrize(("width", "value_width"), [(0, 40), (40, 0), (3, 70), (70, 3)])
def test_a_few_queries_with_unequal_widths(width, value_width, rng):
    (_, q, k, _), (dy, _, _, v) = (make(rng, np.float32, queries=3, width=size) for size in (width, value_width))
    check([dy, q, k, v], "dense")


@pytest.mark.parametrize("queries", [1, 13, 16])
def test_a_few_queries_on_long_inputs(queries, rng):
    check(make(rng, np.float32, (), queries, 4100, 64), "dense", is_causal=True, query_offset=4080)


@pytest.mark.parametrize(("queries", "key_heads"), [(1, 1), (1, 12), (4, 12), (70, 12)])
def test_huge_scores_send_the_gradient_to_the_best_key(queries, key_heads, path, rng):
    """One rounding of such a score overflows `exp`, so backward must score exactly as its own forward pass did."""
    dy, q, k, v = make(rng, np.float32, (12,), queries, width=40)
    dy, q, k, v = dy, q * 1e10, k[:key_heads], v[:key_heads]
    expected = reference.attention_backward(*(x.astype(float) for x in (dy, q, k, v)))[2]
    output, lse = attention(q, k, v, return_lse=True, path=path)
    assert_close(run(backward, dy, q, k, v, output=output, lse=lse, path=path)[2], expected)


def test_a_large_dense_mask_shared_by_many_heads(path, rng):
    check(make(rng, np.float32, (3,), 520, 530, 4), path, attn_mask=rng.random((1, 520, 530)) < 0.02)


def test_long_inputs_cut_into_parts(path, rng):
    check(make(rng, np.float32, (), 1500, 1300, 8), path, is_causal=True)


def test_huge_offsets_and_windows_are_exact(rng):
    _, *inputs = make(rng, np.float32)
    expected = attention(*inputs, window=(3, None))
    assert_same(attention(*inputs, window=(2**70 + 3, 2**71), query_offset=2**70), expected)
    assert_same(attention(*inputs, window=(2**63 + 3, None), query_offset=np.full(2, 2**63, np.uint64)), expected)


def test_a_stored_false_excludes(path):
    mask = sp.csr_array(([True, False], [0, 1], [0, 2]), shape=(1, 2))
    assert run(attention, [[0.0]], [[0.0], [0.0]], [[1.0], [3.0]], mask, path=path) == 1


def test_the_mask_leaves_the_type_alone(rng):
    assert attention(*make(rng, np.float32)[1:], np.zeros(150)).dtype == np.float32


def test_wrong_saved_results_raise_or_at_least_stay_in_bounds(path, rng):
    arrays = make(rng, np.float32)
    output, lse = attention(*arrays[1:], return_lse=True)
    for error, saved in [
        (ValueError, {"output": output[:1], "lse": lse}),
        (ValueError, {"output": output, "lse": lse[..., None]}),
        (TypeError, {"output": output, "lse": lse.astype(int)}),
    ]:
        with pytest.raises(error, match=r"(output|lse) must"):
            backward(*arrays, **saved, path=path)
    expected = backward(*arrays, path=path)
    assert_close(backward(*arrays, output=np.asfortranarray(output), lse=lse.astype(">f4"), path=path)[0], expected[0])
    assert_same(backward(*arrays, output=output, lse=lse * np.nan, path=path), expected)
    assert backward(*arrays, output=output, lse=lse - 500, path=path)[0].shape == output.shape


def test_shapes_that_do_not_fit_raise(rng):
    _, q, k, v = make(rng, np.float32, (6,))
    for message, arguments, options in [
        ("enable_gqa=True", (q, k[:2], v[:2]), {}),
        ("must divide", (q, k[:4], v[:4]), {"enable_gqa": True}),
        ("attn_mask must broadcast", (q, k, v, np.ones((2, 6, 70, 150), bool)), {}),
        ("sparse attn_mask must have shape", (q, k, v, sp.eye_array(70, dtype=bool)), {}),
        ("query_offset must broadcast", (q, k, v), {"query_offset": [1, 2]}),
        ("at most 32 leading axes", (q.reshape((1,) * 40 + q.shape), k[0], v[0]), {}),
        ("window must be at least 0", (q, k, v), {"window": (-1, 0)}),
    ]:
        with pytest.raises(ValueError, match=message):
            sparsenn.scaled_dot_product_attention(*arguments, **options)
