"""The steps between products. Each takes the binding and stand-ins, launches its kernels, and returns its result."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsenn_kernels.between import Norm, fold_norm
from sparsenn_kernels.products.epilogue import Epilogue, finish_cells

from ..._ops.conv.engine import epilogue_of
from ..._planning.public import OPS
from ..._runtime.threads import run_kernel
from ..._storage.copying import SECONDS_PER_BYTE
from ..._storage.operands import FLOAT32
from ..._storage.sparse import Array, Shape
from .binding import Binding, channels_last, dense_strides
from .tokens import Kept

_LONGEST_ROW = 8192  # of an array that has no channels


@lru_cache(maxsize=256)
def _full(size: int, value: float) -> Array:
    return np.full(size, value, FLOAT32)


def zeros(size: int) -> Tensor:
    return torch.from_numpy(_full(size, 0.0))


def _array(binding: Binding, x: Tensor | None) -> Array | None:
    return None if x is None else binding.laid_out(x).numpy().reshape(-1)


def epilogue(
    binding: Binding,
    channels: int,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    eps: float = 0.0,
    **vectors: Tensor,
) -> Epilogue:
    """`vectors` are any of a norm's mean, variance, scale and shift. `residual` is laid out as the result is."""
    scale, added = None, _array(binding, bias)
    if vectors:
        given = {name: _array(binding, vector) for name, vector in vectors.items()} | {"bias": added}
        defaults = {"bias": 0.0, "mean": 0.0, "variance": 1.0, "scale": 1.0, "shift": 0.0}
        arrays = [
            _full(channels, value) if given.get(name) is None else given[name] for name, value in defaults.items()
        ]
        scale, added = binding.new((2, channels)).numpy()
        run_kernel(fold_norm, (Norm(*arrays, eps), scale, added), channels, 0)  # type: ignore[call-arg, arg-type]
    return epilogue_of(FLOAT32, activation, scale, added, None if residual is None else residual.numpy())


def _finish(x: Tensor, last_step: Epilogue, y: Tensor, channels: int, inner: int) -> None:
    rows, arguments = (
        y.numel() // (channels if inner == 1 else inner),
        (x.numpy(), last_step, y.numpy(), channels, inner),
    )
    run_kernel(finish_cells, arguments, rows, 4 * y.nbytes * SECONDS_PER_BYTE)


def rows_of(binding: Binding, x: Tensor, tokens: Any) -> Tensor:
    """As a matrix. If padding is skipped, only the rows of the kept tokens."""
    return reshape(binding, x=x, shape=(-1, x.shape[-1]))[: Kept(*tokens).computed if tokens else None]


def _memory_order(x: Tensor) -> list[int]:
    return sorted(range(x.dim()), key=lambda axis: -x.stride()[axis])


def pointwise(
    binding: Binding, *, shape: Shape, x: Tensor, axis: int | None = None, residual: Tensor | None = None, **stages: Any
) -> Tensor:
    """An epilogue with no product before it."""
    tokens = stages.pop("tokens", None)
    order = range(len(shape)) if tokens else _memory_order(x)
    y = binding.new(shape, dense_strides(shape, order))
    x, residual = binding.laid_out(x, y.stride()), None if residual is None else binding.laid_out(residual, y.stride())
    if axis is None and not tokens:
        rows = [math.prod([shape[axis] for axis in order[first:]]) for first in range(len(order) + 1)]
        channels, inner = max([size for size in rows if size <= _LONGEST_ROW] + rows[-2:]), 1
    else:
        channels, inner = shape[axis or -1], y.stride(axis or -1)
    if y.numel():
        _finish(
            x,
            epilogue(binding, channels, residual=residual, **stages),
            rows_of(binding, y, tokens) if tokens else y,
            channels,
            inner,
        )
    return y


def gate(binding: Binding, *, shape: Shape, x: Tensor, scale: Tensor) -> Tensor:
    """Each sample's channels have scales of their own."""
    y = binding.new(shape, dense_strides(shape, channels_last(len(shape))))
    x, scales = binding.laid_out(x, y.stride()), binding.laid_out(scale).numpy()
    for sample in range(len(y)):
        last_step = epilogue_of(FLOAT32, None, scales[sample], _full(shape[1], 0.0))
        _finish(x[sample], last_step, y[sample], shape[1], 1)
    return y


def norm(
    binding: Binding,
    *,
    shape: Shape,
    x: Tensor,
    op: str,
    eps: float | None,
    tokens: Any = None,
    **vectors: Tensor | None,
) -> Tensor:
    y, arrays = binding.new(shape), {name: _array(binding, vector) for name, vector in vectors.items()}
    rows, results = (rows_of(binding, tensor, tokens).numpy() for tensor in (binding.laid_out(x), y))
    OPS[op](rows, shape[-1:], **arrays, eps=eps, path="dense", out=results)
    return y


def pool(binding: Binding, *, shape: Shape, x: Tensor, op: str, **options: Any) -> Tensor:
    order = channels_last(len(shape))
    x, y = binding.laid_out(x, dense_strides(x.shape, order)), binding.new(shape, dense_strides(shape, order))
    OPS[op](x.permute(order).numpy(), **options, channels_last=True, path="dense", out=y.permute(order).numpy())
    return y


def global_pool(binding: Binding, *, shape: Shape, x: Tensor) -> Tensor:
    kernel = tuple(x.shape[2:])
    pooled = pool(
        binding, shape=(*x.shape[:2], *[1] * len(kernel)), x=x, op=f"avg_pool{len(kernel)}d", kernel_size=kernel
    )
    return pooled.view(shape)


def concatenate(binding: Binding, *, shape: Shape, parts: list[Tensor]) -> Tensor:
    y = binding.new(shape, dense_strides(shape, channels_last(len(shape))))
    for place, part in zip(y.split([part.shape[1] for part in parts], 1), parts, strict=True):  # type: ignore[no-untyped-call]
        binding.copy(place, part)
    return y


def columns(binding: Binding, *, x: Tensor, start: int, stop: int) -> Tensor:
    return x[..., start:stop]


def reshape(binding: Binding, *, x: Tensor, shape: Shape) -> Tensor:
    """Nothing within a stretch is written to, so a view and a copy are as good as each other."""
    try:
        return x.view(shape)
    except RuntimeError:
        return binding.laid_out(x).view(shape)
