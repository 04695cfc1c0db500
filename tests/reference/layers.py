"""Activations, norms, log-softmax and cross-entropy."""

import numpy as np
import scipy.special

from .softmax import softmax


def _gelu_gate(x, approximate):
    """The gate and its slope."""
    if approximate == "none":
        return scipy.special.ndtr(x), np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
    twice = 2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)
    slope = 2 * np.sqrt(2 / np.pi) * (1 + 3 * 0.044715 * x**2)
    return scipy.special.expit(twice), scipy.special.expit(twice) * scipy.special.expit(-twice) * slope


def gelu(x, approximate="none"):
    return x * _gelu_gate(x, approximate)[0]


def gelu_backward(dy, x, approximate="none"):
    gate, slope = _gelu_gate(x, approximate)
    return dy * (gate + x * slope)


def silu(x):
    return x * scipy.special.expit(x)


def silu_backward(dy, x):
    return dy * scipy.special.expit(x) * (1 + x * scipy.special.expit(-x))


def _normalized(x, normalized_shape, eps, is_centred):
    axes = tuple(range(-np.size(normalized_shape), 0))
    centred = x - is_centred * x.mean(axes, keepdims=True)
    deviation = np.sqrt((centred**2).mean(axes, keepdims=True) + eps)
    return centred / deviation, deviation, axes


def _norm_backward(dy, x, normalized_shape, weight, eps, is_centred):
    y, deviation, axes = _normalized(x, normalized_shape, eps, is_centred)
    slope, rows = dy * weight, tuple(range(x.ndim - len(axes)))
    dx = slope - is_centred * slope.mean(axes, keepdims=True) - y * (slope * y).mean(axes, keepdims=True)
    return dx / deviation, (dy * y).sum(rows), dy.sum(rows)


def layer_norm(x, normalized_shape, weight=1, bias=0, eps=1e-5):
    return _normalized(x, normalized_shape, eps, True)[0] * weight + bias


def layer_norm_backward(dy, x, normalized_shape, weight=1, bias=0, eps=1e-5):
    return _norm_backward(dy, x, normalized_shape, weight, eps, True)


def rms_norm(x, normalized_shape, weight=1, *, eps):
    return _normalized(x, normalized_shape, eps, False)[0] * weight


def rms_norm_backward(dy, x, normalized_shape, weight=1, *, eps):
    return _norm_backward(dy, x, normalized_shape, weight, eps, False)[:2]


def log_softmax(x, axis=-1):
    return scipy.special.log_softmax(x, axis)


def log_softmax_backward(dy, x, axis=-1):
    return dy - softmax(x, axis) * dy.sum(axis, keepdims=True)


def _shares(x, target, weight, ignore_index, reduction, label_smoothing):
    """Each class's share of its row's loss with the classes last, and the divisor of a reduced loss."""
    axis = min(x.ndim - 1, 1)
    classes, weight = x.shape[axis], np.ones(x.shape[axis]) if weight is None else weight
    if np.shape(target) == x.shape:
        probabilities, counts = np.moveaxis(target, axis, -1), 1
        divisor = x.size // classes
    else:
        counts = (np.asarray(target) != ignore_index)[..., None]
        probabilities = (np.asarray(target)[..., None] == np.arange(classes)) * counts
        divisor = (probabilities * weight).sum()
    shares = (probabilities * (1 - label_smoothing) + label_smoothing / classes) * weight * counts
    return np.moveaxis(shares, -1, axis), axis, divisor if reduction == "mean" else 1


def cross_entropy(x, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0):
    shares, axis, divisor = _shares(x, target, weight, ignore_index, reduction, label_smoothing)
    losses = -(shares * log_softmax(x, axis)).sum(axis)
    return np.asarray(losses if reduction == "none" else losses.sum() / divisor)


def cross_entropy_backward(dy, x, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0):
    shares, axis, divisor = _shares(x, target, weight, ignore_index, reduction, label_smoothing)
    slope = np.expand_dims(dy, axis) if reduction == "none" else dy / divisor
    return slope * (softmax(x, axis) * shares.sum(axis, keepdims=True) - shares)


def _by_channel(x, channels_last, input_shape):
    """(values, channels), and the function that undoes that."""
    tensor = x.reshape(input_shape or x.shape)
    last = tensor if channels_last else np.moveaxis(tensor, 1, -1)

    def restored(y):
        return (y.reshape(last.shape) if channels_last else np.moveaxis(y.reshape(last.shape), -1, 1)).reshape(x.shape)

    return last.reshape(-1, last.shape[-1]), restored


def batch_norm(
    x, running_mean, running_var, weight=1.0, bias=0.0, training=False, eps=1e-5, channels_last=False, input_shape=None
):
    x, restored = _by_channel(x, channels_last, input_shape)
    mean, variance = (x.mean(0), x.var(0)) if training else (running_mean, running_var)
    return restored((x - mean) / np.sqrt(variance + eps) * weight + bias)


def batch_norm_backward(
    dy,
    x,
    running_mean,
    running_var,
    weight=1.0,
    bias=0.0,
    training=False,
    eps=1e-5,
    channels_last=False,
    input_shape=None,
):
    (x, restored), (dy, _) = (_by_channel(each, channels_last, input_shape) for each in (x, dy))
    mean, variance = (x.mean(0), x.var(0)) if training else (running_mean, running_var)
    normalized = (x - mean) / np.sqrt(variance + eps)
    slope = dy - dy.mean(0) - normalized * (dy * normalized).mean(0) if training else dy
    return restored(slope * weight / np.sqrt(variance + eps)), (dy * normalized).sum(0), dy.sum(0)
