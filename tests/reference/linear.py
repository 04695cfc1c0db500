"""Linear."""

import math


def linear(x, weight, bias=0):
    return x @ weight.T + bias


def linear_backward(dy, x, weight, bias=0):
    rows = math.prod(x.shape[:-1])
    flat = dy.reshape(rows, len(weight))
    return dy @ weight, flat.T @ x.reshape(rows, x.shape[-1]), flat.sum(axis=0)
