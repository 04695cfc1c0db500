"""Five-head self-attention with dropout 0.2 on 4,096 steps, in little memory.

A fifth of the steps are marked, and carry a noisy signal; the rest carry a decoy. Every step must report the
signal, which it can only do by attending to the marked ones.
"""

import argparse
import sys

import numpy as np

import sparsenn
from adam import Adam

HEADS, WIDTH, BATCH = 5, 2, 4


def make_batch(rng, length):
    signal, decoy = rng.standard_normal((2, BATCH, 1, 1), np.float32)
    marked = rng.random((BATCH, length, 1)) < 0.2
    values = np.where(marked, signal, decoy) + 0.3 * rng.standard_normal(marked.shape, np.float32)
    return np.concatenate([values, 3 * marked, np.ones_like(values)], axis=-1, dtype=np.float32), signal


def forward(x, weights, p, seed=None):
    length = x.shape[1]
    projected, project = sparsenn.vjp(sparsenn.linear, x, weights[0])
    q, k, v = projected.reshape(BATCH, length, 3, HEADS, WIDTH).transpose(2, 0, 3, 1, 4)  # views, read in place
    heads, attend = sparsenn.vjp(sparsenn.scaled_dot_product_attention, q, k, v, dropout_p=p, seed=seed)
    y, read_out = sparsenn.vjp(sparsenn.linear, heads.swapaxes(1, 2).reshape(BATCH, length, -1), weights[1])

    def backward(dy):
        dheads, last, _ = read_out(dy)
        dqkv = np.stack(attend(dheads.reshape(BATCH, length, HEADS, WIDTH).swapaxes(1, 2)))
        return project(dqkv.transpose(1, 3, 0, 2, 4).reshape(projected.shape), need_dx=False)[1], last

    return y, backward


def peak_memory():
    if sys.platform == "win32":
        return "not measured on Windows"
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"{peak / 2 ** (20 if sys.platform == 'darwin' else 10):.0f} MiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--updates", type=int, default=150)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    weights = [0.2 * rng.standard_normal(shape, np.float32) for shape in [(3 * HEADS * WIDTH, 3), (1, HEADS * WIDTH)]]
    optimiser = Adam(weights, 0.05)
    for update in range(options.updates):
        x, signal = make_batch(rng, options.length)
        y, backward = forward(x, weights, 0.2, seed=update)
        optimiser.rate = 0.05 * (1 - update / options.updates)
        optimiser.step(backward(2 * (y - signal) / y.size))
        if update % 25 == 0:
            print(f"update {update}: loss {np.mean((y - signal) ** 2):.3f}", flush=True)
    tests = [make_batch(rng, options.length) for _ in range(10)]
    error = sum(np.mean((forward(x, weights, 0.0)[0] - signal) ** 2) for x, signal in tests)
    print(f"peak memory of the whole process: {peak_memory()}")
    print(f"held-out variance explained: {1 - error / sum(np.mean(signal**2) for _, signal in tests):.3f}")


if __name__ == "__main__":
    main()
