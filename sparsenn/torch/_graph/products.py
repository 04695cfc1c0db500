"""The step of linear layers and convolutions."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from sparsenn_kernels.between import judge_zeros

from ..._ops.conv.geometry import Convolution
from ..._ops.conv.method import PreparedMethod, cheapest
from ..._ops.frozen.drafts import LayerOptions, geometry_of
from ..._ops.frozen.weights import ENTRIES, TAPS_FIRST, Filters
from ..._planning.costs import shareable_seconds
from ..._runtime import settings
from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import recording, run_kernel
from ..._storage.sparse import Shape
from .._frozen.weights import FrozenWeight, packed_together
from . import steps
from .binding import Binding, channels_last, dense_strides, span

_FEWEST_SKIPPED_INPUTS = 16
_DENSEST_BY_ROWS = 0.45  # up to here, windows do better to skip their own zeros than to share a list


@lru_cache(maxsize=1024, typed=True)
def _prepared(
    filters: Filters, geometry: Any, x_shape: Shape, strides: tuple[Shape, Shape], skips: bool, threads: int
) -> list[PreparedMethod]:
    """One way to run it, and perhaps a second for an input that turns out to be mostly zeros."""
    if geometry is None:
        gather = Convolution.of_matrices(x_shape, filters.shape[0]).forward(*strides, filters.steps)
    else:
        _, convolution = geometry_of(x_shape, filters.given_shape, LayerOptions(*geometry[:4], False, *geometry[4:]))
        gather = filters.gathers(convolution, *strides, geometry[0])
    methods = list(filters.skipping_methods(gather, _DENSEST_BY_ROWS)) if skips else [cheapest(filters.methods(gather))]
    return [method.prepare(shareable_seconds(method.model.owned(method.work))) for method in methods]


settings.listeners.append(_prepared.cache_clear)


def _joined_biases(binding: Binding, weights: list[FrozenWeight], biases: list[Tensor | None]) -> Tensor | None:
    if len(biases) == 1 or all(bias is None for bias in biases):
        return biases[0]
    sizes = [len(weight) for weight in weights]
    joined = binding.new([sum(sizes)])
    for place, bias in zip(joined.split(sizes), biases, strict=True):  # type: ignore[no-untyped-call]
        binding.copy(place, steps.zeros(len(place)) if bias is None else bias)
    return joined


def product(
    binding: Binding,
    *,
    shape: Shape,
    x: Tensor,
    weights: list[FrozenWeight],
    biases: list[Tensor | None],
    axis: int,
    may_have_zeros: bool,
    geometry: Any = None,
    is_flipped: bool = False,
    residual: Tensor | None = None,
    tokens: Any = None,
    **stages: Any,
) -> Tensor:
    """Several `weights` are stacked along their outputs.

    `geometry` is the stride, padding, dilation and groups, and for a transposed convolution its output padding.
    Without one it is a linear layer.
    """
    with recording(None):
        spreading = geometry[0] if geometry and len(geometry) > 4 else ()
        filters, packed = packed_together(weights, is_flipped, geometry[3] if geometry else 1, spreading)[:2]
    if geometry is None:
        y = binding.new(shape)
        source, target = steps.rows_of(binding, x, tokens), steps.rows_of(binding, y, tokens)
    else:
        y = binding.new(shape, dense_strides(shape, channels_last(len(shape))))
        source, target = x, y
        if filters.storage == TAPS_FIRST:
            source = binding.laid_out(x, dense_strides(x.shape, channels_last(len(shape))))
    if not y.numel():
        return y
    if residual is not None:
        residual = binding.laid_out(residual, y.stride())
        binding.may_overwrite(y, residual, source)
    last_step = steps.epilogue(binding, filters.shape[0], _joined_biases(binding, weights, biases), residual, **stages)

    skips = may_have_zeros and filters.may_skip_zeros and filters.shape[1] >= _FEWEST_SKIPPED_INPUTS
    layouts = tuple(source.shape), (source.stride(), target.stride())
    usual, *others = _prepared(filters, geometry, *layouts, skips, get_num_threads())
    arguments, size = (target.numpy(), source.numpy(), packed, last_step), span(source.shape, source.stride())
    if others and size == source.numel():
        is_sparse = binding.new([1], dtype=torch.int64).numpy()
        run_kernel(judge_zeros, (source.numpy(), size, int(_DENSEST_BY_ROWS * size), is_sparse), 1, 0)
        for verdict, run in enumerate([usual, *others]):
            with binding.recorder.only_if(is_sparse, verdict):
                run(*arguments)
    else:
        usual(*arguments)
    binding.path = "sparse" if skips or filters.storage == ENTRIES else "dense"
    binding.weight_density = filters.entries / math.prod(filters.shape)
    return y
