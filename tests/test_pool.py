"""Pooling's geometry, indices and huge shapes."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import sparsenn
from reference import pool as reference
from sparsenn import max_pool1d, max_pool1d_backward, max_pool2d, max_pool2d_backward
from support import assert_close, assert_same, dense, random_array, run, sparse
from table import OPS

pytestmark = pytest.mark.kernels
POOLS = [op for op in OPS if op.name.startswith("max_pool")]


def check(axes, x, path, **options):
    op, store = POOLS[axes - 1], sparse if path == "sparse" else np.asarray
    y, indices = run(op.forward, store(x), **options, return_indices=True, path=path)
    assert_same((y, indices), (reference.max_pool(axes, x, **options), reference.max_pool_indices(axes, x, **options)))
    assert_same(run(op.forward, store(x), **options, path=path), y)
    dy = random_array(np.random.default_rng(1), y.shape, 0.7, x.dtype)
    for given_indices in (None, indices):
        dx = run(op.backward, store(dy), store(x), **options, indices=given_indices, path=path)
        assert_close(dx, reference.max_pool_backward(axes, dy, x, **options))


@given(
    data=st.data(), axes=st.integers(1, 3), values=st.sampled_from([[-1, 0, 0, 1], [-np.inf, -1], [np.nan, 0, 0, -1]])
)
def test_indices(data, axes, values, path):
    shapes, options = POOLS[axes - 1].draw(data.draw)
    check(axes, np.random.default_rng(0).choice(np.float32(values), shapes["x"]), path, **options)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((40, 7, 7), {"kernel_size": 2}),
        ((40, 1, 1), {"kernel_size": 2, "ceil_mode": True}),
        ((12, 6, 37), {"kernel_size": 3, "stride": 2, "padding": 1}),
        ((12, 5, 20), {"kernel_size": 5, "stride": 1, "padding": 4}),
        ((12, 8, 70), {"kernel_size": 4}),
    ],
)
def test_many_small_planes(shape, options, rng):
    for values in ([-1, 0, 1, 2], [-np.inf] * 9 + [-1], [np.nan, *range(30)]):
        check(2, rng.choice(np.float32(values), shape), "dense", **options)


@pytest.mark.parametrize(
    "options", [{"kernel_size": 2}, {"kernel_size": 3, "stride": 2, "padding": 1}, {"kernel_size": 17}]
)
def test_one_window_of_negatives_among_scattered_entries(options, rng):
    x = random_array(rng, (40, 60, 60), 0.03, np.float32)
    x[31, :17, :17], x[5, 7, 7] = -1, np.nan
    check(2, x, "sparse", **options)


@given(data=st.data(), axes=st.integers(1, 3), shift=st.sampled_from([-(2**63), -70, -2, -1, 1, 2, 5, 70, 2**62]))
def test_an_index_outside_its_window_raises(data, axes, shift):
    op, (shapes, options) = POOLS[axes - 1], POOLS[axes - 1].draw(data.draw)
    x = np.zeros(shapes["x"], np.float32)
    y, indices = op.forward(x, **options, return_indices=True)
    position = data.draw(st.integers(0, y.size - 1))
    indices.flat[position] += shift
    # The index is in its window exactly if marking that cell in every plane marks the window.
    tensor = options.get("input_shape") or x.shape
    channels, tensor = (tensor[-1], tensor[:-1]) if options.get("channels_last") else (1, tensor)
    planes = x.reshape(-1, np.prod(tensor[-axes:]), channels).copy()
    planes[:, np.arange(planes.shape[1]) == indices.flat[position]] = 1
    if reference.max_pool(axes, planes.reshape(x.shape), **options).flat[position]:
        assert op.backward(y + 1, x, **options, indices=indices).sum() == y.size
    else:
        with pytest.raises(ValueError, match="indices must each be a cell of their own window"):
            op.backward(y, x, **options, indices=indices)


def test_indices_of_other_types_and_layouts(path, rng):
    x = rng.standard_normal((3, 4, 6))
    y, indices = max_pool2d(x, 2, return_indices=True)
    for form in (indices.astype(np.uint8), indices.astype(">i4"), np.asfortranarray(indices), indices.tolist()):
        assert_same(max_pool2d_backward(y, x, 2, indices=form, path=path), max_pool2d_backward(y, x, 2))
    for form, error in ((indices * 1.0, TypeError), (sparse(indices), TypeError), (indices[1:], ValueError)):
        with pytest.raises(error, match="indices must"):
            max_pool2d_backward(y, x, 2, indices=form, path=path)


@given(
    size=st.integers(1, 6),
    settings=st.tuples(*[st.integers(1, 8)] * 3),
    padding=st.tuples(*[st.integers(0, 20)] * 2),
    ceil_mode=st.booleans(),
)
def test_a_geometry_raises_exactly_if_a_window_is_empty(size, settings, padding, ceil_mode):
    (kernel, stride, dilation), x = settings, sp.csr_array(-np.arange(1.0, size + 1)[None])
    windows = reference.pool_windows(size, kernel, stride, padding, dilation, ceil_mode)
    if windows and all(windows):
        y = max_pool1d(x, kernel, stride, [padding], dilation, ceil_mode, path="sparse")
        assert y.toarray().tolist() == [[-1 - cells[0] for cells in windows]]
    else:
        with pytest.raises(ValueError, match=r"no window|wholly in the padding"):
            max_pool1d(x, kernel, stride, [padding], dilation, ceil_mode)


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "pair"), [(5, 2, 2, (0, 1)), (6, 3, 2, (0, 1)), (5, 4, 1, (1, 2)), (7, 2, 4, (0, 0))]
)
def test_same_and_valid_padding(size, kernel, stride, pair, rng):
    x = rng.standard_normal((2, size))
    assert_same(
        max_pool1d(x, kernel, stride, "same"),
        reference.max_pool(1, x, kernel_size=kernel, stride=stride, padding=[pair]),
    )
    assert_same(max_pool1d(x, kernel, stride, "valid"), max_pool1d(x, kernel, stride))


def test_flattened_shapes():
    x = np.ones((4, 16))
    assert max_pool2d(x, 2, input_shape=(-1, 1, 4, 4)).shape == (4, 4)
    assert max_pool2d(x, 2, input_shape=x.shape).shape == (2, 8)
    assert max_pool2d(x, 2, input_shape=(2, 2, 16)).shape == (2, 8)
    assert max_pool2d(np.ones((4, 4)), 1, padding=0, stride=2, input_shape=(4, 1, 4)).shape == (4, 2)
    with pytest.raises(ValueError, match=r"input_shape=\(N, C, H, W\).*input_shape=x.shape"):
        max_pool2d(x, 2)
    with pytest.raises(ValueError, match="doesn't fit"):
        max_pool2d(x, 2, input_shape=(8, 1, 2, 4))
    with pytest.raises(ValueError, match=r"more than 2\*\*63 positions"):
        max_pool2d(sp.csr_array((4, 2**62)), 2, input_shape=(4, 2**31, 2**31))


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 0, 4, 4)])
def test_an_empty_batch(shape, path):
    y, indices = run(max_pool2d, np.ones(shape), 2, return_indices=True, path=path)
    assert y.shape == indices.shape == (*shape[:2], 2, 2)
    assert run(max_pool2d_backward, y, np.ones(shape), 2, indices=indices, path=path).shape == shape


def test_a_huge_stride_is_harmless(path):
    assert dense(run(max_pool1d, [[1.0, 2.0, 3.0]], 2, 2**80, path=path)).tolist() == [[2]]


def entries(x):
    coo = x.tocoo()
    return sorted(zip(*[axis.tolist() for axis in coo.coords], coo.data.tolist(), strict=True))


def test_positions_past_2_to_the_32():
    side = 100_000
    x = sp.csr_array(
        ([1.0, 2.0, 3.0, -4.0], ([21_475, 42_950, 99_999, 99_998], [1, 67_297, 99_999, 0])), shape=(side, side)
    )
    y = run(max_pool2d, x, 2, input_shape=x.shape, path="auto")
    assert entries(y) == [(10_737, 0, 1), (21_475, 33_648, 2), (49_999, 49_999, 3)]
    dy = y + sp.csr_array(([7.0], ([49_999], [0])), shape=y.shape)
    assert entries(max_pool2d_backward(dy, x, 2, input_shape=x.shape)) == [
        (21_475, 1, 1),
        (42_950, 67_297, 2),
        (99_998, 1, 7),
        (99_999, 99_999, 3),
    ]


def test_a_row_of_2_to_the_60():
    x = sp.csr_array(([1.0, 2.0], ([0, 1], [2**59 + 1, 2**60 - 1])), shape=(2, 2**60))
    y = max_pool1d(x, 3, 2, 1)
    assert entries(y) == [(0, 2**58, 1), (0, 2**58 + 1, 1), (1, 2**59 - 1, 2)]
    assert entries(max_pool1d_backward(y, x, 3, 2, 1)) == [(0, 2**59 + 1, 2), (1, 2**60 - 1, 2)]
    assert sparsenn.density(x) == 2.0**-60
