"""Sparse operands with a sparse or small result need no memory for their shapes, in any product or gradient."""

import contextlib
import math
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from reference import conv as reference
from sparsenn._ops.products import listed
from sparsenn_kernels.lang.target import vector_bytes
from support import assert_canonical, assert_close, dense, random_array, traced

HUGE, LIMIT = 10**9, 2**23


def within_the_limit(op, *args, **kwargs):
    sparsenn.set_memory_limit(LIMIT)
    op(*args, **kwargs)  # compilation would be traced too
    result, peak = traced(op, *args, **kwargs)
    assert peak < LIMIT
    return result


def spread(small, shape, store=sp.coo_array):
    """The same entries, at evenly spaced indices of a larger array."""
    coordinates = np.nonzero(small)
    spaced = [axis * (size // own) for axis, size, own in zip(coordinates, shape, small.shape, strict=True)]
    return store(sp.coo_array((small[coordinates], spaced), shape=shape))


def gathered(large, shape):
    """The inverse of `spread`."""
    large, small = large.tocoo(), np.zeros(shape)
    places = [np.divmod(axis, size // own) for axis, size, own in zip(large.coords, large.shape, shape, strict=True)]
    assert not any(rest.any() for _, rest in places)
    small[tuple(place for place, _ in places)] = large.data
    return small


@pytest.fixture
def layer(rng):
    return [random_array(rng, shape, 0.3, np.float32) for shape in [(10, 20), (10, 25), (20, 25)]]


@pytest.mark.parametrize(
    ("x_shape", "x_store", "weight_shape", "weight_store"),
    [
        ((20_000, 20_000), sp.csr_array, (20_000, 20_000), sp.csr_array),
        ((20_000, HUGE), sp.csr_matrix, (20_000, HUGE), sp.coo_array),
        ((20_000, 25), sp.csr_array, (HUGE, 25), sp.csc_array),
        ((100_000, 25), sp.csc_array, (20, 25), dense),
        ((10, 25), dense, (HUGE, 25), sp.csc_array),
    ],
)
def test_a_sparse_result_of_linear(x_shape, x_store, weight_shape, weight_store, layer, monkeypatch):
    monkeypatch.setattr(listed, "_TERMS_PER_STEP", 100)
    _, x, weight = layer
    stored = spread(x, x_shape, x_store), spread(weight, weight_shape, weight_store)
    y = within_the_limit(sparsenn.linear, *stored, out_format="csr")
    assert_canonical(y)
    assert_close(gathered(y, (10, 20)), x.astype(float) @ weight.T, np.float32)


def test_a_small_result_of_a_huge_depth(layer):
    _, x, weight = layer
    y = within_the_limit(sparsenn.linear, spread(x, (10, HUGE)), spread(weight, (20, HUGE)), np.arange(20))
    assert_close(y, x.astype(float) @ weight.T + np.arange(20))


def test_a_product_of_few_entries_that_is_full_is_refused():
    column = sp.csr_array((np.ones(20_000), (np.arange(20_000), np.zeros(20_000))), shape=(20_000, 20_000))
    sparsenn.set_memory_limit(2**26)
    with pytest.raises(MemoryError, match="linear: the entries of the product"):
        sparsenn.linear(column, column, out_format="csr")


@pytest.mark.parametrize("weight_store", [sp.csr_array, dense, lambda x: np.asfortranarray(dense(x))])
@pytest.mark.parametrize(("batch", "store"), [((HUGE,), sp.csc_array), ((HUGE, 1000), sp.coo_array)])
def test_the_weights_gradient_over_a_huge_batch(batch, store, weight_store, layer):
    dy, x, weight = layer
    small = (10,) if len(batch) == 1 else (2, 5)
    stored = [spread(each.reshape(*small, -1), (*batch, each.shape[1]), store) for each in (dy, x)]
    arguments, expected = (*stored, weight_store(weight)), dy.T.astype(float) @ x
    _, dweight, dbias = within_the_limit(sparsenn.linear_backward, *arguments, need_dx=False)
    assert_close(dweight, expected * (weight != 0) if sp.issparse(dweight) else expected)
    assert_close(dbias, dy.sum(axis=0, dtype=float))
    if not sp.issparse(dweight):
        _, (columns, values), _ = within_the_limit(
            sparsenn.linear_backward, *arguments, need_dx=False, dweight_columns=True
        )
        assert columns.tolist() == np.flatnonzero(x.any(axis=0)).tolist()
        assert_close(values, expected[:, columns])


@pytest.mark.parametrize(("batch", "dy_store"), [((2, 5), dense), ((HUGE // 1000, 1000), sp.coo_array)])
def test_gradients_on_patterns_of_a_huge_depth(batch, dy_store, layer):
    dy, x, weight = layer
    stored = spread(dy.reshape(2, 5, 20), (*batch, 20), dy_store), spread(x.reshape(2, 5, 25), (*batch, HUGE))
    dx, dweight, _ = within_the_limit(sparsenn.linear_backward, *stored, spread(weight, (20, HUGE)), dx_on_pattern=True)
    assert_close(gathered(dx, (2, 5, 25)).reshape(10, 25), dy.astype(float) @ weight * (x != 0), np.float32)
    assert_close(gathered(dweight, (20, 25)), dy.T.astype(float) @ x * (weight != 0), np.float32)


def in_corner(small, shape, is_flat):
    large = sp.coo_array((small[small != 0], np.nonzero(small)), shape=shape)
    if not is_flat:
        return large
    row, column = np.divmod(np.ravel_multi_index(large.coords, shape), math.prod(shape[1:]))
    return sp.csr_array((large.data, (row, column)), shape=(shape[0], math.prod(shape[1:])))


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("groups", "stride", "is_flat"), [(1, 1, True), (2, 2, True), (4, 1, False)])
@pytest.mark.parametrize("weight_store", [np.asfortranarray, sp.coo_array])
def test_a_convolution_of_a_huge_tensor(axes, channels_last, groups, stride, is_flat, weight_store, rng):
    def shape(side):
        return (2, *[side] * axes, 4) if channels_last else (2, 4, *[side] * axes)

    side, options = 10 ** (12 // axes), {"padding": 1, "groups": groups, "stride": stride}
    options["channels_last"] = channels_last
    x, weight = random_array(rng, shape(8), 0.04), random_array(rng, (4, 4 // groups, *[3] * axes), 0.7)
    x[~np.pad(np.ones(shape(6), bool), [(0, 8 - 6 if size == 8 else 0) for size in x.shape])] = 0
    y, dy = reference.conv(axes, x, weight, **options), random_array(rng, shape(8 // stride), 0.3)
    _, dweight, dbias = reference.conv_backward(axes, dy, x, weight, **options)
    stored, op = (in_corner(x, shape(side), is_flat), weight_store(weight)), f"conv{axes}d"
    options |= {"input_shape": shape(side)}
    if is_flat:
        found = within_the_limit(getattr(sparsenn, op), *stored, **options, out_format="csr")
        expected = in_corner(y, shape(side // stride), True)
        assert found.indices.tolist() == expected.indices.tolist()
        assert_close(found.data, expected.data)
    upstream = in_corner(dy, shape(side // stride), is_flat)
    found = within_the_limit(getattr(sparsenn, f"{op}_backward"), upstream, *stored, **options, need_dx=False)
    assert_close(found[1], dweight * (weight != 0) if sp.issparse(found[1]) else dweight)
    assert_close(found[2], dbias)


def test_a_huge_sparse_filter():
    x, weight = sp.csr_array(([2.0, 3.0], ([0, 0], [5, HUGE])), (1, HUGE + 1)), sp.csr_array((1, HUGE))
    weight = sp.csr_array(([10.0, 100.0], ([0, 0], [4, HUGE - 1])), weight.shape)
    options = {"input_shape": (1, 1, HUGE + 1), "weight_shape": (1, 1, HUGE)}
    assert within_the_limit(sparsenn.conv1d, x, weight, [1.0], **options).tolist() == [[1, 321]]
    dweight = within_the_limit(sparsenn.conv1d_backward, [[1.0, 7.0]], x, weight, **options, need_dx=False)[1]
    assert dweight.data.tolist() == [14, 21]


def test_a_small_dx_of_very_many_outputs():
    dy, weight = sp.csr_array(([2.0], ([0], [7])), (1, 200_000)), sp.csr_array(([3.0], ([7], [999])), (200_000, 1000))
    options = {"input_shape": (1, 1, 1000), "weight_shape": (200_000, 1, 1000), "need_dweight": False}
    assert within_the_limit(sparsenn.conv1d_backward, dy, np.ones((1, 1000)), weight, **options)[0].sum() == 6


@pytest.mark.parametrize("is_backward", [False, True])
@pytest.mark.slow
def test_the_limit_counts_the_tap_tables(is_backward):
    """A dilated kernel of one channel has a row of the table for each tap. What else it needs depends on the CPU."""
    x, weight, dy = np.ones((1, 100_000), np.float32), np.ones((1, 1, 50_000), np.float32), np.ones((1, 2), np.float32)
    op = partial(sparsenn.conv1d_backward, dy, need_dx=False) if is_backward else sparsenn.conv1d
    call, limits, peaks = partial(op, x, weight, dilation=2, path="dense"), [2**power for power in range(19, 26)], {}
    for limit in limits:
        with contextlib.suppress(MemoryError):
            sparsenn.set_memory_limit(limit)
            call()  # compilation would be traced too
            sparsenn.set_memory_limit(limit)  # drops the plan, which holds the tables
            peaks[limit] = traced(call)[1]
    assert 0 < len(peaks) < len(limits)
    assert all(peak < limit for limit, peak in peaks.items()), peaks
    if vector_bytes() == 64:
        assert LIMIT not in peaks
