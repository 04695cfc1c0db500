"""Frozen layers, against the float64 references of their ops."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import sparsenn
from records.conv import draw_conv
from sparsenn._planning.dispatch import ForcedRoute, Quote
from support import DATA, assert_close, kernels_run, random_array, sparse
from table import OPS

REFERENCES = {op.name: op.reference for op in OPS}
ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "relu6": lambda y: np.clip(y, 0, 6),
    "gelu": lambda y: y * scipy.special.ndtr(y),
    "gelu_tanh": lambda y: y * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))) / 2,
    "silu": lambda y: y * scipy.special.expit(y),
}
KERNELS = {
    "engine/every_input": "gather_by_lists",
    "engine/live_inputs": "gather_by_lists",
    "product/skipping": "gather_by_panels",
    "conv/depthwise": "gather_depthwise",
    "conv/narrow_groups": "gather_narrow_groups",
    "conv/pruned": "gather_pruned",
    "conv/entries": "gather_entries",
}


def check_each_method(name, arrays, options, activation, store=np.asarray):
    """Returns the methods that ran. The residual is also the result's own array."""
    x, weight, bias = arrays["x"], arrays["weight"], arrays.get("bias")
    plain = REFERENCES[name](**{key: value.astype(float) for key, value in arrays.items()}, **options)
    residual = random_array(np.random.default_rng(2), plain.shape, 1, weight.dtype)
    given = {key: value for key, value in options.items() if key != "input_shape"}
    layer = sparsenn.freeze(getattr(sparsenn, name), weight, bias, activation=activation, **given)
    call = {"input_shape": options.get("input_shape")}
    assert_close(layer(store(x), **call), ACTIVATIONS[activation](plain))
    assert_close(
        pickle.loads(pickle.dumps(layer))(x, residual=residual, **call), ACTIVATIONS[activation](plain + residual)
    )

    if (
        0 in (*x.shape, *weight.shape)
        or layer._has_gaps
        or (store is sparse and (layer._weight.filters.storage or "transpose" in name))
    ):
        return set()
    methods = {name for path in ("dense", "sparse") for name in layer(store(x), **call, path=Quote(path)).methods}
    for method in methods:
        out = residual.copy()
        with kernels_run() as names:
            assert layer(store(x), residual=out, out=out, **call, path=ForcedRoute(method)) is out
        assert KERNELS[method] in names
        assert_close(out, ACTIVATIONS[activation](plain + residual))
    return methods


SIZES = st.sampled_from([0, 1, 2, 3, 5, 6, 7, 8, 15, 16, 17, 33, 48, 63, 64, 65, 97, 129, 257, 513])
densities, stores = st.sampled_from([0.05, 0.5, 1.0]), st.sampled_from([np.asarray, np.asfortranarray, sparse])
activations = st.sampled_from(list(ACTIVATIONS))


@pytest.mark.kernels
@given(
    sizes=st.tuples(SIZES, SIZES, SIZES), shares=st.tuples(densities, densities), activation=activations, store=stores
)
def test_linear(sizes, shares, activation, store, dtype, rng):
    rows, inputs, outputs = sizes
    shapes = {"x": (rows, inputs), "weight": (outputs, inputs), "bias": (outputs,)}
    arrays = {
        name: random_array(rng, shapes[name], share, dtype) for name, share in zip(shapes, (*shares, 1), strict=True)
    }
    check_each_method("linear", arrays, {}, activation, store)


@pytest.mark.kernels
@given(data=st.data(), axes=st.integers(1, 3), density=densities, activation=activations, store=stores)
@pytest.mark.parametrize("kind", ["conv", "conv_transpose"])
def test_convolution(kind, data, axes, density, activation, store, rng):
    shapes, options = draw_conv(axes, data.draw, kind != "conv")
    arrays = {name: random_array(rng, shape, density, np.float32) for name, shape in shapes.items()}
    check_each_method(f"{kind}{axes}d", arrays, options, activation, store)


@pytest.mark.kernels
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("images", "weight", "options", "share", "expected"),
    [
        ((3, 30, 29), (150, 70, 3, 3), {"padding": 1}, 1, {"engine/live_inputs", "product/skipping"}),
        ((2, 14, 14), (330, 600, 1, 1), {"stride": 2}, 1, {"engine/live_inputs", "engine/every_input"}),
        ((1, 9, 40), (40, 35, 2, 3), {"dilation": 2, "groups": 2}, 1, {"engine/live_inputs"}),
        ((2, 20, 21), (140, 1, 3, 3), {"padding": 1, "groups": 140}, 1, {"conv/depthwise"}),
        ((2, 20, 21), (96, 4, 3, 3), {"padding": 1, "groups": 24}, 1, set()),
        ((2, 20, 21), (150, 70, 3, 3), {"padding": "same"}, 0.1, {"conv/pruned"}),
    ],
)
def test_each_kernel_over_several_jobs(images, weight, options, share, expected, channels_last, rng, tiny_pieces):
    channels = weight[1] * options.get("groups", 1)
    x = random_array(rng, (*images, channels), 0.2, np.float32)
    arrays = {
        "x": x if channels_last else np.moveaxis(x, -1, 1).copy(),
        "weight": random_array(rng, weight, share, np.float32),
    }
    assert check_each_method("conv2d", arrays, options | {"channels_last": channels_last}, "relu") >= expected


def test_a_register_tile_skips_only_what_all_its_rows_lack():
    """An infinite weight shows which inputs were multiplied."""
    x, weight = np.zeros((12, 64), np.float32), np.ones((16, 64), np.float32)
    x[:, 0], x[7, 5], weight[:, 5] = 1, 2, np.inf
    y = sparsenn.freeze(sparsenn.linear, weight)(x, path=ForcedRoute("engine/live_inputs"))
    assert np.all(y[:4] == 1)
    assert np.all(y[7] == np.inf)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_stays_in_its_own_row(activation, path):
    x = np.eye(8, 40, dtype=np.float32)
    x[3, 20] = np.nan
    y = sparsenn.freeze(sparsenn.linear, np.ones((20, 40), np.float32), activation=activation)(x, path=path)
    assert np.array_equal(np.isnan(y), np.broadcast_to(np.arange(8)[:, None] == 3, y.shape))


@pytest.mark.parametrize("store", [np.array, sp.csr_array])
@pytest.mark.parametrize("share", [0.1, 1])
def test_it_is_a_snapshot(store, share, rng):
    x, weight, bias = rng.random((3, 20)), store(random_array(rng, (7, 20), share)), np.ones(7)
    layer, expected = sparsenn.freeze(sparsenn.linear, weight, bias), x @ weight.T + 1
    weight *= 2
    bias[:] = 0
    assert_close(copy.deepcopy(layer)(x), expected)
    assert_close(layer(x), expected)


@pytest.mark.parametrize(
    ("weight", "result"),
    [(np.float16,) * 2, (np.float32,) * 2, (np.float64,) * 2, (np.int8, np.float32), (">f4", "=f4")],
)
@pytest.mark.parametrize("values", [np.ones((2, 9)), np.eye(2, 9)])
def test_the_result_has_the_weights_type(weight, result, values):
    layer = pickle.loads(pickle.dumps(sparsenn.freeze(sparsenn.linear, values.astype(weight), 0.5)))
    for x in (np.ones((3, 9)), np.ones((3, 9), np.int16), [1] * 9, sp.csr_array(np.ones((3, 9))), np.ones((0, 9))):
        y = layer(x, residual=np.ones((*np.shape(x)[:-1], 2), int))
        assert y.dtype == result
        assert np.all(y == values.sum(1) + 1.5)


@pytest.mark.parametrize("shape", [(256, 256), (256, 256, 1, 1), (256, 64, 3, 3)])
def test_a_pruned_weight_is_held_compressed(shape, rng):
    weight = rng.random(shape, np.float32) * (rng.permutation(np.prod(shape)).reshape(shape) % 20 == 0)
    layer = sparsenn.freeze(sparsenn.linear if len(shape) == 2 else sparsenn.conv2d, weight)
    assert 0.05 * weight.nbytes < layer.nbytes <= 0.15 * weight.nbytes


def test_wide_sparse_rows_are_not_made_dense(rng):
    x, weight = sp.eye_array(3000, 20_000, format="csr", dtype=np.float32), rng.random((70, 20_000), np.float32)
    layer = sparsenn.freeze(sparsenn.linear, weight)
    sparsenn.set_memory_limit(1 << 22)
    with sparsenn.trace() as decisions:
        assert_close(layer(x), weight.T[:3000])
    assert [decision[:2] for decision in decisions] == [("linear", "sparse")]


def test_threads_share_a_layer_and_no_plan_keeps_its_weight(rng):
    weight, batches = rng.random((70, 50), np.float32), [rng.random((rows, 50), np.float32) for rows in range(1, 60)]
    layer = sparsenn.freeze(sparsenn.linear, weight)
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(batches, pool.map(layer, batches), strict=True):
            assert_close(y, x.astype(float) @ weight.T)
    held = weakref.ref(layer._weight.data)
    del layer
    gc.collect()
    assert held() is None


def test_stored_layers_load():
    """The file holds a linear layer, a pruned one and a convolution, as the first release with `freeze` saved them."""
    linear, pruned, convolution = pickle.loads((DATA / "frozen-layers.pickle").read_bytes())
    assert linear([[1, 2]]).tolist() == [[21.5, 0]]
    assert pruned(np.arange(9.0)).tolist() == [0, 3]
    assert convolution([[1.0], [2.0], [3.0]]).tolist() == [[1], [6], [6]]


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "words"),
    [
        ((sparsenn.relu, [[1.0]]), {}, TypeError, "op must be"),
        ((sparsenn.linear, [[1.0]]), {"activation": "tanh"}, ValueError, "activation must be .* got 'tanh'"),
        ((sparsenn.linear, [[1.0]]), {"activation": sparsenn.relu}, ValueError, "activation must be"),
        ((sparsenn.linear, [1.0]), {}, ValueError, r"weight must have shape \(out, in\)"),
        ((sparsenn.linear, [[1j]]), {}, TypeError, "weight must hold"),
        ((sparsenn.linear, [[1.0]], [1, 2]), {}, ValueError, "bias must have shape"),
        ((sparsenn.linear, [[1.0]]), {"stride": 2}, TypeError, "stride"),
        ((sparsenn.linear, [[1.0]]), {"path": "dense"}, TypeError, "path isn't frozen"),
        ((sparsenn.conv2d, [[[1.0]]]), {}, ValueError, "weight must have shape"),
        ((sparsenn.conv1d, [[[1.0]]], None, 0), {}, ValueError, "stride must be"),
        ((sparsenn.conv1d, [[[1.0]]]), {"groups": 2}, ValueError, "groups=2"),
    ],
)
def test_what_cannot_be_frozen(arguments, keywords, error, words):
    with pytest.raises(error, match=f"^freeze: .*{words}"):
        sparsenn.freeze(*arguments, **keywords)


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_bad_calls(store):
    layer, x = sparsenn.freeze(sparsenn.linear, np.eye(4)), np.ones((2, 4))
    for values, keywords, error, words in [
        (np.ones((2, 3)), {}, ValueError, r"x must have shape \(..., 4\)"),
        (x, {"residual": np.ones(4)}, ValueError, "residual must have the shape"),
        (x, {"residual": sp.csr_array(x)}, TypeError, "residual must be a dense"),
        (x, {"out": np.ones((2, 4), np.float32)}, ValueError, "out must have the result's dtype"),
        (x, {"residual": x[::-1], "out": x}, ValueError, "out overlaps"),
        (x, {"input_shape": (2, 4)}, TypeError, "input_shape is for convolutions"),
        (x, {"path": "fast"}, ValueError, "path must be"),
    ]:
        with pytest.raises(error, match=f"^frozen linear: .*{words}"):
            layer(store(values), **keywords)
    with pytest.raises(ValueError, match="out overlaps"):
        layer(x, residual=x, out=x)
    assert np.all(layer(x, residual=x) == 2)


def test_a_dask_array_is_pointed_to_map_blocks():
    x, layer = (
        pytest.importorskip("dask.array").ones((4, 3), chunks=(2, 3)),
        sparsenn.freeze(sparsenn.linear, np.eye(3)),
    )
    with pytest.raises(TypeError, match="map_blocks"):
        layer(x)
    assert np.all(x.map_blocks(layer, dtype=float).compute() == 1)


@pytest.mark.kernels
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("weight", "groups", "share", "expected"),
    [
        ((40, 130, 2, 2), 1, 1, "product/skipping"),
        ((40, 20, 4, 3), 2, 1, "engine/live_inputs"),
        ((40, 1, 4, 3), 40, 1, "conv/depthwise"),
        ((32, 4, 3, 3), 8, 1, "conv/narrow_groups"),
        ((40, 20, 4, 4), 1, 0.1, "conv/pruned"),
    ],
)
def test_each_kernel_of_a_transposed_layer(weight, groups, share, expected, channels_last, rng):
    x = random_array(rng, (2, 9, 10, weight[0]) if channels_last else (2, weight[0], 9, 10), 0.3, np.float32)
    arrays = {
        "x": x,
        "weight": random_array(rng, weight, share, np.float32),
        "bias": rng.standard_normal(weight[1] * groups),
    }
    options = {"stride": 2, "padding": 1, "output_padding": (1, 0), "groups": groups, "channels_last": channels_last}
    methods = check_each_method("conv_transpose2d", arrays, options, "relu")
    assert expected in methods or (expected == "conv/narrow_groups" and not channels_last)


@pytest.mark.kernels
@pytest.mark.parametrize("outputs", [128, 129, 420])
@pytest.mark.parametrize("path", [ForcedRoute("engine/every_input"), ForcedRoute("engine/live_inputs")])
def test_a_single_row_gets_the_bits_that_it_has_in_a_batch(outputs, path, rng):
    x = random_array(rng, (7, 601), 0.5, np.float32)
    weight = rng.standard_normal((outputs, 601), np.float32)
    layer = sparsenn.freeze(sparsenn.linear, weight)
    assert_close(layer(x[:1], path=path), x[:1].astype(float) @ weight.T)
    np.testing.assert_array_equal(layer(x[:1], path=path), layer(x, path=path)[:1])
