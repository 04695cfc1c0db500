"""Convolution's known answers, errors, and very large sparse inputs."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import sparsenn
from records.conv import draw_conv
from reference import conv as reference
from sparsenn import conv1d, conv2d, conv2d_backward
from sparsenn._planning.dispatch import ForcedRoute
from support import assert_canonical, assert_close, random_array, run, sparse, traced


def test_known_answers(path):
    y = run(
        conv2d,
        np.float32([[[1, 2, 3], [4, 5, 6]]]),
        np.ones((1, 1, 2, 2), int),
        padding="same",
        dilation=(1, 2),
        path=path,
    )
    assert y.tolist() == [[[7, 14, 7], [5, 10, 5]]]
    x, weight = sp.csr_array(([1], ([0], [5])), shape=(1, 16)), [[[[1, 2], [3, 4]]]]
    y = run(conv2d, x, weight, input_shape=(1, 1, 4, 4), out_format="csr", path=path)
    assert (y.nnz, y.toarray().tolist()) == (4, [[4, 3, 0, 2, 1, 0, 0, 0, 0]])
    assert run(conv2d, x, weight, [1], input_shape=(1, 1, 4, 4), out_format="csr", path=path).nnz == 9


@given(data=st.data(), axes=st.integers(1, 3))
def test_a_sparse_result_from_unfolded_entries(data, axes, rng):
    shapes, options = draw_conv(axes, data.draw)
    x, weight = (random_array(rng, shapes[name], 0.1) for name in ("x", "weight"))
    if "input_shape" not in options and x.ndim > 2:
        x, options["input_shape"] = x.reshape(len(x) if x.ndim == axes + 2 else 1, -1), x.shape
    y = getattr(sparsenn, f"conv{axes}d")(
        sparse(x), weight, **options, out_format="csr", path=ForcedRoute("conv/unfolded_entries")
    )
    assert_canonical(y)
    assert_close(y, reference.conv(axes, x, weight, **options))


def test_a_huge_sparse_signal():
    x = sp.csr_array(([1.0, 2.0], ([3, 479], [10, 7_199_999])), shape=(480, 7_200_000))
    options = {"weight": [[[1.0, 10.0]], [[0.0, 5.0]]], "input_shape": (480, 1, 7_200_000), "padding": "causal"}
    sparsenn.set_memory_limit(2**20)
    y = conv1d(x, **options, out_format="csr").tocoo()
    assert y.shape == (480, 14_400_000)
    assert [*zip(y.row, y.col, y.data, strict=True)] == [
        (3, 10, 10),
        (3, 11, 1),
        (3, 7_200_010, 5),
        (479, 7_199_999, 20),
        (479, 14_399_999, 10),
    ]
    sparsenn.set_memory_limit(8 * 2**30)
    with pytest.raises(MemoryError, match=r"conv1d: .*\(480, 14400000\).*out_format='csr'"):
        conv1d(x, **options)


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_workspace_is_far_smaller_than_the_input(channels_last, path, rng):
    x, weight = random_array(rng, (12, 96, 96, 96), 0.3, np.float32), np.ones((16, 96, 3, 3), np.float32)
    sparsenn.set_num_threads(2)
    y = conv2d(x, weight, channels_last=channels_last, path=path)
    conv2d_backward(y, x, weight, channels_last=channels_last, need_dx=False, path=path)

    def step():
        conv2d(x, weight, channels_last=channels_last, out=y, path=path)
        conv2d_backward(y, x, weight, channels_last=channels_last, need_dx=False, path=path)

    _, peak = traced(step)
    assert peak < x.nbytes / 6


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_input_reaches_only_its_own_windows(value, path, rng):
    x, weight = random_array(rng, (1, 9, 40, 20), 0.3, np.float32), 1 + rng.random((24, 20, 3, 5), np.float32)
    x[0, 4, 17, 3] = value
    y = run(conv2d, x, weight, padding=1, channels_last=True, path=path)
    assert_close(y, reference.conv(2, x.astype(float), weight.astype(float), padding=1, channels_last=True))


def test_a_nan_in_x_reaches_only_the_taps_that_read_it(path):
    x = np.zeros((2, 64, 100), np.float32)
    x[..., 0], x[..., 50] = np.nan, 1
    dweight = sparsenn.conv1d_backward(np.ones((2, 1, 98), int), x, np.ones((1, 64, 3), int), need_dx=False, path=path)[
        1
    ]
    np.testing.assert_array_equal(dweight[0], [[np.nan, 2, 2]] * 64)


@pytest.mark.parametrize(
    ("image", "kernel", "options"),
    [
        ((1, 1, 700), (1, 700), {}),
        ((1, 9, 9), (9, 9), {"stride": 3}),
        ((3, 16, 24), (8, 8), {"stride": 8}),
        ((2, 7, 31), (3, 5), {"stride": (2, 10), "dilation": (1, 2), "padding": (1, 0)}),
    ],
)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("is_dy_sparse", [False, True])
def test_the_gradient_of_wide_patches(image, kernel, options, channels_last, is_dy_sparse, path, rng):
    x, weight = random_array(rng, (2, *image), 1, np.float32), random_array(rng, (4, image[0], *kernel), 1, np.float32)
    x, options = np.moveaxis(x, 1, -1 if channels_last else 1), options | {"channels_last": channels_last}
    dy = random_array(rng, conv2d(x, weight, **options).shape, 0.5, np.float32)
    expected = reference.conv_backward(2, dy, x, weight, **options)[0]
    if is_dy_sparse:
        dy, x, options["input_shape"] = sparse(dy.reshape(2, -1)), x.reshape(2, -1), x.shape
    dx = run(conv2d_backward, dy, x, weight, **options, need_dweight=False, path=path)[0]
    assert_close(dx.reshape(expected.shape), expected)


def test_the_weights_gradient_has_the_weights_order(path):
    weight = np.ones((4, 2, 2, 3), np.float32).transpose(0, 3, 1, 2)
    dx, dweight, _ = conv2d_backward(np.ones((4, 2, 2), int), np.ones((3, 3, 3), int), weight, need_dx=False, path=path)
    assert (dx, dweight.strides, set(dweight.ravel())) == (None, weight.strides, {4})


@pytest.mark.parametrize(
    ("x", "weight", "options", "cause"),
    [
        ((1, 4, 5, 5), (6, 3, 3, 3), {}, "needs x to have 3 channels, got 4"),
        ((1, 5, 5, 3), (6, 3, 3, 3), {}, "pass channels_last=True"),
        ((1, 4, 5, 5), (5, 2, 3, 3), {"groups": 2}, "groups=2 must divide the weight's 5 output"),
        ((1, 4, 5, 5), (4, 4, 3, 3), {"groups": 0}, "groups must be at least 1"),
        ((1, 1, 2, 5), (1, 1, 3, 3), {}, "leave no window"),
        ((1, 1, 5, 5), (1, 1, 0, 3), {}, "kernel must be at least 1"),
        ((1, 1, 5, 5), (1, 9), {}, "pass weight_shape"),
        ((1, 1, 5, 5), (1, 9), {"weight_shape": (1, 1, 2, 3)}, "weight_shape"),
        ((1, 25), (1, 1, 3, 3), {}, "pass input_shape"),
        ((5, 5), (1, 1, 3, 3), {"input_shape": (1, 1, 5, 5)}, "a row for each sample"),
        ((1, 1, 5, 5), (1, 1, 3, 3), {"padding": "causal"}, "padding must be"),
        ((1, 1, 5, 5), (1, 1, 3, 3), {"stride": 0}, "stride must be at least 1"),
        ((1, 1, 5, 5), (2, 1, 3, 3), {"bias": [1.0]}, "bias must have the shape"),
    ],
)
def test_bad_geometry_names_its_cause(x, weight, options, cause):
    with pytest.raises(ValueError, match=f"^conv2d: .*{cause}"):
        conv2d(np.ones(x), np.ones(weight), **options)


def test_a_transposed_convolutions_known_answer(path):
    y = sparsenn.conv_transpose1d([[1, 2]], [[[1, 10, 100]]], None, 2, 1, 1, path=path)
    assert y.tolist() == [[10, 102, 20, 200]]
    assert sparsenn.conv_transpose1d([[1, 2]], [[[10]]], [5], 3, path=path).tolist() == [[15, 5, 5, 25]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": "same"}, "padding must be an integer"),
        ({"output_padding": 1}, "less than the stride or the dilation"),
        ({"padding": 2}, "leave nothing"),
        ({"groups": 3}, "divide the weight's 2 input channels"),
        ({"bias": np.ones(2)}, r"bias must have the shape of the result's channels, \(5,\)"),
    ],
)
def test_bad_transposed_convolutions(options, message):
    with pytest.raises(ValueError, match=message):
        sparsenn.conv_transpose1d(np.ones((2, 2)), np.ones((2, 5, 3)), **options)
