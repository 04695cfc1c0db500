"""Softmax."""

import numpy as np


def softmax(x, axis=-1):
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    weights = np.exp(x - np.where(peak == -np.inf, 0, peak))
    total = weights.sum(axis, keepdims=True)
    return weights / np.where(total == 0, 1, total)


def sparse_softmax(x, axis=-1):
    """The nonzeros stand for the stored entries."""
    return np.where(x != 0, softmax(np.where(x != 0, x, -np.inf), axis), 0)


def softmax_gradient(dy, y, axis=-1):
    dy = np.where(y == 0, 0, dy)
    return np.where(y == 0, 0, y * (dy - (dy * y).sum(axis, keepdims=True)))


def softmax_backward(dy, x, axis=-1):
    return softmax_gradient(dy, softmax(x, axis), axis)


def sparse_softmax_backward(dy, x, axis=-1):
    return softmax_gradient(dy, sparse_softmax(x, axis), axis)
