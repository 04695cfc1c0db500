"""The rules of views, joins and gathers. A result's own shape says most of what their arguments do."""

from functools import partial
from typing import Any

import numpy as np

from ...._model import compose
from ...._model.graph import Node
from ...._model.ops import Concat, Expand, Gather, GatherElements, Pad, Resize, Slice
from ...._model.ops.common import replaced
from ...._model.ops.gathers import linear_taps, nearest_taps
from ...._model.sizes import Expression, Size, maximum
from ...._model.types import FLOAT32, INT32, INT64, Array
from .site import Rule, Site, axis_of, integers, is_constant, number, require


def _reshape(site: Site, x: Node, **options: Any) -> Node:
    require("dtype" not in options, "it reinterprets bits")
    return compose.reshape(site.graph, x, site.shape)


def _expand(site: Site, x: Node, **options: Any) -> Node:
    for own, result in zip(reversed(x.shape), reversed(site.shape), strict=False):
        require(own in (1, result) or site.hint(own) != 1, "it may broadcast a size that is computed")
    return x if x.shape == site.shape else site.graph.add(Expand(site.shape), x)


def _permute(site: Site, x: Node, dims: list[int]) -> Node:
    return compose.transpose(site.graph, x, [axis_of(x, dim) for dim in dims])


def _transpose(site: Site, x: Node, dim0: int = -2, dim1: int = -1) -> Node:
    return x if x.rank < 2 else compose.swap_axes(site.graph, x, axis_of(x, dim0), axis_of(x, dim1))


def _reversed_axes(site: Site, x: Node) -> Node:
    return compose.transpose(site.graph, x, range(x.rank)[::-1])


def _movedim(site: Site, x: Node, source: Any, destination: Any) -> Node:
    moved = {axis_of(x, to): axis_of(x, axis) for axis, to in zip(integers(source), integers(destination), strict=True)}
    others = iter([axis for axis in range(x.rank) if axis not in moved.values()])
    return compose.transpose(site.graph, x, [moved[at] if at in moved else next(others) for at in range(x.rank)])


def _position(site: Site, x: Node, axis: int, index: Size) -> Size:
    """Return an index counted from the start. Dynamo has guarded its sign."""
    require(
        isinstance(index, int | Expression) and not site.sizes.opaque_symbols(index),
        "its index is computed from floats",
    )
    return index if site.hint(index) >= 0 else x.shape[axis] + index


def _slice(site: Site, x: Node, dim: int = 0, start: Size | None = None, end: Any = None, step: int = 1) -> Node:
    axis = axis_of(x, dim)
    first = _position(site, x, axis, start or 0)
    if start is not None and site.hint(start) < 0:
        first = maximum(first, 0)
    return site.graph.add(Slice(axis, first, site.shape[axis], *integers(step)), x)


def _narrow(site: Site, x: Node, dim: int, start: Size, length: Size) -> Node:
    return _slice(site, x, dim, start)


def _select(site: Site, x: Node, dim: int, index: Size) -> Node:
    axis = axis_of(x, dim)
    return compose.reshape(site.graph, site.graph.add(Slice(axis, _position(site, x, axis, index), 1), x), site.shape)


def _split(site: Site, x: Node, dim: int = 0, **sizes: Any) -> list[Node]:
    """Slice `x` into the call's results. Those of `unbind` have lost the axis."""
    axis = axis_of(x, dim)
    parts = []
    start: Size = 0
    for shape in site.shapes:
        length = shape[axis] if len(shape) == x.rank else 1
        parts.append(compose.reshape(site.graph, site.graph.add(Slice(axis, start, length), x), shape))
        start = start + length
    return parts


def _cat(site: Site, tensors: list[Node], dim: int = 0) -> Node:
    parts = [part for part in tensors if part.shape != (0,)]  # which PyTorch skips, whatever the others' rank
    require(parts, "it has an empty tensor")
    return site.add(Concat(axis_of(parts[0], dim)), *parts)


def _stack(site: Site, tensors: list[Node], dim: int = 0) -> Node:
    axis = dim % len(site.shape)
    return site.add(Concat(axis), *[compose.reshape(site.graph, x, replaced(site.shape, axis, 1)) for x in tensors])


def _repeat(site: Site, x: Node, repeats: list[Size]) -> Node:
    """Tile `x`: put a new axis before each of its own, expand those, and merge the pairs."""
    require(site.dtype == FLOAT32, "it isn't on floats")
    sizes = (1,) * (len(repeats) - x.rank) + x.shape
    spaced = compose.reshape(site.graph, x, [each for size in sizes for each in (1, size)])
    tiled = tuple([each for pair in zip(repeats, sizes, strict=True) for each in pair])
    return compose.reshape(site.graph, site.graph.add(Expand(tiled), spaced), site.shape)


def _roll(site: Site, x: Node, shifts: list[int], dims: list[int]) -> Node:
    require(dims, "it rolls the flattened tensor")
    for shift, dim in zip(integers(shifts), dims, strict=True):
        axis = axis_of(x, dim)
        wrapped = shift % x.shape[axis]
        kept = x.shape[axis] - wrapped
        parts = site.graph.add(Slice(axis, kept, wrapped), x), site.graph.add(Slice(axis, 0, kept), x)
        x = site.add(Concat(axis), *parts)
    return x


def _pad(site: Site, x: Node, pad: list[Size], mode: str = "constant", value: float | None = None) -> Node:
    require(mode == "constant", "it doesn't pad with a constant")
    pairs = list(zip(pad[::2], pad[1::2], strict=True))  # (before, after), from the last axis backwards
    widths = [(0, 0)] * (x.rank - len(pairs)) + pairs[::-1]
    return site.add(Pad(tuple(widths), number(value or 0)), x)


def _embedding(site: Site, weight: Node, indices: Node, **options: Any) -> Node:
    """Gather a table's rows. The options only affect gradients."""
    require(not is_constant(weight), "its table is tied to a linear layer, and is read from the packed weight")
    return site.graph.add(Gather(0, negative="error"), weight, indices)


def _index_select(site: Site, x: Node, dim: int, index: Node) -> Node:
    require(index.rank == 1, "its index isn't a vector")
    return site.graph.add(Gather(axis_of(x, dim), negative="error"), x, index)


def _index(site: Site, x: Node, indices: list[Node | None]) -> Node:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    index = indices[axes[0]] if len(axes) == 1 else None
    require(index is not None and index.dtype in (INT32, INT64), "it isn't indexed by one tensor of integers")
    assert index is not None
    return site.graph.add(Gather(axes[0]), x, index)


def _gather(site: Site, x: Node, dim: int, index: Node) -> Node:
    return site.graph.add(GatherElements(axis_of(x, dim), negative="error"), site.floats(x), index)


def _source_ratio(length: int, size: int, factor: float | None) -> np.float32:
    """Return the distance in the source between the result's positions, in float32 as PyTorch has it."""
    return np.float32(1 / factor) if factor else np.float32(length) / np.float32(size)


def _nearest_taps(factor: float | None, offset: float, length: int, size: int) -> tuple[Array, Array]:
    positions = (np.arange(size, dtype=FLOAT32) + np.float32(offset)) * _source_ratio(length, size, factor)
    return nearest_taps(np.floor(positions), length)


def _linear_taps(factor: float | None, aligns_corners: bool, length: int, size: int) -> tuple[Array, Array]:
    steps = np.arange(size, dtype=FLOAT32)
    if size == length:
        return nearest_taps(steps, length)
    if aligns_corners:
        return linear_taps(steps * _source_ratio(length - 1, max(size - 1, 1), None), length)
    return linear_taps((steps + 0.5) * _source_ratio(length, size, factor) - 0.5, length)


def _resized(site: Site, x: Node, scale_factors: list[float] | None, find_taps: Any, setting: Any) -> Node:
    factors = [number(factor) for factor in scale_factors or []] or [None] * (x.rank - 2)  # type: ignore[list-item]
    for axis in reversed(range(2, x.rank)):
        x = site.add(Resize(axis, site.shape[axis], partial(find_taps, factors[axis - 2], setting)), x)
    return x


def _upsample_nearest(offset: float, site: Site, x: Node, output_size: Any, scale_factors: list[float] | None) -> Node:
    """Resize by whole factors, or to a size. For other factors, PyTorch's own kernels disagree with each other."""
    require(all(number(factor).is_integer() for factor in scale_factors or []), "its factor isn't whole")
    return _resized(site, x, scale_factors, _nearest_taps, offset)


def _upsample_linear(site: Site, x: Node, output_size: Any, align_corners: bool, scale_factors: Any) -> Node:
    return _resized(site, x, scale_factors, _linear_taps, align_corners)


_RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
RULES: dict[str, Rule] = {
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(["expand", "expand_as", "broadcast_to"], _expand),
    "permute": _permute,
    **dict.fromkeys(["transpose", "swapdims", "t", "mT"], _transpose),
    "numpy_T": _reversed_axes,
    **dict.fromkeys(["movedim", "moveaxis"], _movedim),
    "slice": _slice,
    "narrow": _narrow,
    "select": _select,
    **dict.fromkeys(["split", "split_with_sizes", "chunk", "unbind"], _split),
    **dict.fromkeys(["cat", "concat", "concatenate"], _cat),
    "stack": _stack,
    "repeat": _repeat,
    "roll": _roll,
    **dict.fromkeys(["pad", "constant_pad_nd"], _pad),
    "embedding": _embedding,
    "index_select": _index_select,
    "index": _index,
    "gather": _gather,
    **{f"upsample_nearest{axes}d": partial(_upsample_nearest, 0.0) for axes in (1, 2, 3)},
    **{f"_upsample_nearest_exact{axes}d": partial(_upsample_nearest, 0.5) for axes in (1, 2, 3)},
    **dict.fromkeys(["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"], _upsample_linear),
}
