"""Activations, norms, log-softmax and cross-entropy."""

import math

import numpy as np
from hypothesis import strategies as st

import sparsenn
from reference import layers as reference

from . import Op, any_shape, with_any_axis


def _record(name, draw, example, **fields):
    functions = [getattr(module, name + suffix) for module in (sparsenn, reference) for suffix in ("", "_backward")]
    return Op(*functions, draw, example, **fields)


def _draw_gelu(draw):
    return {"x": any_shape(draw)}, {"approximate": draw(st.sampled_from(["none", "tanh"]))}


def _norm(name, parameters, **fields):
    def draw_norm(draw):
        shape = any_shape(draw)
        normalized = shape[-draw(st.integers(1, len(shape))) :]
        options = {"normalized_shape": normalized, "eps": draw(st.sampled_from([0.01, 1.0]))}
        return {"x": shape} | dict.fromkeys(parameters, normalized), options

    example = {"x": (6, 36)} | dict.fromkeys(parameters, (36,)), {"normalized_shape": (36,), "eps": 0.01}
    return _record(name, draw_norm, example, saved=("x", "weight"), keeps_weight_pattern=False, **fields)


def _draw_batch_norm(draw):
    shape, channels_last = (
        (draw(st.sampled_from([2, 3, 40])), *draw(st.permutations(any_shape(draw)))),
        draw(st.booleans()),
    )
    channels, training = shape[-1 if channels_last else 1], draw(st.booleans())
    running = (None, None) if training else (np.linspace(-1, 1, channels), np.linspace(0.5, 2, channels))
    options = dict(zip(("running_mean", "running_var"), running, strict=True), training=training, eps=0.01)
    if draw(st.booleans()):
        split = len(shape) - 1 if channels_last and draw(st.booleans()) else 1
        shape, options["input_shape"] = (math.prod(shape[:split]), math.prod(shape[split:])), shape
    return {"x": shape, "weight": (channels,), "bias": (channels,)}, options | {"channels_last": channels_last}


def _draw_cross_entropy(draw):
    """With probabilities as the target. Classes have tests of their own."""
    shape = tuple(draw(st.permutations(any_shape(draw))))
    reduction, smoothing = draw(st.sampled_from(["none", "mean"])), draw(st.sampled_from([0.0, 0.3]))
    return {"x": shape, "target": shape}, {"reduction": reduction, "label_smoothing": smoothing}


_MATRIX, _KEEPS_ZEROS = {"x": (6, 36)}, {"sparse_if": ("x",), "gradient_sparse_if": ("dy",)}
OPS = [
    _record("gelu", _draw_gelu, (_MATRIX, {}), **_KEEPS_ZEROS),
    _record("silu", lambda draw: ({"x": any_shape(draw)}, {}), (_MATRIX, {}), **_KEEPS_ZEROS),
    _norm("layer_norm", ("weight", "bias")),
    _norm("rms_norm", ("weight",), sparse_if=("x",)),
    _record(
        "batch_norm",
        _draw_batch_norm,
        (
            _MATRIX | {"weight": (2,), "bias": (2,)},
            {"running_mean": None, "running_var": None, "training": True, "input_shape": (6, 2, 18)},
        ),
        saved=("x", "weight"),
        keeps_weight_pattern=False,
    ),
    _record("log_softmax", with_any_axis, (_MATRIX, {}), saved=("y",)),
    _record(
        "cross_entropy",
        _draw_cross_entropy,
        (_MATRIX | {"target": (6, 36)}, {"reduction": "none"}),
        saved=("x", "target"),
    ),
]
