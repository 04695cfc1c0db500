"""Self-attention and causal convolutions over 4,096 steps, trained in little memory with `sparsenn.autograd`.

A fifth of the steps are marked, and carry a noisy signal; the rest carry a decoy. At each step the network must
report the signal, which takes attention, and what another input was eight steps ago, which takes the convolutions.
"""

import argparse
import math
import sys

import autograd
import autograd.numpy as anp
import numpy as np

import sparsenn.autograd as nn
from adam import Adam

INPUTS, HEADS, WIDTH, BATCH, DELAY = 5, 5, 2, 4, 8
CONVOLUTIONS = [(20, 3, 2), (25, 5, 4), (30, 7, 8)]  # channels, kernel, dilation
LAYERS = [20, 10, 5, 2]
DROPOUT, RATE = 0.2, 0.006


def make_batch(rng, length):
    """Inputs of (batch, length, 5), and targets of (batch, length, 2)."""
    signal, decoy = rng.standard_normal((2, BATCH, 1))
    noise, echoed, *distractions = rng.standard_normal((4, BATCH, length))
    marked = rng.random((BATCH, length)) < 0.2
    x = [np.where(marked, signal, decoy) + 0.3 * noise, 3 * marked, echoed, *distractions]
    y = [np.broadcast_to(signal, marked.shape), np.pad(echoed, [(0, 0), (DELAY, 0)])[:, :length]]
    return np.stack(x, -1, dtype=np.float32), np.stack(y, -1, dtype=np.float32)


def initial_parameters(rng, length):
    """A dict of lists of arrays: the position embedding, and each layer's weight and bias."""

    def layer(*shape, spread=1.0, bias=0.0):
        weight = rng.standard_normal(shape, np.float32) * (spread / math.sqrt(math.prod(shape[1:])))
        return [weight, np.full(shape[0], bias, np.float32)]

    parameters = {"position": [np.zeros((length, INPUTS), np.float32)]}
    parameters["project"] = layer(3 * HEADS * WIDTH, INPUTS, spread=0.3)
    parameters["project"][1][: HEADS * WIDTH] = 2  # all steps start with one query, so the keys learn from them all
    parameters["mix"] = layer(INPUTS, HEADS * WIDTH)
    inputs = INPUTS
    for number, (channels, kernel, _) in enumerate(CONVOLUTIONS):
        parameters[f"norm{number}"] = [np.ones(channels, np.float32), np.zeros(channels, np.float32)]
        parameters[f"conv{number}"], inputs = layer(channels, inputs, kernel), channels
    for number, outputs in enumerate(LAYERS):
        bias = 0.0 if outputs == LAYERS[-1] else 1.0  # so few ReLUs can't afford to start dead
        parameters[f"linear{number}"], inputs = layer(outputs, inputs, bias=bias), outputs
    return parameters


def predict(parameters, x, p=0.0, seed=None):
    batch, length, _ = x.shape
    x = x + parameters["position"][0]
    projected = nn.linear(x, *parameters["project"]).reshape(batch, length, 3 * HEADS, WIDTH)
    query, key, value = anp.split(projected.swapaxes(1, 2), 3, axis=1)  # views, which are read in place
    heads = nn.scaled_dot_product_attention(query, key, value, dropout_p=p, seed=seed)
    x = x + nn.linear(heads.swapaxes(1, 2).reshape(batch, length, -1), *parameters["mix"])
    for number, (channels, _, dilation) in enumerate(CONVOLUTIONS):
        x = nn.conv1d(x, *parameters[f"conv{number}"], padding="causal", dilation=dilation, channels_last=True)
        x = nn.layer_norm(x, channels, *parameters[f"norm{number}"])
    for number in range(len(LAYERS) - 1):
        x = nn.relu(nn.linear(x, *parameters[f"linear{number}"]))
    return nn.linear(x, *parameters[f"linear{len(LAYERS) - 1}"])


def loss(parameters, x, y, p=0.0, seed=None):
    return anp.mean((predict(parameters, x, p, seed) - y) ** 2)


def flattened(parameters):
    return [array for arrays in parameters.values() for array in arrays]


def peak_memory():
    if sys.platform == "win32":
        return "not measured on Windows"
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"{peak / 2 ** (20 if sys.platform == 'darwin' else 10):.0f} MiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--updates", type=int, default=500)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    parameters = initial_parameters(rng, options.length)
    optimiser = Adam(flattened(parameters), RATE)
    for update in range(options.updates):
        error, gradients = autograd.value_and_grad(loss)(parameters, *make_batch(rng, options.length), DROPOUT, update)
        optimiser.rate = RATE * (1 - update / options.updates)
        optimiser.step(flattened(gradients))
        if update % 50 == 0:
            print(f"update {update}: loss {error:.3f}", flush=True)
    tests = [make_batch(rng, options.length) for _ in range(10)]
    error = sum(np.mean((predict(parameters, x) - y) ** 2, (0, 1)) for x, y in tests)
    signal, echo = 1 - error / sum(np.mean(y**2, (0, 1)) for _, y in tests)
    print(f"peak memory of the whole process: {peak_memory()}")
    print(f"held-out variance explained of the signal: {signal:.3f}, and of the echo: {echo:.3f}")
    print(f"the lower of the two: {min(signal, echo):.3f}")


if __name__ == "__main__":
    main()
