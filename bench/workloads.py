"""Builders for each kind of row. Every side starts from the same data, in the form that suits it."""

import math
from functools import lru_cache, partial

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F

import sparsenn
from harness import Sides, assert_agree
from peers import best_product, in_torch_layouts, onnx_op, threaded_copy, torch_call, torch_step

attend = sparsenn.scaled_dot_product_attention


@lru_cache(maxsize=6)
def _drawn(shape, dtype, density, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape, dtype)
    return x if density == 1 else np.where(rng.random(shape, np.float32) < density, x, 0)


def normal(shape, dtype=np.float32, density=1.0, seed=0):
    """A new array each time. A row is built several times, and copying is quicker than drawing again."""
    return _drawn(tuple(shape) if np.iterable(shape) else shape, dtype, density, seed).copy()


def step(op, dy, *args, **kwargs):
    return lambda: sparsenn.vjp(op, *args, **kwargs)[1](dy)


def relu(shape, dtype=np.float32):
    x = normal(shape, dtype)
    tensor, node = torch.from_numpy(x), onnx_op("Relu", x)
    peers = {"PyTorch": lambda: F.relu(tensor), "ONNX Runtime": lambda: node(x), "NumPy": lambda: np.maximum(x, 0)}
    return Sides(lambda: sparsenn.relu(x), peers, threaded_copy(2 * x.nbytes))


def relu_backward(shape):
    dy, x = normal(shape, seed=1), normal(shape)
    tensors = torch.from_numpy(dy), torch.from_numpy(x)
    peers = {"PyTorch": lambda: torch.ops.aten.threshold_backward(*tensors, 0), "NumPy": lambda: dy * (x > 0)}
    return Sides(lambda: sparsenn.relu_backward(dy, x), peers, threaded_copy(3 * x.nbytes))


def relu_csr(shape, density):
    x = sp.csr_array(normal(shape, density=density))

    def by_hand():
        y = sp.csr_array((np.maximum(x.data, 0), x.indices.copy(), x.indptr.copy()), shape=shape)
        y.eliminate_zeros()
        return y

    return Sides(lambda: sparsenn.relu(x), {"SciPy": by_hand})


def dropout(shape, p, dtype=np.float32):
    x, rng = normal(shape, dtype), np.random.default_rng(0)
    tensor = torch.from_numpy(x)
    calls = {
        "PyTorch": lambda: F.dropout(tensor, p),
        "NumPy": lambda: x * (rng.random(shape, np.float32) >= p) * dtype(1 / (1 - p)),
    }

    def check():
        for y in (sparsenn.dropout(x, p), *(np.asarray(call()) for call in calls.values())):
            assert abs(np.mean(y == 0) - p) < 5 / math.sqrt(x.size)
            assert_agree(y, np.where(y == 0, 0, x / (1 - p)))

    return Sides(lambda: sparsenn.dropout(x, p), calls, threaded_copy(2 * x.nbytes), check)


def softmax(shape, axis=-1, dtype=np.float32):
    x = normal(shape, dtype)
    tensor, node = torch.from_numpy(x), onnx_op("Softmax", x, axis=axis)
    peers = {"PyTorch": lambda: F.softmax(tensor, axis), "ONNX Runtime": lambda: node(x)}
    return Sides(lambda: sparsenn.softmax(x, axis), peers, threaded_copy(2 * x.nbytes))


def softmax_backward(shape, axis=-1):
    dy, y = normal(shape, seed=1), sparsenn.softmax(normal(shape), axis)
    tensors = torch.from_numpy(dy), torch.from_numpy(y)
    peers = {"PyTorch": lambda: torch._softmax_backward_data(*tensors, axis, torch.float32)}
    return Sides(lambda: sparsenn.softmax_backward(dy, y, axis), peers, threaded_copy(3 * y.nbytes))


def sparse_softmax_step(side, density):
    x = sp.random_array((side, side), density=density, format="csr", dtype=np.float32, rng=0)
    dy = sp.csr_array((normal(x.nnz), x.indices.copy(), x.indptr.copy()), shape=x.shape)
    leaf, upstream = (
        torch.sparse_coo_tensor(np.stack(a.tocoo().coords), a.data, a.shape, check_invariants=True).coalesce()
        for a in (x, dy)
    )
    leaf.requires_grad_()
    peers = {"PyTorch": lambda: torch.autograd.grad(torch.sparse.softmax(leaf, 1), leaf, upstream)}
    return Sides(step(sparsenn.sparse_softmax, dy, x), peers)


def _pools(x, kernel, stride, padding):
    axes = x.ndim - 2
    node = onnx_op("MaxPool", x, kernel_shape=[kernel] * axes, strides=[stride] * axes, pads=[padding] * 2 * axes)
    return getattr(sparsenn, f"max_pool{axes}d"), getattr(F, f"max_pool{axes}d"), node


def _pool_peers(x, kernel, stride, padding):
    _, theirs, node = _pools(x, kernel, stride, padding)
    peers = in_torch_layouts(partial(torch_call, lambda tensor: theirs(tensor, kernel, stride, padding)), x)
    return peers | {"ONNX Runtime": lambda: node(x)}


def pool(shape, kernel, stride, padding=0, dtype=np.float32):
    x = normal(shape, dtype)
    ours, _, node = _pools(x, kernel, stride, padding)
    peers = _pool_peers(x, kernel, stride, padding)
    return Sides(lambda: ours(x, kernel, stride, padding), peers, threaded_copy(x.nbytes + node(x).nbytes))


def pool_step(shape, kernel, stride, padding=0):
    x = normal(shape)
    ours, theirs, node = _pools(x, kernel, stride, padding)
    dy = normal(node(x).shape, seed=1)
    peers = in_torch_layouts(partial(torch_step, lambda leaf: theirs(leaf, kernel, stride, padding)), dy, x)
    return Sides(step(ours, dy, x, kernel, stride, padding), peers, threaded_copy(3 * x.nbytes + 2 * dy.nbytes))


def pool_csr(shape, density, against_our_dense=False):
    """The peers are given the dense array."""
    full = normal(shape, density=density)
    x, peers = sp.csr_array(full.reshape(shape[0], -1)), _pool_peers(full, 2, 2, 0)
    if against_our_dense:
        peers = {"our dense path": lambda: sparsenn.max_pool2d(full, 2)}
    return Sides(lambda: sparsenn.max_pool2d(x, 2, input_shape=shape), peers)


def pool_csr_backward(shape, density):
    """PyTorch is given the dense arrays, and the indices from its forward pass."""
    full = normal(shape, density=density)
    x = sp.csr_array(full.reshape(shape[0], -1))
    dy = sparsenn.max_pool2d(x, 2, input_shape=shape)
    dy.data = normal(dy.nnz, seed=1)

    def backward_only(dy, x):
        leaf, upstream = torch.from_numpy(x).requires_grad_(), torch.from_numpy(dy)
        y = F.max_pool2d(leaf, 2)
        return lambda: torch.autograd.grad(y, leaf, upstream, retain_graph=True)

    peers = in_torch_layouts(backward_only, dy.toarray().reshape(*shape[:2], shape[2] // 2, -1), full)
    return Sides(lambda: sparsenn.max_pool2d_backward(dy, x, 2, input_shape=shape), peers)


def _heads(shape, keys=None, dtype=np.float32, key_heads=None):
    key_shape = (shape[0], key_heads or shape[1], keys or shape[2], shape[3])
    return normal(shape, dtype), normal(key_shape, dtype, seed=1), normal(key_shape, dtype, seed=2)


def attention(shape, keys=None, is_causal=False, dtype=np.float32, key_heads=None):
    arrays = _heads(shape, keys, dtype, key_heads)
    tensors, options = [torch.from_numpy(x) for x in arrays], {"is_causal": is_causal, "enable_gqa": bool(key_heads)}
    peers, limit = {"PyTorch": lambda: F.scaled_dot_product_attention(*tensors, **options)}, None
    if dtype == np.float32:
        node = onnx_op("Attention", *arrays, is_causal=int(is_causal))
        peers["ONNX Runtime"] = lambda: node(*arrays)
        flops = 4 * math.prod(shape) * arrays[1].shape[2] / (1 + is_causal)
        limit = threaded_copy(2 * arrays[1].nbytes) if shape[2] == 1 else best_product(flops)
    return Sides(lambda: attend(*arrays, **options), peers, limit)


def masked_attention(shape, kind):
    arrays, length = _heads(shape), shape[2]
    distance = np.arange(length)[:, None] - np.arange(length)
    if kind == "window":
        mask, options = abs(distance) <= 64, {"window": (64, 64)}
    elif kind == "padded":
        mask = np.arange(length) < np.linspace(length / 2, length, shape[0]).reshape(-1, 1, 1, 1)
    elif kind == "bias":
        mask = normal((shape[1], length, length))[None]
    else:
        mask = np.random.default_rng(0).random((length, length)) < 0.01
    if kind != "window":
        options = {"attn_mask": sp.csr_array(mask) if kind == "csr" else mask}
    tensors = [torch.from_numpy(x) for x in (*arrays, mask)]
    return Sides(lambda: attend(*arrays, **options), {"PyTorch": lambda: F.scaled_dot_product_attention(*tensors)})


def attention_step(shape, p=0.0, is_causal=False, dtype=np.float32):
    arrays, dy = _heads(shape, dtype=dtype), normal(shape, dtype, seed=3)
    theirs = torch_step(
        lambda *leaves: F.scaled_dot_product_attention(*leaves, dropout_p=p, is_causal=is_causal), dy, *arrays
    )
    ours = step(attend, dy, *arrays, dropout_p=p, is_causal=is_causal, seed=1)

    def check_under_our_mask():
        factors = torch.from_numpy(sparsenn.dropout(np.ones((*shape[:3], shape[2]), np.float32), p, seed=1))
        plain = torch_step(lambda q, k, v: ((q @ k.mT / math.sqrt(shape[3])).softmax(-1) * factors) @ v, dy, *arrays)
        assert_agree(ours(), plain())

    limit = (
        best_product(14 * math.prod(shape) * shape[2] / (1 + is_causal))
        if shape[3] >= 16 and dtype == np.float32
        else None
    )
    return Sides(ours, {"PyTorch": theirs}, limit, check_under_our_mask if p else None)


def _layer(batch, inputs, outputs, x_density, weight_density, order):
    x = normal((batch, inputs), density=x_density)
    return x, np.asarray(normal((outputs, inputs), density=weight_density, seed=1), order=order)


def _torch_csr(x):
    return torch.sparse_csr_tensor(
        *map(torch.from_numpy, (x.indptr, x.indices, x.data)), x.shape, check_invariants=True
    )


def linear(kind, density=1.0, shape=(1024, 2048, 512), order="F"):
    x, weight = _layer(*shape, *((1, density) if kind == "csr weight" else (density, 1)), order)
    x_tensor, weight_tensor = torch.from_numpy(x), torch.from_numpy(weight)
    peers = {"NumPy": lambda: x @ weight.T, "PyTorch": lambda: F.linear(x_tensor, weight_tensor)}
    if kind == "dense" or (kind == "csr x" and density > 0.02):
        node = onnx_op("MatMul", x, constants=[weight.T])
        peers["ONNX Runtime"] = lambda: node(x)
    if kind == "dense":
        return Sides(lambda: sparsenn.linear(x, weight), peers)
    stored = sp.csr_array(x if kind == "csr x" else weight)
    tensor = _torch_csr(stored)
    if kind == "csr x":
        if density <= 0.2:  # beyond that they take many times as long as a dense product
            peers |= {"PyTorch CSR": lambda: tensor @ weight_tensor.T, "SciPy": lambda: stored @ weight.T}
        return Sides(lambda: sparsenn.linear(stored, weight), peers)
    peers |= {"PyTorch CSR": lambda: (tensor @ x_tensor.T).T, "SciPy": lambda: x @ stored.T}
    return Sides(lambda: sparsenn.linear(x, stored), peers)


def linear_backward(kind, density=1.0, shape=(1024, 2048, 512)):
    x, weight = _layer(
        *shape, density if kind in ("csr x", "dense") else 1, density if kind == "csr weight" else 1, "F"
    )
    dy = normal((shape[0], shape[2]), density=density if kind == "dense dy" else 1, seed=2)
    if kind == "csr x":  # a first layer: its input needs no gradient
        stored = sp.csr_array(x)
        peers = {"NumPy": lambda: (dy.T @ x, dy.sum(0)), "SciPy": lambda: ((stored.T @ dy).T, dy.sum(0))}
        return Sides(lambda: sparsenn.linear_backward(dy, stored, weight, need_dx=False)[1:], peers)
    if kind == "csr weight":
        stored, kept = sp.csr_array(weight), weight != 0
        return Sides(
            lambda: sparsenn.linear_backward(dy, x, stored),
            {"NumPy": lambda: (dy @ weight, (dy.T @ x) * kept, dy.sum(0))},
        )
    return Sides(lambda: sparsenn.linear_backward(dy, x, weight), {"NumPy": lambda: (dy @ weight, dy.T @ x, dy.sum(0))})


def convolution(kind, density, shape=(16, 28, 28, 128)):
    """3×3 with padding 1, to as many channels. We are given channels last, and a peer its own dense layout."""
    x, weight = normal(shape, density=density), normal((shape[-1], shape[-1], 3, 3), seed=1)
    first = np.ascontiguousarray(np.moveaxis(x, -1, 1))
    node = onnx_op("Conv", first, constants=[weight], pads=[1] * 4)
    peers = in_torch_layouts(partial(torch_call, partial(F.conv2d, padding=1)), first, weight)
    peers["ONNX Runtime"] = lambda: node(first)
    held = sp.csr_array(x.reshape(-1, shape[-1])) if kind == "csr x" else x

    def ours():
        return sparsenn.conv2d(held, weight, padding=1, channels_last=True, input_shape=shape)

    def check():
        for peer in peers.values():
            assert_agree(np.moveaxis(ours().reshape(shape), -1, 1), peer())

    return Sides(ours, peers, check=check)


def between_products(side):
    """BLAS's idle threads spin, so a second thread of ours could do more harm than good."""
    x, weight = normal((4 * side, side)), normal((side, side), seed=1) / math.sqrt(side)

    def loop(threads):
        sparsenn.set_num_threads(threads)
        y = x
        for seed in range(4):
            y = sparsenn.softmax(sparsenn.dropout(sparsenn.relu(y @ weight), 0.2, seed=seed))
        return y

    return Sides(lambda: loop(2), {"our ops on one thread": lambda: loop(1)})
