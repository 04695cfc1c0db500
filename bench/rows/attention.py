"""Attention with learned biases, on small and half-precision inputs, and on very many heads."""

import math

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F

import sparsenn
import workloads as w
from harness import Sides, assert_agree, row
from peers import torch_step


def small_call(shape):
    arrays = [w.normal(shape, seed=seed) for seed in range(3)]
    tensors = list(map(torch.from_numpy, arrays))
    return Sides(lambda: w.attend(*arrays), {"PyTorch": lambda: F.scaled_dot_product_attention(*tensors)})


def backward_only(shape):
    """Both sides have run forward already."""
    dy, *arrays = (w.normal(shape, seed=seed) for seed in range(4))
    _, backward = sparsenn.vjp(w.attend, *arrays)
    leaves, upstream = [torch.from_numpy(x).requires_grad_() for x in arrays], torch.from_numpy(dy)
    output = F.scaled_dot_product_attention(*leaves)
    peers = {"PyTorch": lambda: torch.autograd.grad(output, leaves, upstream, retain_graph=True)}
    return Sides(lambda: backward(dy), peers)


def half_decoding(heads, filled, capacity, width):
    """We are given the whole cache and its filled length, and PyTorch the filled slice."""
    lengths = (1, capacity, capacity)
    q, k, v = (w.normal((1, heads, length, width), seed=seed).astype(np.float16) for seed, length in enumerate(lengths))
    tensors = [torch.from_numpy(x[:, :, :filled]) for x in (q, k, v)]

    def ours():
        return w.attend(q, k, v, is_causal=True, query_offset=filled - 1)

    def check_to_half_precision():
        expected = F.scaled_dot_product_attention(*[x.double() for x in tensors]).numpy()
        assert abs(ours() - expected).max() <= 1e-3 * abs(expected).max()

    return Sides(ours, {"PyTorch": lambda: F.scaled_dot_product_attention(*tensors)}, check=check_to_half_precision)


def learned_bias_step(shape, p):
    dy, *arrays = (w.normal(shape, seed=seed) for seed in range(4))
    arrays.append(w.normal((1, shape[1], shape[2], shape[2]), seed=4))

    def ours():
        return sparsenn.vjp(w.attend, *arrays, dropout_p=p, seed=1)[1](dy, need_dbias=True)

    def check_under_our_mask():
        factors = torch.from_numpy(sparsenn.dropout(np.ones((*shape[:3], shape[2]), np.float32), p, seed=1))

        def plain(q, k, v, bias):
            return ((q @ k.mT / math.sqrt(shape[3]) + bias).softmax(-1) * factors) @ v

        assert_agree(ours(), torch_step(plain, dy, *arrays)())

    theirs = torch_step(lambda *leaves: F.scaled_dot_product_attention(*leaves, dropout_p=p), dy, *arrays)
    return Sides(ours, {"PyTorch": theirs}, check=check_under_our_mask)


def graph_step(nodes, degree, heads, width):
    """PyTorch Geometric holds (nodes, heads, width) and (edges, heads), and we the same with the heads first."""
    from torch_geometric.utils import scatter, softmax

    rng = np.random.default_rng(0)
    neighbours = np.sort(rng.integers(nodes - degree + 1, size=(nodes, degree))) + np.arange(degree)  # all different
    entries = (np.ones(neighbours.size, bool), neighbours.ravel().astype(np.int32), np.arange(nodes + 1) * degree)
    edges = sp.csr_array(entries, (nodes, nodes))
    targets, sources = (torch.from_numpy(ends.astype(np.int64)) for ends in edges.nonzero())
    dy, q, k, v = (w.normal((heads, nodes, width), seed=seed) for seed in range(4))
    bias = w.normal((heads, edges.nnz), seed=4)

    def ours():
        return sparsenn.vjp(w.attend, q, k, v, edges, edge_bias=bias)[1](dy, need_dbias=True)

    def message_passing(q, k, v, bias):
        scores = (q.index_select(0, targets) * k.index_select(0, sources)).sum(-1) / math.sqrt(width) + bias
        weights = softmax(scores, targets, num_nodes=nodes)
        return scatter(weights.unsqueeze(-1) * v.index_select(0, sources), targets, dim_size=nodes)

    theirs = torch_step(message_passing, *[np.ascontiguousarray(x.swapaxes(0, 1)) for x in (dy, q, k, v, bias)])

    def check_with_heads_first():
        assert_agree(ours(), [gradient.transpose(0, 1) for gradient in theirs()])

    return Sides(ours, {"PyTorch Geometric": theirs}, check=check_with_heads_first)


TABLES = {
    "ops": [
        row("attention on (1, 4, 16, 16): call overhead", 1.2, small_call, (1, 4, 16, 16)),
        row("attention step on (2, 8, 512, 64), learned bias, dropout 0.1", 3, learned_bias_step, (2, 8, 512, 64), 0.1),
        row("attention step, 20,000 nodes of 16 edges, 4 heads of 16, edge bias", 6, graph_step, 20_000, 16, 4, 16),
    ],
    "other shapes": [
        row("attention backward (20000, 4, 8, 16)", 0.9, backward_only, (20_000, 4, 8, 16)),
        row("attention backward (512, 3, 49, 32)", 0.9, backward_only, (512, 3, 49, 32)),
        row("attention, float16 decoding, 256 of 8,192 keys filled", 0.9, half_decoding, 32, 256, 8192, 64),
    ],
}
