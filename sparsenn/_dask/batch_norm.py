"""Batch norm. In training, Dask reduces the whole batch to its statistics, and each block is normalised by those."""

import math
from typing import Any

import numpy as np

from .._arguments import real
from .._ops.norms.batch_drafts import batch_of, require_several_values
from .._ops.windows import Unflattened
from .._planning.splits import Channels
from .call import LazyCall
from .chunks import Lazy, is_sparse, to_dense
from .rules import by_samples

_RUNNING = ("running_mean", "running_var")


def _dense(x: Lazy) -> Lazy:
    return x.map_blocks(to_dense, dtype=x.dtype, meta=np.empty((0,) * x.ndim, x.dtype)) if is_sparse(x) else x


def _statistics(x: Lazy, tensor: Unflattened) -> tuple[Lazy, Lazy]:
    """The mean and the variance, in float64."""
    if not x.size:
        return np.zeros(tensor.channels), np.ones(tensor.channels)
    channel_axis = len(tensor.shape) - 1 if tensor.channels_last else 1
    others = tuple(axis for axis in range(len(tensor.shape)) if axis != channel_axis)
    wide = _dense(x).astype(np.float64).reshape(tensor.shape)
    return wide.mean(others), wide.var(others)


def by_channels(call: LazyCall, split: Channels) -> Any:
    missing = {name: call.arrays.pop(name) for name in _RUNNING if call.arrays[name] is None}
    call.options |= missing
    x, layout = call.make_lazy()["x"], {name: call.options[name] for name in ("channels_last", "input_shape")}
    tensor = batch_of(x.shape, **layout)
    if not call.options["training"]:
        return by_samples(call, tensor, split.shared)
    if len(missing) < 2 and not call.is_backward:
        raise ValueError(
            "a lazy result can't update running_mean and running_var; pass None for both, and update them from "
            "x.mean and x.var"
        )
    require_several_values(tensor)
    call.options["training"] = False
    if len(missing) < 2:
        by_samples(call, tensor, split.shared)  # only to check those arrays
    mean, variance = _statistics(x, tensor)
    call.options = {name: value for name, value in call.options.items() if name not in _RUNNING}
    call.arrays |= {"running_mean": mean, "running_var": variance}
    results = by_samples(call, tensor, split.shared)
    if not call.is_backward:
        return results

    # The statistics' own gradients take a batch norm of `x` from `dx`. The two may nearly cancel, so both are float64.
    call.arrays["dy"] = call.arrays["dy"].astype(np.float64)
    (dx, dweight, dbias), eps = by_samples(call, tensor, split.shared), real("eps", call.options["eps"])
    scale = _dense(call.arrays["weight"]) if "weight" in call.arrays else 1
    scale = scale / np.sqrt(variance + eps) / max(math.prod(tensor.batch + tensor.spatial), 1)
    pull = call.spec.forward(x, mean, variance, scale * dweight, scale * dbias, eps=eps, **layout)
    return tuple([gradient.astype(results[0].dtype) for gradient in (dx - pull, dweight, dbias)])
