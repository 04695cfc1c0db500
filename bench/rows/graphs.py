"""A training step of one of PyTorch Geometric's layers under `accelerate`, unless a row says otherwise.

The graph has 50,000 nodes of 128 channels, and 700,000 shuffled edges whose sources follow a power law. We are given an
`edge_index`, and sort it within each step. The peer's best form is a CSR matrix, made beforehand, or `torch.compile`.
"""

import copy
import subprocess
import sys
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch
from torch import nn
from torch.nn import functional
from torch_geometric import nn as gnn

import sparsenn
import sparsenn.torch
from engines import assert_close_overall
from harness import Sides, row

from .pretrained import print_growth

NODES, EDGES, CHANNELS = 50_000, 700_000, 128
LAYERS = {
    "GCNConv": lambda width: gnn.GCNConv(width, width),
    "SAGEConv with max": lambda width: gnn.SAGEConv(width, width, aggr="max"),
    "GATConv with 4 heads and dropout": lambda width: gnn.GATConv(width, width // 4, heads=4, dropout=0.6),
    "TransformerConv": lambda width: gnn.TransformerConv(width, width // 4, heads=4),
    "GATv2Conv with 4 heads": lambda width: gnn.GATv2Conv(width, width // 4, heads=4),
}
_GAT = "GATConv with 4 heads and dropout"


@cache
def power_law_edges(nodes, count):
    """Distinct edges without loops, so that a CSR matrix holds the same graph. A source's share is rank ** -0.8."""
    rng = np.random.default_rng(0)
    shares = np.arange(1, nodes + 1) ** -0.8
    drawn = count * 5 // 4
    sources = rng.permutation(nodes)[rng.choice(nodes, drawn, p=shares / shares.sum())]
    targets = (sources + rng.integers(1, nodes, drawn)) % nodes
    pairs = np.sort(sources * nodes + targets)
    distinct = pairs[np.diff(pairs, prepend=-1) > 0]  # `np.unique` hashes, which takes several times as long
    return np.stack(np.divmod(rng.permutation(distinct)[:count], nodes))


def _as_csr(edge_index, values, nodes):
    return sp.csr_array((values, tuple(edge_index[::-1].astype(np.int32))), (nodes, nodes))


def _as_tensor(matrix, index_type):
    indptr, indices = (torch.from_numpy(part).to(index_type) for part in (matrix.indptr, matrix.indices))
    with warnings.catch_warnings(action="ignore"):  # that CSR tensors are in beta
        return torch.sparse_csr_tensor(indptr, indices, torch.from_numpy(matrix.data), matrix.shape)


def _stepper(model, x, adjacency, dy):
    leaves = [*model.parameters(), *[x] * x.requires_grad]

    def step():
        y = model(x, adjacency)
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    return step


def _checking_without_dropout(models, ours, peers):
    """Each form of a graph orders its edges in its own way, and so would drop others."""

    def check():
        for model in models:
            model.eval()
        for peer in peers.values():
            assert_close_overall(ours(), peer())
        for model in models:
            model.train()

    return check


def _layer_and_inputs(name, nodes, edges, width):
    torch.manual_seed(0)
    x = torch.randn(nodes, width, requires_grad=True)
    return LAYERS[name](width), x, torch.from_numpy(power_law_edges(nodes, edges)), torch.randn(nodes, width)


def print_gat_growth(side):
    """Run in a process of its own, whose peak no earlier step has raised."""
    layer, *inputs = _layer_and_inputs(_GAT, NODES, EDGES, CHANNELS)
    layer = sparsenn.torch.accelerate(layer, enabled=side == "ours")
    _stepper(layer, *_layer_and_inputs(_GAT, 3000, 30_000, CHANNELS)[1:])()
    print_growth(_stepper(layer, *inputs))


def _memory_note():
    def growth(side):
        code = f"from rows.graphs import print_gat_growth; print_gat_growth({side!r})"
        return subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1], text=True).strip()

    return f"A GAT step grows the process by {growth('ours')} with sparsenn, and by {growth('theirs')} without."


def layer_step(name, *, best_form=False, nodes=NODES, edges=EDGES, width=CHANNELS):
    stock, x, edge_index, dy = _layer_and_inputs(name, nodes, edges, width)
    accelerated = sparsenn.torch.accelerate(copy.deepcopy(stock))
    ours = _stepper(accelerated, x, edge_index, dy)
    peers = {"PyTorch Geometric": _stepper(stock, x, edge_index, dy)}
    if best_form:
        matrix = _as_tensor(_as_csr(edge_index.numpy(), np.ones(edges, np.float32), nodes), torch.int64)
        peers = {
            "PyTorch Geometric, CSR": _stepper(stock, x, matrix, dy),
            "torch.compile": _stepper(torch.compile(stock), x, edge_index, dy),
        }
        peers["torch.compile"]()  # the check compiles only for evaluation, and a slow first round would drop this peer
    has_note = name == _GAT and not best_form and nodes == NODES and sys.platform == "linux"
    check = _checking_without_dropout([stock, accelerated], ours, peers)
    return Sides(ours, peers, check=check, note=_memory_note() if has_note else "")


class TwoLayerGAT(nn.Module):
    """The network of the GAT paper, for Cora's 1,433 words and 7 classes."""

    def __init__(self):
        super().__init__()
        self.first = gnn.GATConv(1433, 8, heads=8, dropout=0.6)
        self.second = gnn.GATConv(64, 7, dropout=0.6)

    def forward(self, x, edge_index):
        hidden = self.first(functional.dropout(x, 0.6, self.training), edge_index)
        return self.second(functional.dropout(functional.elu(hidden), 0.6, self.training), edge_index)


def small_gat(nodes, edges):
    torch.manual_seed(0)
    inputs = ((torch.rand(nodes, 1433) < 0.013).float(), torch.from_numpy(power_law_edges(nodes, edges)))
    dy = torch.randn(nodes, 7)
    stock = TwoLayerGAT()
    accelerated = sparsenn.torch.accelerate(copy.deepcopy(stock))
    ours = _stepper(accelerated, *inputs, dy)
    peers = {"PyTorch Geometric": _stepper(stock, *inputs, dy)}
    return Sides(ours, peers, check=_checking_without_dropout([stock, accelerated], ours, peers))


def weighted_sum(channels, *, is_shuffled=False):
    """Every side has indexed the graph beforehand. Shuffled weights are ours to put in order on each call."""
    rng = np.random.default_rng(0)
    edge_index = power_law_edges(NODES, EDGES)
    weight = rng.random(EDGES, np.float32)
    x = rng.standard_normal((NODES, channels), np.float32)
    matrix = _as_csr(edge_index, weight, NODES)
    tensors = (_as_tensor(matrix, torch.int32), torch.from_numpy(x))
    edges = sparsenn.edge_map(edge_index, NODES) if is_shuffled else sparsenn.edge_map(matrix)
    peers = {"SciPy": lambda: matrix @ x, "torch.sparse.mm": lambda: torch.sparse.mm(*tensors)}
    return Sides(lambda: sparsenn.aggregate(x, weight if is_shuffled else None, edges=edges), peers)


def bag_of_words(*, is_frozen):
    torch.manual_seed(0)
    words = sp.random_array((256, 50_000), density=0.001, format="csr", dtype=np.float32, rng=0)
    x = _as_tensor(words, torch.int64)
    labels = torch.randint(20, (256,))
    stock = nn.Sequential(nn.Linear(50_000, 256), nn.ReLU(), nn.Linear(256, 20))
    if is_frozen:
        frozen = sparsenn.torch.freeze(stock)
        return Sides(lambda: frozen(x), {"PyTorch": torch.no_grad()(lambda: stock(x))})

    def step(model):
        model.zero_grad()
        functional.cross_entropy(model(x), labels).backward()
        return [parameter.grad for parameter in model.parameters()]

    accelerated = sparsenn.torch.accelerate(copy.deepcopy(stock))
    return Sides(lambda: step(accelerated), {"PyTorch": lambda: step(stock)})


_FLOORS = {"GCNConv": (5, 1.2), "SAGEConv with max": (6, 1.5), _GAT: (5, 4), "TransformerConv": (5, 3)}
TABLES = {
    "graphs": [
        *[
            row(f"{name}, training step", floor, layer_step, name, headline=True)
            for name, (floor, _) in _FLOORS.items()
        ],
        *[
            row(f"{name}, training step, against the best form", floor, layer_step, name, best_form=True, headline=True)
            for name, (_, floor) in _FLOORS.items()
        ],
        row("GATv2Conv with 4 heads, training step", None, layer_step, "GATv2Conv with 4 heads"),
        row("GCNConv of 16 channels, training step", None, layer_step, "GCNConv", width=16),
        row("GCNConv on 30 nodes and 64 edges, training step", None, layer_step, "GCNConv", nodes=30, edges=64),
        row("two-layer GAT, 2,700 nodes and 10,500 edges, training step", 1.5, small_gat, 2700, 10_500, headline=True),
        row("aggregate, sum, 1 channel", 1, weighted_sum, 1),
        *[row(f"aggregate, sum, {channels} channels", 1.8, weighted_sum, channels) for channels in (16, 128, 512)],
        row("aggregate, sum, 1 channel, shuffled weights", None, weighted_sum, 1, is_shuffled=True),
        row("aggregate, sum, 16 channels, shuffled weights", None, weighted_sum, 16, is_shuffled=True),
        row("bag of words, (256, 50,000) at 0.1%, frozen", 10, bag_of_words, is_frozen=True, headline=True),
        row("bag of words, (256, 50,000) at 0.1%, training step", 1.5, bag_of_words, is_frozen=False, headline=True),
    ]
}
