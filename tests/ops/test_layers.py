"""Each kernel of the elementwise and row drivers, at degenerate sizes and at the edges of its vectors and runs."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from reference import elementwise, layers, softmax
from sparsenn._ops.drivers import along
from sparsenn_kernels.softmax import short_rows
from support import TOLERANCE, assert_canonical, assert_same, dense, kernels_run, parts, random_array

pytestmark = pytest.mark.kernels
LENGTHS = [
    1,
    2,
    3,
    4,
    5,
    7,
    8,
    9,
    15,
    16,
    17,
    31,
    32,
    33,
    48,
    49,
    63,
    64,
    65,
    127,
    128,
    129,
    255,
    256,
    257,
    1023,
    1025,
    2100,
]
# (outer, length, inner) for each of the row driver's kernels
SHAPES = {
    "rows": [(outer, length, 1) for outer in (1, 2, 17) for length in LENGTHS[4:]],
    "strips": [*itertools.product((1, 2), (1, 2, 15), (5, 7, 8, 9, 15, 16, 17, 33)), (3, 33, 5), (1, 70, 7)],
    "bundles": [*itertools.product((1, 2, 7, 8, 9, 15, 16, 17), (1, 2, 4), (1, 2, 3, 4)), (3, 33, 2), (9, 70, 3)],
    "segments": [(outer, length, 1) for outer in (1, 2, 9) for length in (401, 499, 500, 501)],
}


@pytest.fixture(params=SHAPES)
def method(request, monkeypatch):
    if request.param == "segments":
        monkeypatch.setattr(along, "LONGEST_ROW", 400)
    sparsenn.set_memory_limit(None)  # forgets the plans
    yield request.param
    sparsenn.set_memory_limit(None)


def check(kernel, op, reference, *arrays, floor=0.0, given=None, **options):
    """The kernel runs, and each result is right on the scale of its own largest value, or of `floor`."""
    with kernels_run() as ran:
        results = parts(op(*(given or arrays), **options))
    assert kernel in ran
    options.pop("path", None)
    wide = [dense(x).astype(np.float64) if np.ndim(x) or sp.issparse(x) else x for x in arrays]
    for result, expected in zip(results, parts(reference(*wide, **options)), strict=True):
        assert (result.shape, result.dtype) == (expected.shape, arrays[0].dtype)
        scale = max(np.abs(expected).max(initial=0), floor)
        np.testing.assert_allclose(dense(result), expected, rtol=0, atol=TOLERANCE[result.dtype] / 4 * scale)
    return results[0]


ELEMENTWISE = [
    ("relu", "relu_dense", "relu_csr", elementwise, {}),
    ("gelu", "gelu", "gelu", layers, {}),
    ("gelu", "gelu_tanh", "gelu_tanh", layers, {"approximate": "tanh"}),
    ("silu", "silu", "silu", layers, {}),
]


@pytest.mark.parametrize(("name", "by_cells", "by_entries", "module", "options"), ELEMENTWISE)
def test_elementwise_kernels(name, by_cells, by_entries, module, options, path, dtype, rng):
    kernel, store = (by_cells, np.asarray) if path == "dense" else (by_entries, sp.csr_array)
    for shape in itertools.product((1, 2), LENGTHS):
        dy, x = (store(random_array(rng, shape, 0.7, dtype) * 2) for _ in range(2))
        for suffix, direction, arrays in [("", "forward", [x]), ("_backward", "backward", [dy, x])]:
            op, reference = getattr(sparsenn, name + suffix), getattr(module, name + suffix)
            result = check(f"{kernel}_{direction}", op, reference, *arrays, floor=suffix != "", path=path, **options)
            if path == "sparse":
                assert_canonical(result)


def test_dropout_kernels(path, dtype, rng):
    kernel = "dropout_dense_forward" if path == "dense" else "dropout_csr_forward"
    for shape in itertools.product((1, 2), LENGTHS):
        x = random_array(rng, shape, 0.7, dtype)
        check(kernel, sparsenn.dropout, elementwise.dropout, x, p=0.3, seed=4, offset=9, path=path)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("method", ["rows", "bundles", "segments"], indirect=True)
def test_norm_kernels(name, method, dtype, rng):
    for outer, length, inner in SHAPES[method]:
        if inner > 1:
            continue
        dy, x, weight = (random_array(rng, shape, 1, dtype) for shape in [(outer, length)] * 2 + [length])
        for suffix, direction, arrays in [("", "forward", [x]), ("_backward", "backward", [dy, x])]:
            op, reference = getattr(sparsenn, name + suffix), getattr(layers, name + suffix)
            options = {"normalized_shape": length, "weight": weight, "eps": 0.1}
            used = "rows" if suffix and method == "bundles" else method  # rows add to `dweight` one at a time
            check(f"{name}_{direction}_{used}", op, reference, *arrays, floor=1, **options)


def test_rms_norm_follows_the_entries(dtype, rng):
    for shape, axes in [
        *[((3, length), 1) for length in LENGTHS],
        ((4, 5), 2),
        ((9,), 1),
        ((3, 4, 5), 1),
        ((3, 4, 5), 2),
    ]:
        x, weight = random_array(rng, shape, 0.5, dtype), random_array(rng, shape[-axes:], 0.8, dtype)
        options = {"normalized_shape": shape[-axes:], "weight": weight, "eps": 1e-6, "path": "sparse"}
        y = check("rms_norm_csr_forward", sparsenn.rms_norm, layers.rms_norm, sp.coo_array(x), **options)
        assert_canonical(y)


def test_log_softmax_kernels(method, dtype, rng):
    for shape in SHAPES[method]:
        dy, x = (random_array(rng, shape, 1, dtype) for _ in range(2))
        y = check(f"log_softmax_forward_{method}", sparsenn.log_softmax, layers.log_softmax, x, floor=1, axis=1)
        backward = sparsenn.log_softmax_backward, layers.log_softmax_backward
        check(f"log_softmax_backward_{method}", *backward, dy, x, given=(dy, y), floor=1, axis=1)


def check_softmax(forward, backward, shape, dtype, rng, path="dense"):
    """Each weight is checked against itself, and each gradient against its weight."""
    dy, x = (random_array(rng, shape, 0.8, dtype) * 3 for _ in range(2))
    with kernels_run() as ran:
        y = sparsenn.softmax(x, 1, path=path)
        dx = sparsenn.softmax_backward(dy, y, 1, path=path)
    assert {forward, backward} <= ran
    tolerance, y_wide = TOLERANCE[np.dtype(dtype)] / 4, y.astype(float)
    np.testing.assert_allclose(y, softmax.softmax(x.astype(float), 1), rtol=tolerance)
    assert np.all(
        np.abs(dx - softmax.softmax_gradient(dy.astype(float), y_wide, 1)) <= tolerance * y_wide * abs(dy).max()
    )


def test_softmax_kernels(method, dtype, rng):
    forward = "softmax_dense_forward" if method == "rows" else f"softmax_forward_{method}"
    for shape in SHAPES[method]:
        is_short = method == "rows" and shape[1] <= short_rows.LONGEST
        check_softmax(
            forward, "softmax_short_backward" if is_short else f"softmax_backward_{method}", shape, dtype, rng
        )


def test_softmax_kernels_for_wide_strips_and_entries(dtype, rng):
    for shape in [(2, 1, 513), (1, 2, 1024), (2, 2, 1025), (1, 65, 513), (2, 129, 31), (1, 300, 2), (2, 257, 3)]:
        check_softmax("softmax_inner_forward", "softmax_inner_backward", shape, dtype, rng)
    for shape in itertools.product((1, 2), LENGTHS):
        check_softmax("softmax_csr_spread", "softmax_csr_backward", shape, dtype, rng, "sparse")
        check_softmax("softmax_csr_forward", "softmax_csr_backward", (*shape, 2), dtype, rng, "sparse")


@pytest.mark.parametrize("kind", ["cross_entropy", "smoothed_cross_entropy", "soft_cross_entropy"])
def test_cross_entropy_kernels(kind, method, dtype, rng):
    if dtype == np.float64 and method != "rows":
        pytest.skip("the other tests cover these loops in float64")
    for (outer, length, inner), reduction in zip(
        SHAPES[method], itertools.cycle(["none", "mean", "sum"]), strict=False
    ):
        x, target = random_array(rng, (outer, length, inner), 1, dtype), rng.integers(0, length, (outer, inner))
        target.reshape(-1)[1::3] = -100
        options = {
            "target": rng.random(x.shape).astype(dtype) if kind.startswith("soft") else target,
            "weight": rng.random(length).astype(dtype) + dtype(0.5),
            "reduction": reduction,
            "label_smoothing": 0.0 if kind == "cross_entropy" else 0.2,
        }
        loss = check(f"{kind}_forward_{method}", sparsenn.cross_entropy, layers.cross_entropy, x, floor=1, **options)
        dy, backward = random_array(rng, loss.shape, 1, dtype), sparsenn.cross_entropy_backward
        floor = abs(dy).max() / (outer * inner)
        check(f"{kind}_backward_{method}", backward, layers.cross_entropy_backward, dy, x, floor=floor, **options)


def _steps(x):
    """A forward and a backward call of each op that takes `x` (rows, columns)."""
    target, length = np.arange(x.shape[0]) % max(x.shape[1], 1), x.shape[1]
    calls = [(op, {}) for op in (sparsenn.relu, sparsenn.gelu, sparsenn.silu, sparsenn.softmax, sparsenn.log_softmax)]
    calls += [(op, {"normalized_shape": length}) for op in (sparsenn.layer_norm, sparsenn.rms_norm)]
    calls += [(sparsenn.dropout, {"seed": 1}), (sparsenn.cross_entropy, {"target": target, "ignore_index": 0})]
    return calls if length else calls[:-1]


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0)])
def test_empty_arrays(shape, path):
    x = np.ones(shape, np.float32)
    for op, options in _steps(x):
        y, backward = sparsenn.vjp(op, x, **options, path=path)
        dx, *others = parts(backward(np.ones_like(y)))
        assert dx.shape == shape
        assert y.shape == shape or np.isnan(y)  # the mean of no losses
        assert all(np.array_equal(other, np.zeros(shape[1])) for other in others)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_precision_is_float32_rounded_once(half, rng):
    half = np.float16 if half == "float16" else pytest.importorskip("ml_dtypes").bfloat16
    x, dy = (rng.standard_normal((5, 531)).astype(half) for _ in range(2))
    for op, options in _steps(x):
        y, backward = sparsenn.vjp(op, x, **options, path="dense")
        wide_y, wide_backward = sparsenn.vjp(op, x.astype(np.float32), **options, path="dense")
        slope = dy if y.ndim else half(1)
        saved = {"y": y.astype(np.float32)} if "softmax" in op.__name__ else {}
        expected = (wide_y, *parts(wide_backward(slope.astype(np.float32), **saved)))
        for actual, wide in zip((y, *parts(backward(slope))), expected, strict=True):
            assert actual.dtype == half
            unit = np.spacing(np.abs(wide).astype(half)).astype(np.float32)
            assert np.all(np.abs(actual.astype(np.float32) - wide) <= 0.51 * unit), op.__name__


def test_threads_and_blocks_change_nothing(rng, request):
    x, dy = (random_array(rng, (150, 67), 0.5, np.float32) for _ in range(2))

    def results(store):
        for op, options in _steps(x):
            y, backward = sparsenn.vjp(op, store(x), **options, path="dense")
            yield from (y, *parts(backward(store(dy) if y.ndim else 1.0)))

    sparsenn.set_num_threads(1)
    expected = tuple(results(np.asarray))
    request.getfixturevalue("tiny_pieces")
    for store in (np.asarray, np.asfortranarray, sp.csr_array):
        assert_same(tuple(results(store)), expected)
