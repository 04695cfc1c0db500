"""Resize and Pad. Along each axis, a position of the result blends a few of the input's: its taps."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from onnx import TensorProto

from ..._model import compose
from ..._model.graph import Node
from ..._model.ops import Pad, Resize, Slice
from ..._model.ops.gathers import linear_taps, nearest_taps
from ..._model.sizes import Size
from ..._model.types import FLOAT32, Array
from ..._runtime.memory import require_memory
from .._nodes import FileNode
from .call import Call, normalised_axes, translates

_BYTES_PER_POSITION = 160  # of the arrays that find an axis's taps
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda positions: np.ceil(positions - 0.5),
    "round_prefer_ceil": lambda positions: np.floor(positions + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_PAD_MODES = ("constant", "reflect", "edge", "wrap")
_MAPPINGS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
)


@dataclass(frozen=True)
class _Sampling:
    """Finds the taps of one axis of a Resize."""

    mode: str
    mapping: str
    rounding: str
    cubic_coefficient: float
    excludes_outside: bool
    scale: Fraction | None  # by default, the ratio of the lengths

    def _positions(self, length: int, resized: int) -> Any:
        """Return where each of the result's positions lies in the input."""
        numerator, denominator = map(float, (self.scale or Fraction(resized, length)).as_integer_ratio())
        steps = np.arange(resized)
        if self.mapping == "asymmetric":
            return steps * denominator / numerator
        if self.mapping == "align_corners":
            return steps * (length - 1) / max(resized - 1, 1)
        if self.mapping == "pytorch_half_pixel" and resized == 1:
            return steps
        centres = (steps + 0.5) * denominator / numerator
        if self.mapping == "half_pixel_symmetric":
            centres += (length - resized * denominator / numerator) / 2
        return centres if self.mapping == "tf_half_pixel_for_nn" else centres - 0.5

    def _cubic_taps(self, positions: Array, length: int) -> tuple[Array, Array]:
        indices = np.floor(positions)[:, None] + np.arange(-1, 3)  # (resized, 4)
        distances = np.abs(positions[:, None] - indices)
        a = self.cubic_coefficient
        near = np.polyval([a + 2, -(a + 3), 0, 1], distances)
        far = np.polyval([a, -5 * a, 8 * a, -4 * a], distances)
        weights = np.where(distances <= 1, near, far)
        if self.excludes_outside:
            weights[(indices < 0) | (indices >= length)] = 0
            weights /= weights.sum(1, keepdims=True)
        return np.clip(indices, 0, length - 1).astype(np.int64), weights

    def __call__(self, length: int, resized: int) -> tuple[Array, Array]:
        require_memory("a Resize node", resized * _BYTES_PER_POSITION)
        positions = self._positions(length, resized)
        if self.mode == "nearest":
            return nearest_taps(_ROUNDINGS[self.rounding](positions), length)
        return linear_taps(positions, length) if self.mode == "linear" else self._cubic_taps(positions, length)


def _as_fraction(scale: float) -> Fraction:
    """Return the simple fraction that a float32 stands for, so that 10 cells scaled by 0.7 are 7, and not 6."""
    if not 0 < scale < np.inf:
        raise ValueError(f"its scales must be positive, got {scale}")
    simple = Fraction(scale).limit_denominator(1000)
    return simple if np.float32(simple) == scale else Fraction(scale)


def _is_unusual_resize(node: FileNode) -> bool:
    attribute = node.attributes.get
    return (
        bool(attribute("antialias"))
        or attribute("keep_aspect_ratio_policy", "stretch") != "stretch"
        or attribute("mode", "nearest") not in ("nearest", "linear", "cubic")
        or attribute("nearest_mode", "floor") not in _ROUNDINGS
        or attribute("coordinate_transformation_mode", "half_pixel") not in _MAPPINGS
    )


def _resizes_in_float32(node: FileNode) -> bool:
    """Return whether its input is of floats, or of quantised values that it only repeats or drops."""
    element_type = node.element_type(node.inputs[0])
    if element_type in (TensorProto.INT8, TensorProto.UINT8):
        return bool(node.attributes.get("mode", "nearest") == "nearest")
    return element_type in (TensorProto.FLOAT, TensorProto.FLOAT16)


@translates(
    "Resize", unless=lambda node: _is_unusual_resize(node) or not _resizes_in_float32(node), takes_any_number=True
)
def _resize(call: Call) -> Node:
    y = compose.cast(call.graph, call.x, FLOAT32)
    axes = normalised_axes(call.attribute("axes") or range(y.rank), y.rank)
    sizes = call.items(3)
    scales = [] if sizes else [_as_fraction(scale) for scale in call.items(2) or ()]
    call.guards.equal(len(sizes or scales), len(axes), "the numbers of its sizes or scales and of its axes")
    for position, axis in reversed(list(enumerate(axes))):
        scale = None if sizes else scales[position]
        size = sizes[position] if sizes else y.shape[axis] * scales[position].numerator // scales[position].denominator
        if size == y.shape[axis] and scale in (None, 1):
            continue
        if axis < 2 and scale is None and call.guards.is_equal(size, y.shape[axis]):  # the batch or the channels
            continue
        sampling = _Sampling(
            mode=call.attribute("mode", "nearest"),
            mapping=call.attribute("coordinate_transformation_mode", "half_pixel"),
            rounding=call.attribute("nearest_mode", "round_prefer_floor"),
            cubic_coefficient=call.attribute("cubic_coeff_a", -0.75),
            excludes_outside=bool(call.attribute("exclude_outside")),
            scale=scale,
        )
        y = call.add(Resize(axis, size, sampling), y)
    return compose.cast(call.graph, y, call.x.dtype)


@dataclass(frozen=True)
class _Extension:
    """Finds the taps that pad an axis with its own values."""

    mode: Any  # "reflect", "edge" or "wrap"
    before: int

    def __call__(self, length: int, padded: int) -> tuple[Array, Array]:
        require_memory("a Pad node", padded * _BYTES_PER_POSITION)
        return nearest_taps(np.pad(np.arange(length), (self.before, padded - length - self.before), self.mode), length)


def _cut(call: Call, x: Node, widths: list[tuple[Size, Size]]) -> Node:
    for axis, (before, after) in enumerate(widths):
        if (before, after) != (0, 0):
            x = call.add(Slice(axis, before, x.shape[axis] - before - after), x)
    return x


@translates("Pad", unless=lambda node: node.attributes.get("mode", "constant") not in _PAD_MODES)
def _pad(call: Call) -> Node:
    y = call.x
    axes = normalised_axes(call.integers(3) or range(y.rank), y.rank)
    pads = call.sizes(1)
    call.guards.equal(len(pads), 2 * len(axes), "the numbers of its pads and of its axes' ends")
    added: list[tuple[Size, Size]] = [(0, 0)] * y.rank
    removed = added.copy()  # by negative pads
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        added[axis] = (call.guards.maximum(before, 0), call.guards.maximum(after, 0))
        removed[axis] = (added[axis][0] - before, added[axis][1] - after)

    mode = call.attribute("mode", "constant")
    if mode == "constant":
        value = call.scalar(2, 0)
        padded = call.add(Pad(tuple(added), value if y.dtype == FLOAT32 else call.guards.specialise(value)), y)
        return _cut(call, padded, removed)
    y = _cut(call, y, removed)
    for axis, (before, after) in enumerate(added):
        if (before, after) != (0, 0):
            y = call.add(
                Resize(axis, before + y.shape[axis] + after, _Extension(mode, call.guards.specialise(before))), y
            )
    return y
