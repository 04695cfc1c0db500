"""The error of each elementary function, and the half-precision loads and stores."""

import functools

import numpy as np
import pytest
import scipy.special

from sparsenn_kernels.lang import floats, math
from sparsenn_kernels.lang.memory import lanes_of, load_first, store_first
from sparsenn_kernels.runtime.kernel import kernel

pytestmark = pytest.mark.kernels


@kernel
def _apply_all(x, y, count):
    for at in range(0, count, lanes_of(x)):
        values, left = load_first(x + at, count - at), count - at
        store_first(y + at, -values, left)
        store_first(y + (at + count), abs(values), left)
        store_first(y + (at + 2 * count), math.sqrt(values), left)
        store_first(y + (at + 3 * count), math.log(values), left)
        store_first(y + (at + 4 * count), math.tanh(values), left)
        store_first(y + (at + 5 * count), math.erf(values), left)
        store_first(y + (at + 6 * count), math.exp(values), left)
        store_first(y + (at + 7 * count), math.decay(values), left)
        store_first(y + (at + 8 * count), math.scaled_erfc(values), left)


# In the kernel's order: the exact function, and the most units in the last place that ours may differ by.
# In float64 that includes the error of the reference itself.
FUNCTIONS = {
    "negative": (np.negative, 0),
    "absolute": (np.abs, 0),
    "sqrt": (np.sqrt, 0.5),
    "log": (np.log, 2),
    "tanh": (np.tanh, 4),
    "erf": (scipy.special.erf, 3),
    "exp": (np.exp, 2),
    "decay": (np.exp, 2),
    "scaled_erfc": (scipy.special.erfcx, 5),
}


@functools.cache
def _results(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    any_bits = rng.integers(0, 256, 100_000 * info.bits // 8, np.uint8).view(dtype)
    spans = [rng.uniform(-reach, reach, 50_000) for reach in (0.5, 2, 7, 30, 1.1 * -np.log(info.smallest_subnormal))]
    edges = np.array([0, 1, np.inf, np.nan, info.max, info.smallest_normal, info.smallest_subnormal], dtype)
    x = np.concatenate([any_bits[~np.isnan(any_bits)], *spans, edges, -edges], dtype=dtype)
    y = np.empty((len(FUNCTIONS), len(x)), dtype)
    _apply_all(x, y, len(x))
    return x, dict(zip(FUNCTIONS, y, strict=True))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_error_over_the_whole_range(name, dtype):
    (x, results), (function, most_units) = _results(dtype), FUNCTIONS[name]
    domain = {
        "decay": (x <= 0) & (x > np.log(np.finfo(dtype).smallest_normal)),
        "scaled_erfc": (x >= 0) & (x <= math.erfc_reach(x)),
    }.get(name, True) | np.isnan(x)
    with np.errstate(all="ignore"):
        exact = function(x[domain].astype(np.float64))
        rounded = exact.astype(dtype)
    actual, is_finite = results[name][domain], np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~is_finite], rounded[~is_finite])
    np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))
    unit = np.spacing(np.minimum(np.abs(rounded[is_finite]), np.nextafter(np.finfo(dtype).max, dtype(0))))
    if name == "scaled_erfc" and dtype == np.float64:
        most_units += 4  # SciPy's own
    assert (np.abs(actual[is_finite] - exact[is_finite]) / unit).max() <= most_units


def test_decay_ends_in_zero(dtype):
    x, results = _results(dtype)
    assert np.all(results["decay"][x < np.log(np.finfo(dtype).smallest_normal) - 1] == 0)


@kernel
def _convert(source, target, count):
    lanes = floats.float_lanes(source)
    for at in range(0, count - lanes, lanes):
        floats.store_floats(target + at, floats.load_floats(source + at))
    last = (count - 1) & -lanes
    floats.store_first_floats(target + last, floats.load_first_floats(source + last, count - last), count - last)
    target[1] = floats.narrowed(target, floats.widened(source[1]))


@pytest.fixture(params=["float16", "bfloat16"])
def half(request):
    """A type, and the integers that stand for it in a kernel."""
    if request.param == "float16":
        return np.float16, floats.FLOAT16_BITS
    return pytest.importorskip("ml_dtypes").bfloat16, floats.BFLOAT16_BITS


def _assert_identical(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    assert np.all((np.signbit(actual) == np.signbit(expected)) | np.isnan(expected))


def test_every_half_widens_exactly(half):
    bits = np.arange(2**16 + 3).astype(half[1])
    _convert(bits, wide := np.empty(len(bits), np.float32), len(bits))
    _assert_identical(wide, bits.view(half[0]).astype(np.float32))


def test_narrowing_rounds_to_the_nearest_even(half):
    # Every leading part of a float32, then a tie of either type, and the numbers beside that.
    leading = np.arange(2**20, dtype=np.uint32) << 12
    wide = np.concatenate([leading, leading + 1, leading[1:] - 1]).view(np.float32)
    _convert(wide, bits := np.empty(len(wide), half[1]), len(wide))
    with np.errstate(all="ignore"):
        _assert_identical(bits.view(half[0]).astype(np.float32), wide.astype(half[0]).astype(np.float32))
