"""Pooling's geometry, indices and huge shapes."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import sparsenn
from reference import pool as reference
from sparsenn import (
    avg_pool1d,
    avg_pool1d_backward,
    avg_pool2d,
    avg_pool2d_backward,
    max_pool1d,
    max_pool1d_backward,
    max_pool2d,
    max_pool2d_backward,
)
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


@pytest.mark.slow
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


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("samples", "channels"), [(0, 3), (2, 0)])
def test_an_empty_batch(samples, channels, channels_last, path):
    x, pooled = (np.ones((samples, n, n, channels) if channels_last else (samples, channels, n, n)) for n in (4, 2))
    options = {"kernel_size": 2, "channels_last": channels_last, "path": path}
    y, indices = run(max_pool2d, x, **options, return_indices=True)
    assert y.shape == indices.shape == run(avg_pool2d, x, **options).shape == pooled.shape
    assert run(max_pool2d_backward, y, x, **options, indices=indices).shape == x.shape
    assert run(avg_pool2d_backward, y, x, **options).shape == x.shape
    with pytest.raises(ValueError, match="no window on an axis of length 0"):
        max_pool2d(np.ones((1, 0, 0, 1)), **options)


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


def test_a_huge_dilation_costs_nothing():
    x = sp.csr_array(([1.0, 2.0], ([0, 0], [2**50, 2**51 + 1])), shape=(1, 2**52))
    assert entries(max_pool1d(x, 2, 1, 0, 2**49)) == [
        (0, 2**49, 1),
        (0, 2**50, 1),
        (0, 3 * 2**49 + 1, 2),
        (0, 2**51 + 1, 2),
    ]


@pytest.mark.parametrize(("count_include_pad", "expected"), [(True, [1, 3, 2]), (False, [1.5, 3, 4])])
def test_an_average_in_ceil_mode(count_include_pad, expected, path):
    y = run(avg_pool1d, [1, 2, 3, 4], 3, 2, 1, True, count_include_pad, path=path)
    assert_same(y, np.float32(expected))


def test_x_gives_an_average_s_gradient_only_its_shape(path):
    x = np.broadcast_to(np.nan, (2, 4))
    assert_same(
        run(avg_pool1d_backward, np.ones((2, 2), np.float32), x, 2, path=path), np.full((2, 4), 0.5, np.float32)
    )


def test_a_huge_sparse_tensor_with_channels_last():
    """A row for each of a million positions, or one row in all."""
    for side, rows in ((1000, 10**6), (2**29, 1)):
        positions = np.array([2, (side + 1) * 3 + 2, side * side * 3 - 3])
        x = sp.csr_array(
            ([4.0, 8.0, -4.0], divmod(positions, side * side * 3 // rows)), (rows, side * side * 3 // rows)
        )
        options = {"kernel_size": 2, "channels_last": True, "input_shape": (1, side, side, 3)}
        assert entries(max_pool2d(x, **options)) == [(0, 2, 8)]
        y = avg_pool2d(x, **options)
        assert entries(y) == [(0, 2, 3), (y.shape[0] - 1, y.shape[1] - 3, -1)]
        assert sorted(avg_pool2d_backward(y, x, **options).data) == [-0.25] * 4 + [0.75] * 4


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "divisor_override must be a nonzero", {"divisor_override": 0}),
        (TypeError, "divisor_override must be an integer", {"divisor_override": 1.5}),
        (TypeError, "count_include_pad must be True or False", {"count_include_pad": "yes"}),
        (TypeError, "channels_last must be True or False", {"channels_last": "NHWC"}),
        (ValueError, "wholly in the padding", {"padding": 2}),
        (ValueError, r"\(N, L, C\) or \(L, C\)", {"channels_last": True}),
    ],
)
def test_bad_options(error, message, options):
    with pytest.raises(error, match=f"avg_pool1d: .*{message}"):
        avg_pool1d(np.ones(4), 2, **options)


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_the_references_agree_with_pytorch(kind, rng):
    torch = pytest.importorskip("torch")
    x = rng.standard_normal((2, 7, 8, 3))
    for stride, padding, ceil_mode, counts in itertools.product((1, 2, 3), (0, 1), (False, True), (False, True)):
        options = {"kernel_size": (3, 2), "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
        options |= {"count_include_pad": counts} if kind == "avg" else {}
        leaf = torch.from_numpy(x).requires_grad_()
        y = getattr(torch.nn.functional, f"{kind}_pool2d")(leaf.movedim(3, 1), **options).movedim(1, 3)
        y.backward(y)
        y = y.detach().numpy()
        assert_close(getattr(reference, f"{kind}_pool")(2, x, **options, channels_last=True), y)
        assert_close(getattr(reference, f"{kind}_pool_backward")(2, y, x, **options, channels_last=True), leaf.grad)
