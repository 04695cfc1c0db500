"""Each attention kernel, forced: at the edges of its tiles, in every broadcast form, and over long sums."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from attention_support import KERNELS, assert_relatively_close, attention, backward, check, check_kernel, make, step
from reference import attention as reference
from sparsenn._ops.attention import backward as backward_module
from sparsenn._ops.attention import problems
from sparsenn._planning.dispatch import ForcedRoute
from sparsenn._planning.plan import cache
from support import assert_close, assert_same, kernels_run, traced

pytestmark = pytest.mark.kernels
every_kernel = pytest.mark.parametrize("kernel", KERNELS)
SIZES = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 129, 257]


@every_kernel
@pytest.mark.parametrize("axis", ["queries", "keys", "width", "value_width"])
def test_each_axis_at_every_edge(kernel, axis, dtype, rng):
    for size in SIZES:
        sizes = {"queries": 5, "keys": 70, "width": 19, "value_width": 35, axis: size}
        if kernel != "few" or sizes["queries"] <= 16:
            check_kernel(make(rng, dtype, (2,), **sizes), kernel)
            bias = np.where(rng.random((sizes["queries"], sizes["keys"])) < 0.3, -np.inf, rng.random(sizes["keys"]))
            check_kernel(make(rng, dtype, (), **sizes), kernel, attn_mask=bias.astype(dtype), need_dbias=True)


@every_kernel
def test_all_axes_tiny_at_once(kernel, rng):
    for heads, *sizes in itertools.product([0, 1, 2], repeat=5):
        check_kernel(make(rng, np.float32, (heads,), *sizes), kernel, is_causal=True)


@every_kernel
def test_every_broadcast_of_query_key_and_value(kernel, rng):
    for batches in itertools.product([(), (3,), (2, 1), (2, 3)], repeat=3):
        dy = make(rng, np.float32, np.broadcast_shapes(*batches), 3, 5, 4)[0]
        inputs = [make(rng, np.float32, batch, 3, 5, 4)[at + 1] for at, batch in enumerate(batches)]
        check_kernel([dy, *inputs], kernel)


@every_kernel
@pytest.mark.parametrize("is_view", [False, True])
def test_every_broadcast_of_a_mask(kernel, is_view, rng):
    arrays, full = make(rng, np.float32, (2, 3), 5, 70, 4), (2, 3, 5, 70)
    for shape in [(), (1,), (70,), (5, 70), *itertools.product(*[(1, size) for size in full])]:
        flags = np.asarray(rng.random(shape) < 0.7)
        bias = np.where(flags, rng.standard_normal(shape, np.float32), np.float32(-np.inf))
        flags, bias = (np.broadcast_to(mask, full) if is_view else mask for mask in (flags, bias))
        check_kernel(arrays, kernel, attn_mask=flags)
        check_kernel(arrays, kernel, attn_mask=bias, need_dbias=True)


def test_a_shared_dense_mask_is_listed_once(rng):
    with kernels_run() as names:
        check(
            make(rng, np.float32, (3,)),
            ForcedRoute("attention/listed"),
            backward_path=ForcedRoute("attention_backward/listed"),
            attn_mask=np.broadcast_to(rng.random((70, 150)) < 0.05, (3, 70, 150)),
        )
    assert {"store_marked", "attention_csr_forward", "attention_csr_backward"} <= names


@every_kernel
def test_half_unaligned_and_mixed_inputs(kernel, rng):
    dy, q, k, v = make(rng, np.float16, queries=5, width=37)
    check_kernel([dy, q, k, v], kernel, is_causal=True, query_offset=100)
    unaligned = np.frombuffer(b"\0" + v.astype(np.float32).tobytes(), np.float32, offset=1).reshape(v.shape)
    check_kernel([dy.astype(np.float32), q.astype(np.int8), k[:, ::-1], unaligned], kernel)


@every_kernel
def test_bfloat16_with_a_bias(kernel, rng):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    arrays, bias = make(rng, bfloat16, queries=5, width=37), rng.random((5, 150)).astype(bfloat16)
    results = step(arrays, kernel, False, attn_mask=bias, need_dbias=True)
    wide = [x.astype(np.float32) for x in arrays]
    assert_same(results, tuple(x.astype(bfloat16) for x in step(wide, kernel, False, attn_mask=bias, need_dbias=True)))


def test_decoding_from_a_half_cache_converts_only_what_it_reads(rng):
    _, q, k, v = make(rng, np.float16, (4,), 1, 4096, 64)
    expected = attention(q, k[:, :200], v[:, :200], is_causal=True, query_offset=199)
    output, peak = traced(attention, q, k, v, is_causal=True, query_offset=199)
    assert_same(output, expected)
    assert peak < k.nbytes / 2


@every_kernel
@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("poisoned", [2, 3])
def test_an_excluded_nan_leaves_huge_scores_alone(kernel, is_saved, poisoned, rng):
    """One rounding of such a score changes its weight by a tenth, so no step may score it in another way."""
    dy, q, k, v = make(rng, np.float32, (), 8 if kernel == "few" else 128, 128, 48)
    arrays, mask = [dy, q * 1000, k * 1000, v], np.arange(128) != 70
    expected = reference.attention_backward(*(x.astype(float) for x in arrays), attn_mask=mask)[2]
    arrays[poisoned][70] = np.nan
    output, dq, dk, dv = step(arrays, kernel, is_saved, attn_mask=mask)
    assert_close(dv, expected)
    assert all(np.isfinite(x).all() for x in (output, dq, dk))


@pytest.mark.parametrize(("queries", "key_heads"), [(1, 4), (1, 1), (7, 4), (70, 4)])
def test_lse_from_another_kernel_is_trusted_only_for_small_scores(queries, key_heads, rng):
    """Each query has one key with a score near 900, whose weight is exactly 1."""
    dy, _, k, v = make(rng, np.float32, (4,), queries, 80, 64)
    k, v = 30 * k[:key_heads] / np.linalg.norm(k[:key_heads], axis=-1, keepdims=True), v[:key_heads]
    q = np.broadcast_to(k[:, :queries], dy.shape).copy()
    output, lse = attention(q, k, v, scale=1.0, return_lse=True)
    dv = backward(dy, q, k, v, scale=1.0, output=output, lse=lse)[2]
    np.testing.assert_allclose(dv[:, :queries], dy if key_heads == 4 else dy.sum(0, keepdims=True), atol=2e-6)


@every_kernel
def test_a_million_keys_do_not_drift(kernel):
    keys, rising = 1_000_000, np.float32([[0.1], [0.3]])
    k = np.tile(rising, (keys // 2, 1))
    arrays = [np.ones((2, 1), np.float32), np.ones((2, 1), np.float32), k, k + np.float32(0.6)]
    output, dq, _, dv = step(arrays, kernel)
    wide = [x.astype(float) for x in arrays]
    expected_dq, _, expected_dv = reference.attention_backward(*wide)
    assert_relatively_close(output, reference.attention(*wide[1:]))
    assert_relatively_close(dv, expected_dv)
    np.testing.assert_allclose(dq, expected_dq, rtol=1e-4)  # a difference of sums 20 times as large


@pytest.mark.parametrize("kernel", ["dense", "sparse"])
@pytest.mark.parametrize(("heads", "queries"), [(1, 400_000), (40_000, 1)])
def test_gradients_from_very_many_queries_do_not_drift(kernel, heads, queries):
    q, k = np.full((heads, queries, 1), 0.3, np.float32), np.float32([[0.1], [0.7]])
    options = {"attn_mask": np.zeros(2, np.float32), "need_dbias": True}
    gradients = step([q, q, k, k], kernel, **options)[2:]
    one = q[0, :1].astype(float)
    expected = reference.attention_backward(one, one, k.astype(float), k.astype(float), **options)[1:]
    for gradient, wanted in zip(gradients, expected, strict=True):
        assert_relatively_close(gradient, wanted * heads * queries)


@pytest.fixture
def short_launches(monkeypatch):
    monkeypatch.setattr(problems, "_LONGEST_ITEM", 1)
    monkeypatch.setattr(backward_module, "_LONGEST_ROUND_SECONDS", 1e-5)
    cache.start_afresh()
    yield
    cache.start_afresh()


@every_kernel
@pytest.mark.usefixtures("short_launches")
@pytest.mark.parametrize("options", [{}, {"window": (4500, None), "query_offset": np.array([8800, 20_000])}])
def test_launches_carry_on_from_each_other(kernel, options, rng):
    arrays = make(rng, np.float32, (2,), 3 if kernel == "few" else 140, 9000, 3)
    bias = np.linspace(-20, 5, 9000, dtype=np.float32)
    check_kernel(arrays, kernel, attn_mask=bias, need_dbias=True, **options)


@pytest.mark.parametrize("kernel", ["dense", "sparse"])
def test_parts_of_a_backward_pass_give_one_result_on_any_threads(kernel, rng):
    dy, q, k, v = make(rng, np.float32, (3, 4), 300, 200, 8)
    for shared, shape in [(1, (300, 200)), (1, (200,)), (3, (4, 1, 200)), (3, (300, 200))]:
        arrays, options = [dy, q, k[:shared, :1], v[:shared, :1]], {"attn_mask": rng.random(shape, np.float32)}
        check_kernel(arrays, kernel, need_dbias=True, **options)
        results = []
        for threads in (1, 3):
            sparsenn.set_num_threads(threads)
            results.append(step(arrays, kernel, need_dbias=True, **options))
        assert_same(*results)


@pytest.mark.parametrize(
    "form", [np.asfortranarray, sp.csr_array, lambda x: x.astype(np.int8), lambda x: x.astype(">f4")]
)
def test_the_memory_limit_counts_conversions(form, path):
    q, k = np.ones((2, 64), np.float32), np.ones((20_000, 64), np.float32)
    converted, mask = form(k), np.ones((20_000, 300), bool).T
    sparsenn.set_memory_limit(k.nbytes)
    try:
        assert attention(q, k, k, path=path).shape == (2, 64)
        for arguments in [(q, converted, k), (np.ones((300, 64), np.float32), k, k, mask)]:
            with pytest.raises(MemoryError, match="memory limit"):
                attention(*arguments, path=path)
    finally:
        sparsenn.set_memory_limit(None)
