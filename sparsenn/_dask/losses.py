"""How a loss is cut between samples. A mean divides by a total that no one block knows."""

import math
from functools import partial
from typing import Any

import numpy as np

from .._planning.splits import Losses
from .._storage.operands import require_shape
from .call import Cut, LazyCall
from .chunks import Lazy, chunks_keeping_whole, fitted, to_dense
from .graph import Mapped


def _weight_of_classes(target: Any, ignore_index: int, weight: Any = None) -> Any:
    classes = to_dense(target)
    counted = classes[classes != ignore_index]
    if weight is None:
        return np.array(counted.size, np.float64)
    return np.array(np.take(to_dense(weight), counted, mode="clip").sum(dtype=np.float64))  # the op checks the range


def _divisor(call: LazyCall, cut: Cut, shape: tuple[int, ...], split: Losses) -> Lazy | int:
    target = cut.aligned["target"]
    if target.ndim == cut.aligned["x"].ndim:  # probabilities
        return math.prod(shape)
    count = partial(_weight_of_classes, ignore_index=call.options["ignore_index"])
    shared = {name: call.arrays[name] for name in split.shared if name in call.arrays}
    return Mapped(count, tuple(map(len, cut.grid)), {"target": target}, shared).summed(0, np.empty(()), ())


def by_samples(call: LazyCall, split: Losses) -> Any:
    reduction = call.options["reduction"]
    arrays, (example,) = call.make_lazy(*split.shared, *["dy"] * (reduction != "none")), call.try_out()
    x = arrays["x"]
    shape = (*x.shape[:1], *x.shape[2:]) if x.ndim > 1 else ()  # of the losses
    whole = range(x.ndim > 1, x.ndim)
    for name in arrays.keys() - {"x"}:
        is_like_x = name == "target" and arrays[name].ndim == x.ndim
        require_shape(name, arrays[name], *((x.shape, "x") if is_like_x else (shape, "x without its classes")))
    chunks = chunks_keeping_whole(x, whole)
    aligned = {name: array.rechunk(fitted(chunks, array.shape, whole)) for name, array in arrays.items()}
    cut = Cut(fitted(chunks, shape, whole), aligned, {"reduction": "none"})

    divisor = _divisor(call, cut, shape, split) if reduction == "mean" else 1
    if not call.is_backward:
        losses = call.run(cut, (example,))
        return losses if reduction == "none" else (losses.sum(dtype=np.float64) / divisor).astype(example.dtype)
    if reduction != "none":
        scaled = call.arrays["dy"].astype(np.float64) / divisor
        call.arrays["dy"] = scaled.astype(np.promote_types(example.dtype, np.float32))
        cut.options = {"reduction": "sum"}
    return call.run(cut, (example,))
