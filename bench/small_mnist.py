"""A small network of pools and two linear layers, on MNIST digits held as CSR."""

import numpy as np

import sparsenn

BATCH, HIDDEN, DROPOUT, RATE = 100, 1024, 0.2, 0.3


def initial_layers(rng):
    shapes = [(HIDDEN, 14 * 14), (10, HIDDEN // 2)]
    return [
        (rng.standard_normal(shape, np.float32) * shape[1] ** -0.5, np.zeros(shape[0], np.float32)) for shape in shapes
    ]


def forward(images, layers, p=0.0, seed=None):
    """The class probabilities, and a function from their gradient to each layer's."""
    x = sparsenn.max_pool2d(images, 2, input_shape=(-1, 1, 28, 28))  # CSR in, CSR out
    x, hidden = sparsenn.vjp(sparsenn.linear, x, *layers[0])
    x, pool = sparsenn.vjp(sparsenn.max_pool1d, x, 2)
    x, relu = sparsenn.vjp(sparsenn.relu, x)
    x, dropout = sparsenn.vjp(sparsenn.dropout, x, p, seed=seed)
    x, output = sparsenn.vjp(sparsenn.linear, x, *layers[1])
    probabilities, softmax = sparsenn.vjp(sparsenn.softmax, x)

    def backward(dy):
        dy, *last = output(softmax(dy))
        _, *first = hidden(pool(relu(dropout(dy))), need_dx=False)
        return first, last

    return probabilities, backward


def train_epoch(batches, layers, rng, p=DROPOUT):
    for images, labels in batches:
        probabilities, backward = forward(images, layers, p, seed=rng.integers(2**63))
        dy, right = np.zeros_like(probabilities), (np.arange(len(labels)), labels)
        dy[right] = -RATE / len(labels) / np.maximum(probabilities[right], 1e-20)  # cross-entropy
        for layer, steps in zip(layers, backward(dy), strict=True):
            for parameter, step in zip(layer, steps, strict=True):
                parameter -= step
