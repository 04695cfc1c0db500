"""The edge map, the known answers, and each route and kernel of the graph ops."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from reference import graphs as reference
from sparsenn._ops.graphs import sorting
from sparsenn._ops.graphs.gatv2 import gatv2_scores, gatv2_scores_backward
from sparsenn._planning.dispatch import ForcedRoute
from sparsenn_kernels.lang.target import vector_bytes
from support import assert_close, assert_same, kernels_run, random_array, run, traced

pytestmark = pytest.mark.kernels
every_reduction = pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
EDGES = sparsenn.edge_map([[0, 1, 1, 2], [2, 2, 2, 0]], 4)
X = np.array([[-1], [-3], [5], [7]], np.float32)
ONES = np.ones_like(X)
ROUTES = {
    "graph/edges": "sum_edges",
    "graph/feature_entries": "product_of_csrs",
    "graph/adjacency_matrix": "fill_adjacency",
}


def random_edges(rng, count, sources, targets):
    return sparsenn.edge_map([rng.integers(sources, size=count), rng.integers(targets, size=count)], (sources, targets))


@pytest.fixture
def short_spans(monkeypatch, tiny_pieces):
    """Makes most nodes of a small graph hubs."""
    monkeypatch.setattr(sorting, "LONGEST_SPAN", 5)
    monkeypatch.setattr(sorting, "JOB_EDGES", 7)


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [("sum", [5, 0, -7, 0]), ("mean", [5, 0, -7 / 3, 0]), ("max", [5, 0, -1, 0]), ("min", [5, 0, -3, 0])],
)
def test_known_reductions(reduce, expected, path):
    assert_close(run(sparsenn.aggregate, X, edges=EDGES, reduce=reduce, path=path).ravel(), expected)


def test_known_weights(path):
    y, backward = sparsenn.vjp(sparsenn.aggregate, X, [1, 10, 100, 2], edges=EDGES, path=path)
    dx, dweight = backward(ONES)
    assert y.ravel().tolist() == [10, 0, -331, 0]
    assert dx.ravel().tolist() == [1, 110, 2, 0]
    assert dweight.tolist() == [-1, -3, -3, 5]
    assert backward(ONES, need_dx=False)[0] is None
    assert backward(ONES, need_dweight=False)[1] is None
    assert backward(ONES, need_dx=False, need_dweight=False) == (None, None)


def test_ties_share_the_gradient_evenly(path):
    x = np.array([[0], [0], [5], [7]], np.float32)
    dx, dweight = sparsenn.aggregate_backward(ONES, x, edges=EDGES, reduce="max", path=path)
    assert_close(dx.ravel(), [1 / 3, 2 / 3, 1, 0])
    assert dweight is None


def test_known_scores():
    assert sparsenn.edge_scores(X, X, edges=EDGES).tolist() == [-5, -15, -15, -5]
    assert sparsenn.edge_scores(X, X, edges=EDGES, combine="add").tolist() == [[4], [2], [2], [4]]
    scores = np.array([1000, 1000, -np.inf, -np.inf], np.float32)
    assert sparsenn.edge_softmax(scores, edges=EDGES).tolist() == [0.5, 0.5, 0, 0]


def test_an_unstored_feature_competes_as_zero(path):
    x = sp.csr_array(np.array([[-1], [0], [5], [7]], np.float32))
    assert run(sparsenn.aggregate, x, edges=EDGES, reduce="max", path=path).ravel().tolist() == [5, 0, 0, 0]


@pytest.mark.parametrize(("density", "follows_entries"), [(0.002, True), (1.0, False)])
def test_scores_follow_a_matrixs_entries_only_where_that_is_cheaper(density, follows_entries, rng):
    edges = random_edges(rng, 20_000, 1000, 1000)
    source, target = (random_array(rng, (1000, 256), share, np.float32) for share in (density, 1.0))
    with kernels_run() as kernels:
        scores = sparsenn.edge_scores(sp.csr_array(source), target, edges=edges)
    assert ("dot_edges" not in kernels) == follows_entries
    assert_close(scores, reference.edge_scores(source.astype(float), target, edges=edges))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_each_route_of_a_sum(route, reduce, rng):
    edges = random_edges(rng, 400, 23, 31)
    x = random_array(rng, (23, 37), 0.3, np.float32)
    weight = random_array(rng, 400, dtype=np.float32)
    dy = random_array(rng, (31, 37), 0.3, np.float32)
    options = {"edges": edges, "reduce": reduce}
    with kernels_run() as kernels:
        y, backward = sparsenn.vjp(sparsenn.aggregate, x, weight, **options, path=ForcedRoute(route))
        gradients = backward(dy)
    assert kernels & set(ROUTES.values()) == {ROUTES[route]}
    assert_close(y, reference.aggregate(x.astype(float), weight, **options))
    for found, expected in zip(
        gradients, reference.aggregate_backward(dy.astype(float), x, weight, **options), strict=True
    ):
        assert_close(found, expected)


@pytest.mark.parametrize("route", ROUTES)
@every_reduction
def test_nan_and_inf_reach_only_their_own_targets(route, reduce, rng):
    if route == "graph/adjacency_matrix" and reduce in ("max", "min"):
        route = "graph/edges"
    edges = random_edges(rng, 30, 12, 12)
    x = random_array(rng, (12, 5), 0.5, np.float32)
    x[[2, 5, 7], [0, 0, 3]] = np.nan, np.inf, -np.inf
    y = sparsenn.aggregate(x, edges=edges, reduce=reduce, path=ForcedRoute(route))
    assert_close(y, reference.aggregate(x.astype(float), edges=edges, reduce=reduce))
    assert 0 < np.count_nonzero(~np.isfinite(y)) < 12


def test_auto_follows_the_graph_and_the_features(rng):
    def kernels_of(x, edges):
        with kernels_run() as kernels:
            sparsenn.aggregate(x, edges=edges)
        return kernels & set(ROUTES.values())

    few = random_edges(rng, 8000, 1000, 1000)
    full = sparsenn.edge_map(np.argwhere(np.ones((300, 300))).T)
    assert kernels_of(np.ones((1000, 64), np.float32), few) == {"sum_edges"}
    assert kernels_of(np.ones((300, 512), np.float32), full) == {"fill_adjacency"}
    assert kernels_of(sp.eye_array(1000, 5000, format="csr", dtype=np.float32), few) == {"product_of_csrs"}


def test_skipping_zeros_hides_no_corrupt_weight(rng):
    edges = random_edges(rng, 20_000, 300, 300)
    x = np.zeros((300, 2000), np.float32)
    weight = np.ones(20_000, np.float32)
    with kernels_run() as kernels:
        sparsenn.aggregate(x, weight, edges=edges)
    assert "product_of_csrs" in kernels
    weight[0] = np.nan
    assert np.isnan(sparsenn.aggregate(x, weight, edges=edges)).sum() == 2000


@every_reduction
@pytest.mark.parametrize("features", [(1,), (2, 115), (2, 275)])  # which take blocks of every width
def test_hubs_are_shared_and_joined(reduce, features, short_spans, rng):
    edges = random_edges(rng, 90, 14, 11)
    assert edges._by_source.hubs is not None
    assert 0 < len(edges._by_target.hubs.nodes) < 11
    x = rng.integers(-2, 3, (14, *features)).astype(np.float32)  # with many ties
    weight = rng.integers(1, 3, (90, *features[:-1])).astype(np.float32)
    dy = random_array(rng, (11, *features), dtype=np.float32)
    options = {"edges": edges, "reduce": reduce}
    y, backward = sparsenn.vjp(sparsenn.aggregate, x, weight, **options, path=ForcedRoute("graph/edges"))
    assert_close(y, reference.aggregate(x.astype(float), weight, **options))
    expected = reference.aggregate_backward(dy.astype(float), x, weight, **options)
    for gradient, wanted in zip(backward(dy), expected, strict=True):
        assert_close(gradient, wanted)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
def test_a_sum_of_each_width_up_to_three_registers(dtype, rng):
    edges = random_edges(rng, 90, 14, 11)
    weight = random_array(rng, (90,), dtype=dtype)
    for width in range(2, 3 * vector_bytes() // weight.itemsize + 1):
        x = random_array(rng, (14, width), dtype=dtype)
        with kernels_run() as kernels:
            y = sparsenn.aggregate(x, weight, edges=edges, path=ForcedRoute("graph/edges"))
        assert "sum_edges" in kernels
        assert_close(y, reference.aggregate(x.astype(float), weight, edges=edges))


@pytest.mark.parametrize("registers", [1, 3, 4])
def test_heads_that_fill_registers_are_read_in_one_pass(registers, short_spans, rng):
    edges = random_edges(rng, 90, 14, 11)
    channels = registers * vector_bytes() // 4
    x, dy, weight = (
        random_array(rng, shape, dtype=np.float32) for shape in [(14, 3, channels), (11, 3, channels), (90, 3)]
    )
    x[0, 1, 2] = np.nan
    with kernels_run() as kernels:
        scores = sparsenn.edge_scores(x, dy, edges=edges)
        gradients = sparsenn.aggregate_backward(dy, x, weight, edges=edges)
    assert {"dot_heads", "dot_and_sum_heads"} <= kernels
    assert_close(scores, reference.edge_scores(x.astype(float), dy, edges=edges))
    expected = reference.aggregate_backward(dy.astype(float), x, weight, edges=edges)
    for gradient, wanted in zip(gradients, expected, strict=True):
        assert_close(gradient, wanted)


@pytest.mark.parametrize("count", [0, 40, 3000])
def test_a_softmax_with_a_lane_for_each_head(count, tiny_pieces, rng):
    edges = sparsenn.edge_map(rng.integers(6, size=(2, count)), 7)
    scores, dy = random_array(rng, (2, count, 8), dtype=np.float32)
    with kernels_run() as kernels:
        y, backward = sparsenn.vjp(sparsenn.edge_softmax, scores, edges=edges)
        dscores = backward(dy)
    assert count == 0 or {"softmax_heads_forward", "softmax_heads_backward"} <= kernels
    assert_close(y, reference.edge_softmax(scores.astype(float), edges=edges))
    assert_close(dscores, reference.edge_softmax_backward(dy, scores.astype(float), edges=edges))
    assert_same(sparsenn.edge_softmax(scores, edges=edges, out=scores), y)
    assert_same(sparsenn.edge_softmax_backward(dy, y, edges=edges, out=dy), dscores)


def test_each_lane_of_a_softmax_follows_the_rules():
    edges = sparsenn.edge_map([[0, 0, 0], [0, 1, 0]])
    inf, nan = np.inf, np.nan
    scores = np.array([[-inf, nan, inf, 1000], [1, 2, 3, 4], [-inf, 0, 0, -inf]], np.float32)
    y = sparsenn.edge_softmax(scores, edges=edges)
    np.testing.assert_array_equal(y, [[0, nan, nan, 1], [1, 1, 1, 1], [0, nan, nan, 0]])
    dy = np.where(y == 0, inf, 1).astype(np.float32)
    np.testing.assert_array_equal(sparsenn.edge_softmax_backward(dy, y, edges=edges), 0 * y)


@pytest.mark.parametrize("width", [1, 4, 19])
def test_added_scores_stay_within_their_result(width, tiny_pieces, rng):
    edges = random_edges(rng, 90, 14, 14)
    x = random_array(rng, (14, width), dtype=np.float32)
    padded = np.ones((110, width), np.float32)
    sparsenn.edge_scores(x, x, edges=edges, combine="add", out=padded[:90])
    assert_close(padded[:90], reference.edge_scores(x.astype(float), x, edges=edges, combine="add"))
    assert (padded[90:] == 1).all()


@pytest.mark.parametrize("features", [(), (3,), (2, 2)])
def test_the_gradients_of_many_narrow_sums_are_scattered(features, tiny_pieces, rng):
    edges = random_edges(rng, 40_000, 14, 11)
    source, target, dy = (random_array(rng, (rows, *features), dtype=np.float32) for rows in (14, 11, 40_000))
    with kernels_run() as kernels:
        gradients = sparsenn.edge_scores_backward(dy, source, target, edges=edges, combine="add")
    assert "scatter_rows" in kernels
    expected = reference.edge_scores_backward(dy.astype(float), source, target, edges=edges, combine="add")
    for gradient, wanted in zip(gradients, expected, strict=True):
        assert_close(gradient, wanted)


@pytest.mark.parametrize("unwanted", ["need_dx", "need_dweight"])
@every_reduction
def test_a_gradient_is_refused_under_a_limit_that_it_would_pass(reduce, unwanted, rng):
    edges = random_edges(rng, 200_000, 100, 100)
    x = random_array(rng, (100, 4), dtype=np.float32)
    weight = np.ones(200_000, np.float32)

    def backward():
        return sparsenn.aggregate_backward(x, x, weight, edges=edges, reduce=reduce, **{unwanted: False})

    backward()  # which compiles, and sorts
    _, peak = traced(backward)
    sparsenn.set_memory_limit(int(0.9 * peak))
    with pytest.raises(MemoryError):
        backward()


@pytest.mark.parametrize("channels", [1, 16, 37])
def test_gatv2_scores(channels, short_spans, rng):
    edges = random_edges(rng, 90, 14, 11)
    source, target, attention, dy = (
        random_array(rng, shape, dtype=np.float32)
        for shape in [(14, 2, channels), (11, 2, channels), (2, channels), (90, 2)]
    )
    sums = reference.edge_scores(source.astype(float), target, edges=edges, combine="add")
    slopes = np.where(sums > 0, 1, 0.2)
    options = {"edges": edges, "negative_slope": 0.2}
    assert_close(gatv2_scores(source, target, attention, **options), (sums * slopes * attention).sum(-1))

    dsums = dy[..., None] * slopes * attention
    expected = reference.edge_scores_backward(dsums, source, target, edges=edges, combine="add")
    expected += ((dy[..., None] * sums * slopes).sum(0),)
    for gradient, wanted in zip(gatv2_scores_backward(dy, source, target, attention, **options), expected, strict=True):
        assert_close(gradient, wanted)


@every_reduction
def test_a_star_is_accurate_and_holds_no_edges_by_channels(reduce):
    count = 300_000
    edges = sparsenn.edge_map([np.arange(count) % 50, np.zeros(count, int)], (50, 2))
    x = np.full((50, 64), 0.1, np.float32)

    def step():
        y, backward = sparsenn.vjp(sparsenn.aggregate, x, edges=edges, reduce=reduce, path="sparse")
        return y, backward(np.ones_like(y))[0]

    step()  # which compiles, and sorts
    (y, dx), peak = traced(step)
    scale = count if reduce == "sum" else 1
    np.testing.assert_allclose(y, [[0.1 * scale] * 64, [0] * 64], rtol=1e-5)
    np.testing.assert_allclose(dx, scale / 50, rtol=1e-4)
    assert peak < count * 64 * 4 / 10


def test_the_softmax_of_a_star(rng):
    count = 300_000  # more than one thread takes as a row
    edges = sparsenn.edge_map([np.zeros(count, int), np.arange(count) > 5] * np.ones((2, 1), int))
    scores, dy = random_array(rng, (2, count, 2), dtype=np.float32)
    y, backward = sparsenn.vjp(sparsenn.edge_softmax, scores, edges=edges)
    np.testing.assert_allclose(y, reference.edge_softmax(scores.astype(float), edges=edges), rtol=1e-5)
    assert_close(backward(dy), reference.edge_softmax_backward(dy, scores.astype(float), edges=edges))


@every_reduction
@pytest.mark.parametrize(
    ("num_nodes", "count", "features"), [(0, 0, (3,)), (3, 0, (2, 3)), (3, 4, (0,)), (3, 4, (0, 2))]
)
def test_empty_sizes(reduce, num_nodes, count, features, path):
    edges = sparsenn.edge_map(np.zeros((2, count), int), num_nodes)
    x = np.ones((num_nodes, *features), np.float32)
    weight = np.ones((count, *features[:-1]), np.float32)
    y, backward = sparsenn.vjp(sparsenn.aggregate, x, weight, edges=edges, reduce=reduce, path=path)
    assert_same((y, *backward(x)), (0 * x, 0 * x, 0 * weight))
    scores, backward = sparsenn.vjp(sparsenn.edge_scores, x, x, edges=edges, path=path)
    assert_same((scores, *backward(weight)), (0 * weight, 0 * x, 0 * x))


def test_a_map_keeps_its_own_edges_in_the_callers_order():
    given = np.array([[2, 0, 2], [1, 1, 0]], np.uint8)
    edges = sparsenn.edge_map(given)
    given[:] = 200
    for each in (edges, pickle.loads(pickle.dumps(edges)), copy.deepcopy(edges)):
        assert each.edge_index.tolist() == [[2, 0, 2], [1, 1, 0]]
        assert (each.num_nodes, each.num_edges) == ((3, 3), 3)
    with pytest.raises(ValueError, match="WRITEABLE"):
        edges.edge_index.flags.writeable = True
    assert sparsenn.edge_map([[], []]).num_nodes == (0, 0)


def test_a_matrix_gives_its_stored_entries_and_their_values(rng, path):
    matrix = sp.coo_array(([5.0, 0.0, 1.0, 2.0], ([1, 1, 0, 0], [2, 0, 1, 1])), shape=(2, 3))
    x = rng.standard_normal((3, 4))
    edges = sparsenn.edge_map(matrix)
    for each in (edges, pickle.loads(pickle.dumps(edges))):
        assert each.edge_index.tolist() == [[1, 0, 2], [0, 1, 1]]
        y, backward = sparsenn.vjp(sparsenn.aggregate, x, edges=each, path=path)
        dx, dweight = backward(y)
        assert_close(y, matrix @ x)
        assert_close(dx, matrix.T @ y)
        assert dweight is None
    assert_close(sparsenn.aggregate(x, np.ones(3), edges=edges), [x[1], x[0] + x[2]])


@pytest.mark.parametrize(
    ("edges", "num_nodes", "error", "message"),
    [
        ([[0, 3], [1, 1]], 3, ValueError, "edge 1 has source 3, and there are 3 sources"),
        ([[0, 3], [1, 2]], (4, 2), ValueError, "edge 1 has target 2, and there are 2 targets"),
        ([[0], [-1]], None, ValueError, "edge 0 has target -1"),
        ([[0], [2**32]], 5, ValueError, "has target 4294967296"),
        ([[0], [2**62]], None, MemoryError, "memory limit"),
        (np.array([[0], [2**64 - 1]], np.uint64), None, ValueError, "num_nodes"),
        (np.broadcast_to(0, (2, 10**13)), 1, MemoryError, "memory limit"),
        ([[0, 1], [1, 2], [2, 0]], None, ValueError, "pass edges.T"),
        ([[0.0], [1.0]], None, TypeError, "must be integers"),
        ([[True], [False]], None, TypeError, "must be integers"),
        ([[0], [1]], 2.0, TypeError, "num_nodes must be an integer"),
        ([[0], [1]], (2, 2, 2), ValueError, r"\(sources, targets\)"),
        (sp.eye_array(2, 3), (2, 3), ValueError, "3 sources and 2 targets"),
    ],
)
def test_bad_edges_raise(edges, num_nodes, error, message):
    with pytest.raises(error, match=f"^edge_map: .*{message}"):
        sparsenn.edge_map(edges, num_nodes)


def test_operands_must_fit_the_map():
    for call, message in [
        (lambda: sparsenn.aggregate(X[:3], edges=EDGES), "x must have a row for each of the map's 4 sources"),
        (lambda: sparsenn.aggregate(X, np.ones((4, 1)), edges=EDGES), "weight must have shape"),
        (lambda: sparsenn.aggregate(X, edges=EDGES.edge_index), "must be a map from sparsenn.edge_map"),
        (lambda: sparsenn.aggregate_backward(X[:3], X, edges=EDGES), "dy must have the shape"),
        (lambda: sparsenn.edge_scores(X, X[:3], edges=EDGES), "target must have a row for each of the map's 4 targets"),
        (lambda: sparsenn.edge_softmax(X[:3], edges=EDGES), "scores must have a row for each of the map's 4 edges"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_dask_arrays_are_refused():
    da = pytest.importorskip("dask.array")
    for call in (
        lambda: sparsenn.edge_map(da.zeros((2, 3), dtype=int)),
        lambda: sparsenn.aggregate(da.from_array(X), edges=EDGES),
        lambda: sparsenn.edge_scores(X, da.from_array(X), edges=EDGES),
        lambda: sparsenn.edge_softmax_backward(X, da.from_array(X), edges=EDGES),
    ):
        with pytest.raises(TypeError, match="map over whole graphs"):
            call()


def test_the_class_checks_its_indices_too():
    with pytest.raises(ValueError, match="edge 1 has source 2"):
        sparsenn.EdgeMap(np.array([[0, 2], [1, 1]]), (2, 2))
