"""ReLU, dropout, softmax, pooling, attention and linear, and the models made of them."""

import numpy as np
import torch

import models
import workloads as w
from harness import Sides, assert_agree, row

X, A = (32, 64, 56, 56), (1, 8, 2048, 64)


def transformer_without_dropout():
    torch.manual_seed(0)
    model, text = models.Transformer(), torch.randint(256, (1, 2048))
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)

    def gradients(side):
        optimiser.zero_grad()
        model(text, models.ATTENTIONS[side], 0.0).backward()
        return [parameter.grad for parameter in model.parameters()]

    def step(side):
        gradients(side)
        optimiser.step()

    def check():
        assert_agree(gradients("ours"), gradients("PyTorch"))

    return Sides(lambda: step("ours"), {"PyTorch": lambda: step("PyTorch")}, check=check)


CAPTIONS = {
    "models": "The transformer is in PyTorch, with only its attention swapped: two layers, width 256 and four heads.",
    "linear": "Unless the row gives a shape, `x` is (1024, 2048), with 512 outputs and a Fortran-order weight.",
}

TABLES = {
    "ops": [
        row("ReLU on X", 0.85, w.relu, X, headline=True),
        row("dropout 0.2 on X", 6, w.dropout, X, 0.2),
        row("softmax (4096, 1024)", 0.9, w.softmax, (4096, 1024), headline=True),
        row("softmax backward (4096, 1024)", 0.9, w.softmax_backward, (4096, 1024)),
        row("pool 2×2 on X", 2, w.pool, X, 2, 2, headline=True),
        row("pool 3×3, stride 2, padding 1, on X", 1.3, w.pool, X, 3, 2, 1),
        row("pool 2×2 step on X", 5, w.pool_step, X, 2, 2),
        row("pool 2×2, X as 1% CSR", 8, w.pool_csr, X, 0.01, headline=True),
        row("pool 2×2, X as 1% CSR, against our dense path on the dense copy", 2, w.pool_csr, X, 0.01, True),
        row("pool 2×2 backward, X as 1% CSR, dy on the output's pattern", 25, w.pool_csr_backward, X, 0.01),
        row("sparse softmax step, 20,000² at 0.2%", 12, w.sparse_softmax_step, 20_000, 0.002),
        row("attention on A", 1.05, w.attention, A, headline=True),
        row("attention on A, causal", 1.2, w.attention, A, is_causal=True),
        row("attention step on A", 1.05, w.attention_step, A),
        row("attention step on (8, 12, 128, 64)", 1, w.attention_step, (8, 12, 128, 64)),
        row("attention step on A, dropout 0.1", 3.5, w.attention_step, A, 0.1),
        row("attention step on (1, 5, 4096, 2), dropout 0.2", 10, w.attention_step, (1, 5, 4096, 2), 0.2),
        row("attention on A, random 1% CSR mask", 12, w.masked_attention, A, "csr", headline=True),
        row("attention on A, random 1% mask given dense", 9, w.masked_attention, A, "dense"),
        row("attention on A, window=(64, 64)", 7, w.masked_attention, A, "window"),
        row("attention, one query, 32 heads, 4,096 keys, width 128", 1, w.attention, (1, 32, 1, 128), 4096),
    ],
    "linear": [
        row("linear, x is 1% CSR", 1.2, w.linear, "csr x", 0.01),
        row("linear, x is dense, 5% nonzero", 2.5, w.linear, "dense", 0.05, headline=True),
        row("linear, x is dense and full", 0.95, w.linear, "dense"),
        row("linear, the weight is 5% CSR", 2, w.linear, "csr weight", 0.05),
        row("linear backward without dx, x is 1% CSR", 1, w.linear_backward, "csr x", 0.01),
        row("linear backward, x is dense, 5% nonzero", 1, w.linear_backward, "dense", 0.05),
        row("linear backward, x is dense and full", 0.95, w.linear_backward, "dense"),
        row("linear backward, the weight is 5% CSR", 1, w.linear_backward, "csr weight", 0.05),
        row("linear backward, dy is dense, 5% nonzero", 1, w.linear_backward, "dense dy", 0.05),
    ],
    "models": [
        row("an epoch of a small MNIST network, from CSR digits", 1.1, models.mnist_epoch),
        row("transformer step, 2,048 tokens, attention dropout 0.1", 2, models.transformer_step, headline=True),
        row("transformer step, 2,048 tokens, no dropout", 1, transformer_without_dropout, headline=True),
        row("the transformer step, against our attention on one thread", 1, models.transformer_step, True),
    ],
    "other shapes": [
        row("ReLU (1001, 777)", 1, w.relu, (1001, 777)),
        row("ReLU on X, float64", 1, w.relu, X, np.float64),
        row("ReLU on X, one thread", 1, w.relu, X, threads=1),
        row("ReLU backward on X", 1, w.relu_backward, X),
        row("ReLU, (4096, 4096) as 5% CSR", 1, w.relu_csr, (4096, 4096), 0.05),
        row("dropout 0.5 (129, 1001), float64", 1, w.dropout, (129, 1001), 0.5, np.float64),
        row("softmax (100000, 10)", 1, w.softmax, (100_000, 10)),
        row("softmax (200000, 3)", 1, w.softmax, (200_000, 3)),
        row("softmax (9999, 77)", 1, w.softmax, (9999, 77)),
        row("softmax (32, 50257)", 1, w.softmax, (32, 50257)),
        row("softmax (128, 1000)", 1, w.softmax, (128, 1000)),
        row("softmax (8, 21, 128, 128), axis 1", 1, w.softmax, (8, 21, 128, 128), 1),
        row("softmax (4096, 1024), axis 0", 1, w.softmax, (4096, 1024), 0),
        row("softmax (512, 500, 3), axis 1", 1, w.softmax, (512, 500, 3), 1),
        row("softmax (2048, 1024), float64", 1, w.softmax, (2048, 1024), -1, np.float64),
        row("softmax (4096, 1024), one thread", 1, w.softmax, (4096, 1024), threads=1),
        row("softmax backward (100000, 10)", 1, w.softmax_backward, (100_000, 10)),
        row("softmax backward (8, 21, 128, 128), axis 1", 1, w.softmax_backward, (8, 21, 128, 128), 1),
        row("pool 3×3, stride 2 (16, 96, 55, 55)", 1, w.pool, (16, 96, 55, 55), 3, 2),
        row("pool 3×3, stride 1, padding 1 (16, 192, 28, 28)", 1, w.pool, (16, 192, 28, 28), 3, 1, 1),
        row("pool 5×5, stride 1, padding 2 (8, 256, 20, 20)", 1, w.pool, (8, 256, 20, 20), 5, 1, 2),
        row("pool 3×3, stride 3 (8, 32, 99, 99)", 1, w.pool, (8, 32, 99, 99), 3, 3),
        row("pool 2×2 (64, 512, 7, 7)", 1, w.pool, (64, 512, 7, 7), 2, 2),
        row("pool 7×7, global (64, 512, 7, 7)", 1, w.pool, (64, 512, 7, 7), 7, 7),
        row("pool 2×2, one image (1, 1, 2000, 3000)", 1, w.pool, (1, 1, 2000, 3000), 2, 2),
        row("pool 1-D, 4 (32, 64, 2001)", 1, w.pool, (32, 64, 2001), 4, 4),
        row("pool 1-D, global (64, 256, 200)", 1, w.pool, (64, 256, 200), 200, 200),
        row("pool 2×2×2 (4, 16, 32, 48, 48)", 1, w.pool, (4, 16, 32, 48, 48), 2, 2),
        row("pool 2×2 on X, float64", 1, w.pool, X, 2, 2, 0, np.float64),
        row("pool 2×2 on X, one thread", 1, w.pool, X, 2, 2, threads=1),
        row("pool 3×3, stride 2, padding 1, step on X", 1, w.pool_step, X, 3, 2, 1),
        row("attention (3, 7, 333, 40)", 1, w.attention, (3, 7, 333, 40)),
        row("attention (64, 8, 20, 32)", 1, w.attention, (64, 8, 20, 32)),
        row("attention (1, 8, 1024, 128), causal", 1, w.attention, (1, 8, 1024, 128), is_causal=True),
        row("attention (16, 12, 197, 64), padded batch", 1, w.masked_attention, (16, 12, 197, 64), "padded"),
        row("attention (2, 8, 512, 64), float bias", 1, w.masked_attention, (2, 8, 512, 64), "bias"),
        row("attention, one query, 32 heads on 8, 4,096 keys", 1, w.attention, (1, 32, 1, 128), 4096, key_heads=8),
        row("attention, four queries, 16 heads, 2,048 keys", 1, w.attention, (1, 16, 4, 64), 2048),
        row("attention (1, 8, 1024, 64), float64", 1, w.attention, (1, 8, 1024, 64), dtype=np.float64),
        row("attention (1, 8, 1024, 64), one thread", 1, w.attention, (1, 8, 1024, 64), threads=1),
        row("attention step (1, 1, 3000, 80), causal", 1, w.attention_step, (1, 1, 3000, 80), is_causal=True),
        row("linear, x is 1% CSR, weight in C order", 1, w.linear, "csr x", 0.01, order="C"),
        row("linear, x (256, 50000) is 0.1% CSR, 100 outputs", 1, w.linear, "csr x", 0.001, (256, 50_000, 100)),
        row("linear, one sample, the weight (4096, 4096) is 5% CSR", 1, w.linear, "csr weight", 0.05, (1, 4096, 4096)),
        row("NumPy products between our ops, (1024, 256)", 1, w.between_products, 256),
        row("NumPy products between our ops, (2048, 512)", 1, w.between_products, 512),
    ],
}
