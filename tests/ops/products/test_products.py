"""Every kernel of linear and convolution, forced in turn, at degenerate sizes and at its tiles' edges."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import sparsenn
from records.conv import draw_conv
from sparsenn._planning.dispatch import ForcedRoute
from sparsenn._tools.estimates import quote
from support import assert_close, dense, kernels_run, parts, random_array, sparse
from table import OPS, widened

pytestmark = pytest.mark.kernels
RECORDS = {op.name: op for op in OPS}
KERNELS = {  # any one of these shows that a method ran
    "engine/every_input": {"gather_by_lists"},
    "engine/live_inputs": {"gather_by_lists"},
    "engine/spread": {"gather_by_panels"},
    "conv_backward/outer_products": {"weigh_by_panels"},
    "product/tiles": {"weigh_by_panels"},
    "product/skipping": {"gather_by_panels", "weigh_by_panels"},
    "product/few_row_sums": {"few_rows_by_sums"},
    "product/few_row_skips": {"few_rows_by_sums"},
    "product/few_row_dots": {"few_rows_by_dots"},
    "product/entry_rows": {"product_by_rows"},
    "product/entry_columns": {"product_by_columns"},
    "product/entry_panels": {"product_by_panels"},
    "product/entry_scatter": {"scatter_rows"},
    "product/both_entries": {"product_of_csrs"},
    "sampled/dots": {"sample_dense_dense"},
    "sampled/lists": {"sample_csr_dense", "sample_dense_csr", "sample_csr_csr"},
    "conv/depthwise": {"gather_depthwise"},
    "conv/narrow_groups": {"gather_narrow_groups"},
    "conv/pruned": {"gather_pruned"},
    "conv/entries": {"gather_entries"},
    "conv_backward/depthwise": {"weigh_depthwise"},
    "conv_backward/pruned": {"weigh_pruned"},
    "conv_backward/entries": {"weigh_entries"},
}


def methods_of(op, arguments):
    return {name for path in ("dense", "sparse") for name in quote(op, **arguments, path=path).methods}


def check_each_method(op, arguments, expected, bounds, tolerance):
    """Each result is held to the sum of the sizes of its own terms. Returns the methods that ran."""
    methods = methods_of(op, arguments)
    for method in methods:
        with kernels_run() as names:
            results = parts(op(**arguments, path=ForcedRoute(method)))
        is_trivial = any(0 in getattr(value, "shape", ()) for value in arguments.values())
        assert is_trivial or method not in KERNELS or names & KERNELS[method], (method, names)
        for result, wanted, bound in zip(results, parts(expected), parts(bounds), strict=True):
            assert result.shape == wanted.shape
            assert np.all(np.abs(dense(result) - wanted) <= tolerance * bound), method
    return methods


def check_layer(record, arrays, stores, options, dy_density=0.5, tolerance=None):
    dtype, wide = arrays["x"].dtype, widened(arrays)
    tolerance, sizes = tolerance or 20 * np.finfo(dtype).eps, {name: np.abs(x) for name, x in wide.items()}
    stored = {name: stores.get(name, np.asarray)(x) for name, x in arrays.items()}
    y = record.reference(**wide, **options)
    methods = check_each_method(record.forward, stored | options, y, record.reference(**sizes, **options), tolerance)

    dy = (
        random_array(np.random.default_rng(1), y.shape, dy_density, dtype)
        if dy_density
        else np.full(y.shape, 0.3, dtype)
    )
    dx, dweight, dbias = record.reference_backward(dy.astype(float), **wide, **options)
    expected = dx, dweight * (wide["weight"] != 0) if sp.issparse(stored["weight"]) else dweight, dbias
    saved = {"dy": stores.get("dy", np.asarray)(dy), "x": stored["x"], "weight": stored["weight"]}
    bounds = record.reference_backward(np.abs(dy.astype(float)), **sizes, **options)
    return methods | check_each_method(record.backward, saved | options, expected, bounds, tolerance)


def spaced(x):
    """Every other element of a larger array, backwards."""
    return np.repeat(x[..., ::-1], 2, axis=-1)[..., ::-2]


def inner_first(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


def by_columns(x):
    return sp.csc_array(x) if x.ndim == 2 else sparse(x)


STORES = st.fixed_dictionaries(
    {
        name: st.sampled_from([np.asarray, np.asarray, np.asfortranarray, inner_first, spaced, sparse, by_columns])
        for name in ("dy", "x", "weight")
    }
)
SIZES = st.sampled_from([0, 1, 2, 3, 6, 7, 8, 9, 15, 16, 17, 24, 25, 33, 48, 49, 63, 64, 65, 97, 128, 129, 161, 257])
densities = st.sampled_from([0.03, 0.5, 1.0])


@given(
    rows=SIZES,
    inputs=SIZES,
    outputs=SIZES,
    stores=STORES,
    density=densities,
    bias=st.sampled_from([None, (), (1,), "each"]),
)
def test_each_method_of_linear(rows, inputs, outputs, stores, density, bias, dtype, rng):
    shapes = {"x": (rows, inputs), "weight": (outputs, inputs)} | (
        {} if bias is None else {"bias": (outputs,) if bias == "each" else bias}
    )
    arrays = {name: random_array(rng, shape, 1 if name == "bias" else density, dtype) for name, shape in shapes.items()}
    check_layer(RECORDS["linear"], arrays, stores, {})


@given(data=st.data(), axes=st.integers(1, 3), stores=STORES, density=densities)
def test_each_method_of_convolution(data, axes, stores, density, dtype, rng):
    shapes, options = draw_conv(axes, data.draw)
    arrays = {name: random_array(rng, shape, density, dtype) for name, shape in shapes.items()}
    check_layer(RECORDS[f"conv{axes}d"], arrays, stores, options)


@pytest.mark.parametrize("sizes", [(1100, 70, 900), (2, 3000, 600), (40, 9000, 30), (700, 600, 1), (5, 300, 5)])
@pytest.mark.slow
def test_every_linear_kernel_over_several_jobs(sizes, rng, tiny_pieces):
    rows, inputs, outputs = sizes
    shapes, methods = {"x": (rows, inputs), "weight": (outputs, inputs), "bias": (outputs,)}, set()
    arrays = {name: random_array(rng, shape, 0.1, np.float32) for name, shape in shapes.items()}
    for stores in [
        {},
        {"weight": np.asfortranarray},
        {"x": sparse},
        {"weight": sparse},
        {"x": sparse, "weight": sparse},
    ]:
        methods |= check_layer(RECORDS["linear"], arrays, stores, {})
    everything = {
        name
        for name in KERNELS
        if not name.startswith(("conv", "engine/spread")) and (rows <= 32 or "few_row" not in name)
    }
    assert methods >= everything - (set() if inputs == 9000 else {"product/tiles"})  # which is for deep products


@pytest.mark.parametrize("density", [0.1, 0.6])
@pytest.mark.parametrize("outputs", [20, 64, 130, 192])
@pytest.mark.parametrize("rows", [1, 2, 3, 271])
def test_skipping_row_by_row_and_in_pairs(rows, outputs, density, rng, tiny_pieces):
    """An odd row has no partner, wherever the threads' jobs start. A NaN stays in its own row."""
    x, weight = random_array(rng, (rows, 200), density, np.float32), random_array(rng, (outputs, 200), 1, np.float32)
    x[1:2, 5] = np.nan
    results = []
    for threads in (1, 5):
        sparsenn.set_num_threads(threads)
        results.append(sparsenn.linear(x, weight, path=ForcedRoute("product/skipping")))
    assert_close(results[0], x.astype(float) @ weight.T.astype(float))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((5, 64, 1), (41, 64, 5), {"stride": 2, "padding": 2}),
        ((32, 64, 15, 15), (32, 64, 3, 3), {}),
        ((9, 5, 21, 23), (7, 5, 3, 7), {"padding": 1}),
    ],
)
def test_spare_rows_of_spread_taps_stay_in_the_workspace(x, weight, options, rng, tiny_pieces):
    """Past it lies the next thread's. Only a run with bounds checks sees that every time."""
    arrays = {"x": random_array(rng, x, 0.5, np.float32), "weight": random_array(rng, weight, 1, np.float32)}
    methods = check_layer(RECORDS[f"conv{len(x) - 2}d"], arrays, {}, options)
    assert "product/skipping" in methods
    assert weight[0] > 8 or methods >= {"engine/spread", "conv_backward/outer_products"}


@pytest.mark.parametrize("bias", [(), (700,)])
def test_a_large_product_may_be_left_to_blas(bias, rng):
    shapes = {"x": (600, 640), "weight": (700, 640), "bias": bias}
    arrays = {name: random_array(rng, shape, 1, np.float32) for name, shape in shapes.items()}
    with kernels_run() as names:
        y = sparsenn.linear(**arrays, path=ForcedRoute("product/blas"))
    assert names <= {"sample_nonzeros"}
    assert_close(y, RECORDS["linear"].reference(**widened(arrays)))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("batch", "spatial", "weight", "options"),
    [
        (3, (30, 29), (150, 70, 3, 3), {"padding": 1}),
        (2, (9, 150), (40, 33, 3, 5), {"padding": (1, 2)}),
        (23, (7, 7), (300, 40, 3, 3), {"padding": 1, "stride": 2}),
        (2, (40, 41), (20, 3, 7, 7), {"padding": 3, "stride": 2}),
        (3, (28, 28), (140, 1, 3, 3), {"padding": 1, "groups": 140}),
        (2, (5, 45), (35, 1, 2, 4), {"padding": (2, 5), "stride": (1, 2), "dilation": (3, 2), "groups": 35}),
        (2, (9, 19), (86, 2, 3, 3), {"padding": 1, "groups": 43}),
        (2, (9, 19), (104, 8, 2, 3), {"padding": 2, "stride": 2, "groups": 13}),
        (3, (20, 20), (70, 200, 1, 1), {}),
        (2, (2500,), (30, 25, 7), {"padding": "causal", "dilation": 300}),
        (1, (12, 11, 10), (24, 9, 3, 3, 3), {"padding": 1, "groups": 2}),
        (2, (4, 4), (20, 3, 4, 4), {}),
        (0, (5, 5), (4, 3, 3, 3), {}),
        (2, (5, 5), (0, 3, 3, 3), {}),
        (2, (5, 5), (4, 0, 3, 3), {}),
        (2, (1,), (4, 3, 2), {"padding": 5, "dilation": 9, "stride": 3}),
    ],
)
@pytest.mark.slow
def test_every_convolution_kernel_over_several_tiles(batch, spatial, weight, options, channels_last, rng, tiny_pieces):
    channels, record = weight[1] * options.get("groups", 1), RECORDS[f"conv{len(spatial)}d"]
    shapes = {
        "x": (batch, *spatial, channels) if channels_last else (batch, channels, *spatial),
        "weight": weight,
        "bias": weight[:1],
    }
    arrays, methods = {name: random_array(rng, shape, 0.2, np.float32) for name, shape in shapes.items()}, set()
    for stores in [{}, {"x": sparse, "dy": sparse, "weight": sparse}]:
        methods |= check_layer(record, arrays, stores, options | {"channels_last": channels_last})
    everything = {name for name in KERNELS if name.startswith("conv") and (weight[1] == 1 or "depthwise" not in name)}
    is_narrow = channels_last and weight[0] == channels > weight[1] and weight[1] in (1, 2)
    everything -= {"conv_backward/outer_products"} | (set() if is_narrow else {"conv/narrow_groups"})
    assert (
        methods >= everything | {"engine/every_input", "engine/live_inputs", "product/skipping"}
        or 0 in (batch, *weight)
        or spatial == (1,)
    )


@pytest.mark.parametrize(
    "stores", [{}, {"x": sparse}, {"weight": sparse}, {"x": sparse, "weight": sparse, "dy": sparse}]
)
@pytest.mark.parametrize(
    ("name", "x", "weight"),
    [("linear", (100_000, 3), (2, 3)), ("linear", (2, 100_000), (3, 100_000)), ("conv1d", (50, 2, 2000), (2, 2, 2))],
)
def test_long_sums_of_equal_terms_drift_little(name, x, weight, stores):
    arrays = {"x": np.full(x, 0.1, np.float32), "weight": np.full(weight, 0.7, np.float32)}
    check_layer(RECORDS[name], arrays, stores, {}, dy_density=None, tolerance=5e-5)


@pytest.mark.parametrize("shape", [(1_000_000, 1), (1_000_000, 17)])
def test_the_bias_gradient_of_a_million_rows(shape):
    dy = np.full(shape, 1e-6, np.float32)
    dbias = sparsenn.linear_backward(dy, dy[:, :1], dy[:1].T, need_dx=False, need_dweight=False)[2]
    np.testing.assert_allclose(dbias, 1, rtol=1e-5)
    dbias = sparsenn.conv1d_backward(dy.T, dy.T[:1], dy[0, :, None, None], need_dx=False, need_dweight=False)[2]
    np.testing.assert_allclose(dbias, 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "shapes"), [("linear", [(40, 300), (70, 300), 70]), ("conv1d", [(3, 20, 50), (24, 20, 3), 24])]
)
@pytest.mark.parametrize("converted", ["x", "weight"])
def test_a_sample_that_misses_the_nonzeros_costs_only_time(name, shapes, converted, monkeypatch, rng):
    monkeypatch.setattr("sparsenn._planning.plan.estimate_nonzeros", lambda x: 1)
    arrays = dict(
        zip(("x", "weight", "bias"), [random_array(rng, shape, 1, np.float32) for shape in shapes], strict=True)
    )
    stores = {converted: lambda x: x.astype(x.dtype.newbyteorder())}
    assert {"product/entry_panels", "conv/pruned"} & check_layer(RECORDS[name], arrays, stores, {})
