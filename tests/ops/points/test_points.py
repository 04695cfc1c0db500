"""Neighbour maps, and convolution over them. `test_ops` compares it with the dense convolution."""

import itertools
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from records.points import draw_sites
from reference.points import Layer
from sparsenn import neighbor_map, sparse_conv, sparse_conv_backward
from sparsenn._planning.dispatch import ForcedRoute
from support import DATA, assert_close, assert_same, kernels_run, random_array, traced

pytestmark = pytest.mark.kernels
K, LOWEST, HIGHEST = np.array([[[1.0, 10.0, 100.0]]]), -(2**31), 2**31 - 1


def on_line(*sites):
    return [[0, site] for site in sites]


def values(neighbors, x, weight=K):
    return sparse_conv(np.reshape(x, (-1, 1)), weight, neighbors=neighbors).ravel().tolist()


def test_known_answers():
    assert values(neighbor_map(on_line(2, 0, 1, 5), 3, submanifold=True), [3, 1, 2, 4]) == [32, 210, 321, 40]
    assert values(neighbor_map(on_line(-2, -1, 0), 3, submanifold=True), [1, 2, 3]) == [210, 321, 32]
    assert values(neighbor_map(on_line(0, 1), 2, padding=1, spatial_shape=[2]), [1, 2], K[..., :2]) == [10, 21, 2]
    down = neighbor_map(on_line(7, 2, 1), 3, 2, spatial_shape=[8])
    assert (down.coordinates.tolist(), down.spatial_shape, values(down, [5, 1, 2])) == (on_line(0, 1), (3,), [120, 1])
    up = down.transposed()
    assert (up.coordinates.tolist(), up.spatial_shape) == (on_line(7, 2, 1), (8,))
    assert values(up, [120, 1], np.array([[[1.0, 2.0, 3.0]]])) == [0, 361, 240]


@pytest.mark.parametrize("coordinates", [np.empty((0, 2), int), on_line(7)])
def test_no_output_rows(coordinates):
    neighbors, x = neighbor_map(coordinates, 3, 2, spatial_shape=[8]), np.ones((len(coordinates), 1))
    assert neighbors.coordinates.shape == (0, 2)
    assert sparse_conv(x, K, neighbors=neighbors).shape == (0, 1)
    assert_same(sparse_conv_backward(np.ones((0, 1)), x, K, neighbors=neighbors), (0 * x, 0 * K, np.zeros(1)))
    assert_same(sparse_conv(np.ones((0, 1)), K, [5.0], neighbors=neighbors.transposed()), 5 * x)


@pytest.mark.parametrize(("inputs", "outputs"), [(0, 2), (2, 0)])
def test_no_channels(inputs, outputs, path):
    options = {"neighbors": neighbor_map(on_line(0, 1, 5), 3, submanifold=True), "path": path}
    x, weight, dy = np.ones((3, inputs)), np.ones((outputs, inputs, 3)), np.ones((3, outputs))
    assert_same(sparse_conv(x, weight, np.full(outputs, 5.0), **options), 5 * dy)
    assert_same(sparse_conv_backward(dy, x, weight, **options), (0 * x, weight, dy.sum(0)))


@given(data=st.data())
def test_the_sites_and_the_way_back(data):
    coordinates, options = draw_sites(data.draw)
    neighbors, layer, rng = (
        neighbor_map(coordinates, **options),
        Layer(coordinates, **options),
        np.random.default_rng(0),
    )
    assert_same(neighbors.coordinates, layer.outputs.astype(np.int32))
    assert neighbors.spatial_shape == layer.output_shape
    x, weight = random_array(rng, (len(layer.outputs), 3)), random_array(rng, (2, 3, *options["kernel_size"]))
    dy, back = random_array(rng, (len(coordinates), 2)), neighbors.transposed()
    expected, dweight, _ = layer.backward(x, dy, weight.swapaxes(0, 1))
    assert_close(sparse_conv(x, weight, neighbors=back), expected)
    gradients = sparse_conv_backward(dy, x, weight, neighbors=back)
    assert_close(gradients[0], layer.forward(dy, weight.swapaxes(0, 1)))
    assert_close(gradients[1], dweight.swapaxes(0, 1))


@pytest.mark.parametrize(("kernel", "dilation"), [(3, 1), (3, HIGHEST), (5, 2), ((1, 9, 9), 1)])
def test_no_neighbour_wraps_round_the_ends_of_int32(kernel, dilation, rng):
    ends = [LOWEST, LOWEST + 1, LOWEST + 2, -1, 0, HIGHEST - 1, HIGHEST]
    sites = rng.permutation(list(itertools.product([LOWEST, 0, 1, HIGHEST], ends, ends, ends)))[:1100]
    x, weight = rng.standard_normal(len(sites)), rng.standard_normal(np.broadcast_to(kernel, 3))
    by_site, expected = dict(zip(map(tuple, sites.tolist()), x, strict=True)), np.zeros(len(sites))
    for tap in np.ndindex(weight.shape):
        moved = sites + np.append(0, (np.array(tap) - np.array(weight.shape) // 2) * dilation)
        expected += weight[tap] * np.array([by_site.get(site, 0) for site in map(tuple, moved.tolist())])
    neighbors = neighbor_map(sites, kernel, dilation=dilation, submanifold=True)
    assert_close(np.array(values(neighbors, x, weight[None, None])), expected)


def test_a_huge_grid_costs_nothing():
    sites = [[HIGHEST, HIGHEST, 0, HIGHEST], [0, 0, HIGHEST, 0], [HIGHEST, HIGHEST - 1, 1, HIGHEST]]
    neighbors = neighbor_map(sites, 2, 2, spatial_shape=[2**31] * 3)
    assert neighbors.coordinates.tolist() == [[0, 0, 2**30 - 1, 0], [HIGHEST, 2**30 - 1, 0, 2**30 - 1]]
    assert values(neighbors, [1, 2, 4], np.ones((1, 1, 2, 2, 2))) == [2, 5]


@pytest.mark.parametrize("route", ["every_input", "nonzeros", "entries"])
@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        (1, 1),
        (15, 16),
        (33, 17),
        *[pytest.param(*widths, marks=pytest.mark.slow) for widths in [(64, 63), (65, 64), (70, 210), (530, 40)]],
    ],
)
def test_each_route(route, inputs, outputs, dtype, rng, tiny_pieces):
    options = {"kernel_size": (3, 3), "stride": (2, 1), "padding": (1, 1), "dilation": (1, 1)}
    options |= {"spatial_shape": (40, 40), "submanifold": False}
    coordinates = rng.permutation(np.argwhere(rng.random((2, 40, 40)) < 0.4))
    neighbors, layer = neighbor_map(coordinates, **options), Layer(coordinates, **options)
    x, dy = random_array(rng, (len(coordinates), inputs), 0.3), random_array(rng, (len(layer.outputs), outputs), 0.3)
    weight, store = random_array(rng, (outputs, inputs, 3, 3)), sp.csr_array if route == "entries" else np.asarray
    arrays = store(dy.astype(dtype)), store(x.astype(dtype)), weight.astype(dtype)
    forced = {"neighbors": neighbors, "path": ForcedRoute(f"sparse_conv/{route}")}
    with kernels_run() as names:
        results = sparse_conv(*arrays[1:], **forced), *sparse_conv_backward(*arrays, **forced)
    assert {"gather_neighbors", "weigh_neighbors"} <= names
    for result, expected in zip(results, (layer.forward(x, weight), *layer.backward(dy, x, weight)), strict=True):
        assert_close(result, expected)


def test_nan_reaches_only_its_own_pairs():
    neighbors, x = neighbor_map(on_line(0, 1, 5), 3, submanifold=True), np.array([[1], [2], [np.nan]])
    assert_same(sparse_conv(x, K, neighbors=neighbors).ravel(), np.array([210, 21, np.nan]))
    assert_same(sparse_conv_backward(np.ones((3, 1)), x, K, neighbors=neighbors)[1].ravel(), np.array([1, np.nan, 2]))
    assert values(neighbors, [1, 2, 4], K * [np.inf, 1, 1]) == [210, np.inf, 40]


def test_the_pairs_features_are_never_held():
    neighbors = neighbor_map(np.argwhere(np.ones((1, 30, 30, 30))), 3, submanifold=True)
    x, weight = np.ones((27_000, 32), np.float32), np.ones((32, 32, 3, 3, 3), np.float32)
    sparse_conv_backward(x, x, weight, neighbors=neighbors)
    _, peak = traced(sparse_conv_backward, x, x, weight, neighbors=neighbors)
    assert peak < 4 * x.nbytes  # a site has 25 pairs


@pytest.mark.parametrize(
    ("coordinates", "options", "error", "message"),
    [
        (on_line(0, 1, 1), {}, ValueError, r"rows 1 and 2 are both \[0, 1\]; merge them with .*np.unique"),
        (on_line(0, 8), {"spatial_shape": [8]}, ValueError, r"within spatial_shape=\(8,\).* row 1 is \[0, 8\]"),
        (on_line(3, -1), {"spatial_shape": [8]}, ValueError, r"row 1 is \[0, -1\]"),
        ([[0, 1], [-1, 1]], {"spatial_shape": [8]}, ValueError, r"isn't negative, and row 1"),
        (on_line(0, 2**31), {}, ValueError, "must fit int32, and row 1"),
        (np.array(on_line(0, 2**63), np.uint64), {}, ValueError, "must fit int32, and row 1"),
        (on_line(0, 1.5), {}, TypeError, r"must be integers, got float64, and row 1 is \[0.0, 1.5\]"),
        (np.ones((2, 2), bool), {}, TypeError, "must be integers"),
        (np.ones((2, 5), int), {}, ValueError, r"one to three axes; got shape \(2, 5\)"),
        ([1, 2], {}, ValueError, "one to three axes"),
        (on_line(0), {"spatial_shape": [8, 8]}, ValueError, "a size for each of the 1 axes"),
        (on_line(0), {"kernel_size": 2}, ValueError, "must be odd"),
        (on_line(0), {"stride": 2}, ValueError, "no stride or padding"),
        (on_line(0), {"padding": 1}, ValueError, "no stride or padding"),
        (on_line(0), {"padding": "same"}, TypeError, "padding must be an integer"),
        (on_line(0), {"submanifold": False}, ValueError, "spatial_shape is needed"),
        (on_line(0), {"submanifold": False, "spatial_shape": [2]}, ValueError, "leave no window"),
        (
            on_line(HIGHEST),
            {"submanifold": False, "spatial_shape": [2**31], "padding": 2},
            ValueError,
            "row 0 don't fit",
        ),
        ([[0, 0, 0, 0]], {"kernel_size": 100_001}, MemoryError, "memory limit"),
    ],
)
def test_bad_maps(coordinates, options, error, message):
    with pytest.raises(error, match=f"^neighbor_map: .*{message}"):
        neighbor_map(coordinates, **{"kernel_size": 3, "submanifold": True} | options)


def test_a_map_that_does_not_fit():
    down = neighbor_map(on_line(7, 2, 1), 3, 2, spatial_shape=[8])
    with pytest.raises(ValueError, match=r"map's 3 input sites, got shape \(2, 1\); .*neighbors.transposed\(\)"):
        values(down, [1, 2])
    with pytest.raises(ValueError, match=r"the map's kernel \(3,\), got shape \(1, 1, 2\)"):
        values(down, [1, 2, 3], K[..., :2])


def test_dask_is_refused():
    da, neighbors = pytest.importorskip("dask.array"), neighbor_map(on_line(0), 3, submanifold=True)
    for call in (
        lambda: neighbor_map(da.zeros((1, 2), dtype=int), 3),
        lambda: sparse_conv(da.ones((1, 1)), K, neighbors=neighbors),
    ):
        with pytest.raises(TypeError, match="whole samples"):
            call()


def test_a_map_is_a_snapshot():
    coordinates = np.array(on_line(0, 1), np.int32)
    neighbors = neighbor_map(coordinates, 3, submanifold=True)
    coordinates[1] = 9
    assert neighbors.coordinates.tolist() == on_line(0, 1)
    with pytest.raises(ValueError, match="WRITEABLE"):
        neighbors.coordinates.flags.writeable = True


def test_a_stored_map_opens():
    up = neighbor_map(on_line(7, 2, 1), 3, 2, spatial_shape=[8]).transposed()
    for stored in (pickle.dumps(up), (DATA / "neighbor-map.pickle").read_bytes()):
        assert b"sparsenn._" not in stored
        assert values(pickle.loads(stored), [1, 2]) == [0, 102, 10]
