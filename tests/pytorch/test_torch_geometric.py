"""PyTorch Geometric's layers under `accelerate` and `freeze`, against the same layers without."""

import copy
import os
import pickle
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsenn
from support import kernels_run

torch = pytest.importorskip("torch")
pyg = pytest.importorskip("torch_geometric")
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402
from torch_geometric import nn as gnn  # noqa: E402

from sparsenn.torch import accelerate, edge_map, freeze  # noqa: E402
from sparsenn.torch._accelerate.geometric import attention_vectors  # noqa: E402
from sparsenn.torch._accelerate.geometric.layers import LayerCall  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*[sS]parse")
NODES, TARGETS, EDGES, WIDTH = 13, 9, 60, 6
flags = st.booleans()
aggregations = st.sampled_from(["add", "mean", "max", "min"])
ATTENTION = {"heads": st.sampled_from([3, 1]), "concat": flags, "dropout": st.sampled_from([0.0, 0.4]), "bias": flags}
GAT = {**ATTENTION, "add_self_loops": flags, "residual": flags, "negative_slope": st.sampled_from([0.2, -1.5])}
OPTIONS = {
    "GCNConv": {"improved": flags, "cached": flags, "normalize": flags, "bias": flags},
    "SAGEConv": {"normalize": flags, "root_weight": flags, "project": flags},
    "GraphConv": {"bias": flags},
    "GINConv": {"train_eps": flags},
    "LGConv": {"normalize": flags},
    "SGConv": {"K": st.sampled_from([2, 1]), "add_self_loops": flags},
    "APPNP": {"dropout": st.sampled_from([0.0, 0.4]), "cached": flags, "add_self_loops": flags},
    "GATConv": GAT,
    "GATv2Conv": {**GAT, "share_weights": flags},
    "TransformerConv": {**ATTENTION, "beta": flags, "root_weight": flags},
}
WEIGHTED = ("GCNConv", "GraphConv", "LGConv", "SGConv", "APPNP")
ATTENDING = ("GATConv", "GATv2Conv", "TransformerConv")
BIPARTITE = ("SAGEConv", "GraphConv", "GINConv", *ATTENDING)
every_layer = pytest.mark.parametrize("name", OPTIONS)


def make(name, **options):
    torch.manual_seed(0)
    leading = {"GINConv": [torch.nn.Linear(WIDTH, 5)], "LGConv": [], "APPNP": [2, 0.1]}.get(name, [WIDTH, 5])
    return getattr(gnn, name)(*leading, **options).double()


def graph(targets=NODES):
    """Features, and edges that repeat and loop. The last node has none."""
    torch.manual_seed(1)
    edge_index = torch.stack([torch.randint(count - 1, (EDGES,)) for count in (NODES, targets)])
    return torch.randn(NODES, WIDTH, dtype=torch.float64), edge_index


def as_matrix(edge_index, values, targets, layout):
    return torch.sparse_coo_tensor(edge_index.flip(0), values, (targets, NODES)).coalesce().to_sparse(layout=layout)


def step(model, *args, order=1, **kwargs):
    """Return a call's results and all its gradients, as dense tensors."""
    torch.manual_seed(2)
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), (args, kwargs)
    )
    results = tree_leaves(model(*args, **kwargs))
    leaves = [x for x in tree_leaves([args, kwargs, list(model.parameters())]) if getattr(x, "requires_grad", False)]
    found = results
    for remaining in reversed(range(order)):
        loss = sum(x.sin().sum() for x in found if x.requires_grad and x.layout == torch.strided)
        found = torch.autograd.grad(loss, leaves, create_graph=remaining > 0, materialize_grads=True)
    return [x.detach().to_dense() for x in (*results, *found)]


def compare(stock, *args, ours=None, **kwargs):
    """Check a model against its accelerated copy, and return the decisions about the message passing."""
    ours = ours or accelerate(copy.deepcopy(stock))
    expected = step(stock, *args, **kwargs)
    torch.testing.assert_close(step(ours, *args, **kwargs), expected, rtol=1e-9, atol=1e-9)
    with sparsenn.trace() as decisions:
        step(ours, *args, **kwargs)
    return [decision for decision in decisions if decision.op.startswith(("aggregate", "edge_"))]


def assert_taken(decisions, name=""):
    assert [decision.reason for decision in decisions if decision.path == "torch"] == []
    wanted = {"aggregate", "edge_scores", "edge_softmax"} if name in ATTENDING else {"aggregate"}
    assert {decision.op for decision in decisions} >= wanted


@every_layer
@settings(max_examples=25)
@given(data=st.data())
def test_each_layers_options(name, data):
    draw = data.draw
    options = {option: draw(values) for option, values in OPTIONS[name].items()}
    options["aggr"] = draw(aggregations)
    layout = draw(st.sampled_from([None, None, torch.sparse_csr, torch.sparse_coo]))
    is_reversed = layout is None and draw(flags)
    is_bipartite = name in BIPARTITE and not is_reversed and draw(flags)
    targets = TARGETS if is_bipartite else NODES
    x, edge_index = graph(targets)
    x = x.requires_grad_()
    weights = torch.rand(EDGES, dtype=torch.float64) + 0.1
    inputs = {"x": (x, torch.randn(targets, WIDTH).double().requires_grad_()) if is_bipartite else x}
    if is_reversed:
        options["flow"] = "target_to_source"
    if options["aggr"] in ("max", "min") and (options.get("dropout") or options.get("project")):
        options["aggr"] = "mean"  # zeros would tie
    if layout is not None:
        edge_index = as_matrix(edge_index, weights, targets, layout)
        options |= {"add_self_loops": False} if is_bipartite and "add_self_loops" in options else {}
    elif name in WEIGHTED and draw(flags):
        inputs["edge_weight"] = weights.requires_grad_(not options.get("cached"))
    if name in ATTENDING and layout is None and draw(flags):
        inputs["return_attention_weights"] = True
    if name == "GATConv" and layout is None and draw(flags):
        options["edge_dim"] = 2
        inputs["edge_attr"] = torch.randn(EDGES, 2, dtype=torch.float64, requires_grad=True)
    assert_taken(compare(make(name, **options), edge_index=edge_index, **inputs), name)


@every_layer
def test_second_derivatives(name):
    x, edge_index = graph()
    assert_taken(compare(make(name), x.requires_grad_(), edge_index, order=2), name)


@pytest.mark.parametrize(("heads", "channels"), [(4, 16), (3, 11), (1, 1)])
@pytest.mark.parametrize("untrained", [None, "lin.weight", "att_src"])
def test_a_large_gats_scores_of_the_nodes_are_ours(heads, channels, untrained, monkeypatch):
    monkeypatch.setattr(attention_vectors, "FEWEST_FEATURES", 300)
    torch.manual_seed(0)
    layer = gnn.GATConv(WIDTH, channels, heads=heads).double()
    if untrained:
        layer.get_parameter(untrained).requires_grad_(False)
    inputs = (torch.randn(300, WIDTH, dtype=torch.float64), torch.randint(300, (2, 900)))
    with kernels_run() as kernels:
        assert_taken(compare(layer, *inputs), "GATConv")
    assert {"score_nodes", "node_scores_dattention"} <= kernels
    assert ("node_scores_dx" in kernels) == (untrained != "lin.weight")
    compare(layer, *inputs, order=2)


def test_a_forward_with_other_uses_for_the_attention_vectors_gets_the_tensors():
    class Later(gnn.GATConv):
        def forward(self, x):
            return (x * self.att_src).sum(-1) + self.att_dst.mean()

    layer = Later(1, 1)
    assert attention_vectors.attention_vector(layer, "att_src") is layer.att_src


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_a_matrix_gets_its_gradient(layout):
    x, edge_index = graph()
    matrix = as_matrix(edge_index, torch.rand(EDGES).double(), NODES, layout).requires_grad_()
    assert_taken(compare(make("GraphConv"), x, matrix))


@pytest.mark.parametrize("name", ["SAGEConv", "GATConv"])
def test_a_size_in_place_of_the_targets_features(name):
    x, edge_index = graph(TARGETS)
    assert_taken(compare(make(name), (x, None), edge_index, size=(NODES, TARGETS)), name)


def test_batched_features_and_edge_index_objects():
    x, edge_index = graph()
    assert_taken(compare(make("GCNConv"), torch.stack([x, -2 * x]).requires_grad_(), edge_index.int()))
    indexed = pyg.EdgeIndex(edge_index, sparse_size=(NODES, NODES))
    layer = make("SAGEConv")
    with sparsenn.trace() as decisions:
        torch.testing.assert_close(accelerate(copy.deepcopy(layer))(x, indexed), layer(x, indexed))
    assert ("aggregate", "sparse") in [decision[:2] for decision in decisions]


def test_layers_within_heteroconv():
    x, to_items = graph(TARGETS)
    features = {"user": x.requires_grad_(), "item": torch.randn(TARGETS, WIDTH).double()}
    edges = {("user", "buys", "item"): to_items, ("item", "suits", "user"): to_items.flip(0)}
    layers = dict(zip(edges, [make("SAGEConv"), make("GATConv", add_self_loops=False)], strict=True))
    assert_taken(compare(gnn.HeteroConv(layers), features, edges), "GATConv")


def test_edges_and_features_may_be_overwritten():
    x, edge_index = graph()
    results = []
    for layer in (make("LGConv", aggr="max"), accelerate(make("LGConv", aggr="max"))):
        edges = edge_index.clone()
        layer(x, edges)
        edges.numpy()[0] = edges.numpy()[0, ::-1].copy()  # which PyTorch's version counter doesn't see
        hidden = 2 * x.requires_grad_()
        hidden += layer(hidden, edges)
        results.append([hidden, *torch.autograd.grad(hidden.sin().sum(), x)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("aggr", ["add", "max", "min"])
def test_a_weight_may_be_overwritten_if_the_features_need_no_gradient(aggr):
    x, edge_index = graph()
    leaf = torch.rand(EDGES, dtype=torch.float64, requires_grad=True)
    gradients = []
    for layer in (make("GraphConv", aggr=aggr), accelerate(make("GraphConv", aggr=aggr))):
        weight = 1 * leaf
        y = layer(x, edge_index, weight)
        weight.neg_()
        gradients.append(torch.autograd.grad(y.sum(), leaf))
    torch.testing.assert_close(*gradients)


def test_attention_weights_from_before_dropout_may_be_overwritten():
    gradients = []
    for layer in (make("TransformerConv", dropout=0.3), accelerate(make("TransformerConv", dropout=0.3))):
        y, (_, attention) = layer(*graph(), return_attention_weights=True)
        attention.detach().mul_(2)
        gradients.append(torch.autograd.grad(y.sum(), layer.lin_key.weight))
    torch.testing.assert_close(*gradients)


def test_overlapping_calls_keep_their_own_attention_weights(monkeypatch):
    x, edge_index = graph()
    expected = make("TransformerConv")(x, edge_index, return_attention_weights=True)
    layer = accelerate(make("TransformerConv"))
    propagate = LayerCall.propagate

    def interrupted(call, *args, **kwargs):  # as by another thread, before `forward` reads the weights
        y = propagate(call, *args, **kwargs)
        monkeypatch.setattr(LayerCall, "propagate", propagate)
        layer(-x, edge_index)
        return y

    monkeypatch.setattr(LayerCall, "propagate", interrupted)
    torch.testing.assert_close(layer(x, edge_index, return_attention_weights=True), expected)
    assert LayerCall.propagate is propagate


@pytest.mark.parametrize(("size", "expected"), [((5, 7), (5, 7)), ((5, None), (5, 2)), (None, (3, 3))])
def test_a_map_has_an_edge_indexs_own_size(size, expected):
    edges = pyg.EdgeIndex([[0, 2], [1, 1]], sparse_size=size)
    assert edge_map(edges).num_nodes == expected
    assert edge_map(edges, 9).num_nodes == (9, 9)


class Doubling(gnn.SAGEConv):
    def message(self, x_j):
        return 2 * x_j


def hooked(register):
    layer = make("SAGEConv")
    register(layer)(lambda module, inputs, output: 10 * output)
    return layer


def with_own_message():
    layer = make("SAGEConv")
    layer.message = lambda x_j: -x_j
    return layer


def explained():
    layer = make("SAGEConv")
    pyg.explain.algorithm.utils.set_masks(layer, torch.rand(EDGES).double(), graph()[1])
    return layer


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Doubling(WIDTH, 5).double(), "Doubling is a subclass"),
        (lambda: make("ResGatedGraphConv"), "a layer that sparsenn doesn't know"),
        (lambda: hooked(lambda layer: layer.register_message_forward_hook), "a hook"),
        (lambda: hooked(lambda layer: layer.register_propagate_forward_hook), "a hook"),
        (lambda: hooked(lambda layer: layer.aggr_module.register_forward_hook), "a hook"),
        (with_own_message, "its message has been replaced"),
        (explained, "an explainer"),
        (lambda: make("SAGEConv", aggr="std"), "StdAggregation"),
        (lambda: make("SAGEConv", aggr=["mean", "max"]), "MultiAggregation"),
        (lambda: make("LGConv", decomposed_layers=2), "decomposed_layers"),
    ],
)
def test_what_we_dont_know_runs_its_own_code(build, reason):
    def seeded():
        torch.manual_seed(0)
        return build()

    x, edge_index = graph()
    (decision,) = compare(seeded(), x.requires_grad_(), edge_index, ours=accelerate(seeded()))
    assert decision.path == "torch"
    assert reason in decision.reason


def test_a_patched_class_and_a_later_hook_are_noticed(monkeypatch):
    x, edge_index = graph()
    layer = accelerate(make("LGConv"))
    y = layer(x, edge_index)
    with layer.register_message_forward_hook(lambda module, inputs, output: 10 * output):
        torch.testing.assert_close(layer(x, edge_index), 10 * y)
    with monkeypatch.context() as patch:
        patch.setattr(gnn.LGConv, "update", lambda self, inputs: -inputs)
        torch.testing.assert_close(layer(x, edge_index), -y)
    layer.explain = True
    layer.explain = False
    assert_taken(compare(make("LGConv"), x.requires_grad_(), edge_index, ours=layer))


@pytest.mark.parametrize("name", ["GATv2Conv", "TransformerConv"])
def test_wide_edge_features_stay_with_the_layer(name):
    decisions = compare(make(name, edge_dim=2), *graph(), torch.randn(EDGES, 2).double())
    assert "edge features" in decisions[0].reason


@pytest.mark.parametrize("index", [-1, NODES])
def test_a_bad_index_raises_the_layers_own_error(index):
    x, edge_index = graph()
    edge_index[0, 3] = index
    with pytest.raises(IndexError, match="indices in 'edge_index'"):
        accelerate(make("SAGEConv"))(x, edge_index)


def test_copies_and_pickles_stay_accelerated():
    layer = accelerate(make("GATConv"))
    for twin in (copy.copy(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_taken(compare(make("GATConv"), *graph(), ours=twin), "GATConv")
    assert compare(make("GATConv"), *graph(), ours=accelerate(layer, enabled=False)) == []


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_a_large_dropout_is_ours_and_its_weights_are_the_ones_used(name):
    layer = accelerate(make(name, heads=2, dropout=0.5, bias=False))
    x = graph()[0]
    with sparsenn.trace() as decisions:
        y, (edge_index, attention) = layer(x, torch.randint(NODES, (2, 15_000)), return_attention_weights=True)
    assert "dropout" in [decision.op for decision in decisions if decision.path != "torch"]
    assert 0.48 < (attention == 0).double().mean() < 0.52
    features = (layer.lin if name == "GATConv" else layer.lin_l)(x).view(NODES, 2, -1)
    messages = features[edge_index[0]] * attention[..., None]
    torch.testing.assert_close(y, torch.zeros_like(features).index_add(0, edge_index[1], messages).flatten(1))


class EveryLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(NODES, WIDTH))
        self.layers = torch.nn.ModuleList([make(name).float() for name in OPTIONS])

    def forward(self, x, adjacency):
        return [layer(x, adjacency) for layer in self.layers] + [self.layers[4](self.table, adjacency)]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [None, torch.sparse_csr])
def test_frozen_layers(layout):
    stock = EveryLayer().eval()
    frozen = freeze(stock)
    x, edge_index = graph()
    for count in (EDGES, 20):
        edges = edge_index[:, :count]
        inputs = (x.float(), edges if layout is None else as_matrix(edges, torch.rand(count), NODES, layout))
        torch.testing.assert_close(frozen(*inputs), stock(*inputs))
    with sparsenn.trace() as decisions:
        frozen(*inputs)
    assert_taken([decision for decision in decisions if decision.op.startswith(("aggregate", "edge_"))], "GATConv")
    assert [decision.op for decision in decisions].count("aggregate") == len(OPTIONS) + 2  # APPNP takes two steps
    torch.testing.assert_close(pickle.loads(pickle.dumps(frozen))(*inputs), stock(*inputs))


@pytest.mark.filterwarnings("ignore:this frozen model runs none")
def test_a_frozen_layer_runs_its_hooks():
    layer = gnn.GCNConv(1, 1)
    torch.nn.init.ones_(layer.lin.weight)
    inputs = (torch.ones(1, 1), torch.zeros(2, 1, dtype=torch.int64))
    assert freeze(layer)(*inputs).item() == 1
    layer.register_message_forward_hook(lambda module, inputs, output: 10 * output)
    assert freeze(layer)(*inputs).item() == 10


def _gradients_of_one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    x, edge_index = graph()
    model = torch.nn.parallel.DistributedDataParallel(accelerate(two_layers()))
    for _ in range(2):  # the second step fails if a parameter went unreduced in the first
        model.zero_grad()
        with sparsenn.trace() as decisions:
            model(x, edge_index[:, rank::2]).sin().sum().backward()
    assert_taken([decision for decision in decisions if decision.op != "linear"], "GATConv")
    torch.save([parameter.grad for parameter in model.parameters()], folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


class TwoLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = gnn.GATConv(WIDTH, 4, heads=2)
        self.second = gnn.SAGEConv(8, 3)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


def two_layers():
    torch.manual_seed(0)
    return TwoLayers().double()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    torch.multiprocessing.spawn(_gradients_of_one_rank, (tmp_path,), nprocs=2)
    x, edge_index = graph()
    model = two_layers()
    loss = sum(model(x, edge_index[:, rank::2]).sin().sum() for rank in range(2)) / 2
    expected = torch.autograd.grad(loss, list(model.parameters()))
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)
