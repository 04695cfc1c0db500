"""Layer and RMS norms along the last axis, and batch norm with given statistics."""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np

from sparsenn_kernels.between import Norm, fold_norm
from sparsenn_kernels.norms import LAYER_FORWARD, RMS_FORWARD

from ..._runtime.threads import run_kernel
from ..assumptions import Assumptions
from ..builder import Builder
from ..formulas import Operand, call, launch_formula
from ..graph import AxisMap, Node, Op, Role
from ..sizes import Size
from ..types import FLOAT32, Array, TensorType
from ..views import Sizes, View
from .common import axes_except, common_dtype, require_axis
from .elementwise import makes_zeros
from .functions import REFERENCES
from .reductions import launch_on_rows

_NEUTRAL = {"bias": 0.0, "mean": 0.0, "variance": 1.0, "scale": 1.0, "shift": 0.0}


@lru_cache(maxsize=256)
def _full(length: int, value: float) -> Array:
    return np.full(length, value, FLOAT32)


def _vector_or_neutral(builder: Builder, vectors: dict[str, View], name: str, length: int) -> View:
    return builder.laid_out(vectors[name]) if name in vectors else builder.constant(_full(length, _NEUTRAL[name]))


def require_vectors(assume: Assumptions, x: TensorType, length: Size, vectors: dict[str, TensorType]) -> None:
    common_dtype(x, *vectors.values())
    for name, vector in vectors.items():
        assume.equal_shapes(vector.shape, (length,), f"the length of a {name} and the number of channels")


def normalised(x: Array, axis: int, eps: float, vectors: dict[str, Array]) -> Array:
    """Return `(x + bias - mean) / sqrt(variance + eps) * scale + shift`, for those of the vectors that are given."""
    along = {name: vector.reshape(-1, *[1] * (x.ndim - 1 - axis)) for name, vector in vectors.items()}
    bias, mean, variance, scale, shift = (along.get(name, neutral) for name, neutral in _NEUTRAL.items())
    result: Array = (x + bias - mean) / (variance + eps) ** 0.5 * scale + shift
    return result


def launch_scale_and_shift(builder: Builder, channels: int, eps: float, vectors: dict[str, View]) -> tuple[View, View]:
    """Reduce `normalised` to one scale and one shift. That runs on every call, so a write to a vector takes effect."""
    bias, mean, variance, scale, shift = (_vector_or_neutral(builder, vectors, name, channels) for name in _NEUTRAL)
    folded_scale = builder.new((channels,))
    folded_shift = builder.new((channels,))
    run_kernel(fold_norm, (Norm(bias, mean, variance, scale, shift, eps), folded_scale, folded_shift), channels, 0)
    return folded_scale, folded_shift


@dataclass(frozen=True)
class BatchNorm(Op):
    """Along axis 1. Its named operands are `mean` and `variance`, and optionally `scale` and `shift`."""

    rescales: ClassVar[bool] = True

    eps: float
    activation: str | None = None  # which follows it

    def result_type(self, assume: Assumptions, x: TensorType, **vectors: TensorType) -> TensorType:
        require_axis(1, x)
        require_vectors(assume, x, x.shape[1], vectors)
        return x

    def reference(self, x: Array, **vectors: Array) -> Array:
        y = normalised(x, 1, self.eps, vectors)
        return np.asarray(REFERENCES[self.activation](y)) if self.activation else y

    def launch(self, builder: Builder, shape: Sizes, x: View, **vectors: View) -> View:
        column = (shape[1], *[1] * (len(shape) - 2))
        folded = [
            builder.reshaped(each, column) for each in launch_scale_and_shift(builder, shape[1], self.eps, vectors)
        ]
        term = call("multiply_add", Operand(0), Operand(1), Operand(2))
        if self.activation:
            term = call(self.activation, term)
        return launch_formula(term, [x, *folded], builder.new_in_order(shape, x.order))

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        return axes_except(node.rank, [1]) if role == 0 else {}

    def may_give_zeros(self, node: Node, operands_may: list[bool]) -> bool:
        return makes_zeros(self.activation)


@dataclass(frozen=True)
class LayerNorm(Op):
    """Along the last axis, with an optional `scale`. Only one that is centred can have a `shift`."""

    rescales: ClassVar[bool] = True

    eps: float
    is_centred: bool = True  # or else it is an RMS norm

    def result_type(self, assume: Assumptions, x: TensorType, **vectors: TensorType) -> TensorType:
        require_axis(x.rank - 1, x)
        require_vectors(assume, x, x.shape[-1], vectors)
        if "shift" in vectors and not self.is_centred:
            raise ValueError("an RMS norm has no shift")
        return x

    def reference(self, x: Array, **vectors: Array) -> Array:
        if self.is_centred:
            x = x - x.mean(-1, keepdims=True)
        return normalised(x / np.sqrt((x * x).mean(-1, keepdims=True) + self.eps), x.ndim - 1, 0.0, vectors)

    def launch(self, builder: Builder, shape: Sizes, x: View, **vectors: View) -> View:
        last = len(shape) - 1
        order = [*[axis for axis in x.order if axis != last], last]
        x = builder.in_order(x, order)
        y = builder.new_in_order(shape, order)
        scale = _vector_or_neutral(builder, vectors, "scale", shape[-1])
        if self.is_centred:
            shift = _vector_or_neutral(builder, vectors, "shift", shape[-1])
            launch_on_rows(LAYER_FORWARD, y, x, scale, shift, float(self.eps))
        else:
            launch_on_rows(RMS_FORWARD, y, x, scale, float(self.eps))
        return y

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        return axes_except(node.rank, [node.rank - 1]) if role == 0 else {}

    def may_give_zeros(self, node: Node, operands_may: list[bool]) -> bool:
        return False
