"""Linear layers and convolutions, each with the epilogue into which the passes fuse what follows it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from sparsenn_kernels.between import judge_zeros
from sparsenn_kernels.products.epilogue import Epilogue

from ..._ops.conv.engine import epilogue_of
from ..._ops.conv.geometry import Convolution
from ..._ops.conv.method import PreparedMethod, cheapest
from ..._ops.frozen.drafts import LayerOptions, geometry_of
from ..._ops.frozen.phases import has_gaps
from ..._ops.frozen.weights import TAPS_FIRST, Filters, Precision
from ..._ops.windows import Stepping, steppings
from ..._planning.costs import shareable_seconds
from ..._runtime import settings
from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import run_kernel
from ..assumptions import Assumptions
from ..builder import Builder, ProductNote
from ..graph import AxisMap, Constant, Node, Op, Role
from ..sizes import Shape, Size
from ..types import FLOAT32, INT64, Array, TensorType
from ..views import Sizes, View, channels_last
from ..weights import Packing, Weight
from .common import axes_except, common_dtype
from .elementwise import makes_zeros
from .functions import REFERENCES
from .norms import launch_scale_and_shift, normalised, require_vectors
from .windows import Padding, require_images, window_counts, windows_of

_FEWEST_SKIPPED_INPUTS = 16
_DENSEST_BY_ROWS = 0.45  # up to here, windows do better to skip their own zeros than to share a list


@dataclass(frozen=True, kw_only=True)
class Product(Op):
    """A product of `x` and constant weights, which are stacked along their outputs, and then the epilogue:

        activation((sums + bias - mean) / sqrt(variance + eps) * scale + shift + residual)

    Those six are optional named operands. The residual has the result's shape, and the others a value per channel.
    """

    packs_weights: ClassVar[bool] = True
    rescales: ClassVar[bool] = True

    activation: str | None = None
    eps: float = 0.0
    skips_zeros: bool = False  # of `x`. A pass sets it where there may be many

    @property
    def packing(self) -> Packing:
        raise NotImplementedError

    def channel_axis(self, rank: int) -> int:
        raise NotImplementedError

    def _sums_shape(self, assume: Assumptions, x: TensorType, weights: Sequence[TensorType]) -> Shape:
        raise NotImplementedError

    def _sums(self, x: Array, weights: Sequence[Array]) -> Array:
        raise NotImplementedError

    def _precision_note(self, filters: Filters) -> str:
        """Say which precision it has, if the model was asked for int16."""
        return ""

    def result_type(self, assume: Assumptions, x: TensorType, *weights: TensorType, **named: TensorType) -> TensorType:
        result = TensorType(common_dtype(x, *weights, *named.values()), self._sums_shape(assume, x, weights))
        if "residual" in named:
            assume.equal_shapes(named.pop("residual").shape, result.shape, "the sizes of a residual and a product")
        require_vectors(assume, x, result.shape[self.channel_axis(result.rank)], named)
        return result

    def has_kernel(self, node: Node) -> bool:
        are_constant = all(isinstance(weight.op, Constant) and 0 not in weight.shape for weight in node.operands[1:])
        return node.dtype == FLOAT32 and are_constant

    def reference(self, x: Array, *weights: Array, residual: Array | None = None, **vectors: Array) -> Array:
        y = self._sums(x, weights)
        if vectors:
            y = normalised(y, self.channel_axis(y.ndim), self.eps, vectors).astype(y.dtype)
        if residual is not None:
            y = y + residual
        return np.asarray(REFERENCES[self.activation](y)) if self.activation else y

    def may_give_zeros(self, node: Node, operands_may: list[bool]) -> bool:
        return makes_zeros(self.activation)

    def _multiply(
        self,
        builder: Builder,
        x: View,
        weights: Sequence[Weight],
        y: View,
        options: LayerOptions | None,
        epilogue: Epilogue,
    ) -> None:
        filters, packed = Weight.pack(weights, self.packing)[:2]
        if options is None and isinstance(packed, np.ndarray):
            packed = builder.constant(packed)  # whose values no launch can depend on, so that `Repeats` may swap it
        skips = self.skips_zeros and filters.may_skip_zeros and filters.shape[1] >= _FEWEST_SKIPPED_INPUTS
        usual, *by_rows = _prepared(filters, options, x.shape, x.strides, y.strides, skips, get_num_threads())
        if by_rows and x.is_dense:
            is_sparse = builder.new((1,), dtype=INT64)
            run_kernel(judge_zeros, (x, x.size, int(_DENSEST_BY_ROWS * x.size), is_sparse), 1, 0)
            for verdict, run in enumerate([usual, *by_rows]):
                with builder.recorder.only_if(is_sparse, verdict):
                    run(y, x, packed, epilogue)
        else:
            usual(y, x, packed, epilogue)
        builder.product_note = ProductNote(x, filters.is_pruned, skips, filters.density, self._precision_note(filters))

    def _epilogue(self, builder: Builder, x: View, y: View, named: dict[str, View]) -> Epilogue:
        residual = named.pop("residual", None)
        if residual is not None:
            residual = builder.laid_out(residual, y.strides)
            # Writing over the residual spares fetching new lines, if the step reads it in no other way.
            if residual.fills_its_buffer and all(other.buffer is not residual.buffer for other in (x, *named.values())):
                y.buffer.replaces = residual.buffer
        if named.keys() <= {"bias"}:
            scale = None
            shift = builder.laid_out(named["bias"]) if named else None
        else:
            scale, shift = launch_scale_and_shift(builder, y.shape[self.channel_axis(y.rank)], self.eps, named)
        return epilogue_of(FLOAT32, self.activation, scale=scale, bias=shift, residual=residual)


@lru_cache(maxsize=1024, typed=True)
def _prepared(
    filters: Filters,
    options: LayerOptions | None,
    x_shape: Sizes,
    x_strides: Sizes,
    y_strides: Sizes,
    skips_zeros: bool,
    threads: int,
) -> list[PreparedMethod]:
    """Return one way to run a product, and perhaps a second for an input that turns out to be mostly zeros."""
    gather: Any
    if options is None:
        gather = Convolution.of_matrices(x_shape, filters.shape[0]).forward(x_strides, y_strides, filters.steps)
    else:
        _, convolution = geometry_of(x_shape, filters.given_shape, options)
        gather = filters.gathers(convolution, x_strides, y_strides, options.stride)
    if skips_zeros:
        methods = list(filters.skipping_methods(gather, _DENSEST_BY_ROWS))
    else:
        methods = [cheapest(filters.methods(gather))]
    return [method.prepare(shareable_seconds(method.model.owned(method.work))) for method in methods]


settings.listeners.append(_prepared.cache_clear)


@dataclass(frozen=True, kw_only=True)
class Linear(Product):
    """`x @ weight.T`, along the last axis of `x`."""

    is_flipped: bool = False  # then it is `x @ weight`
    precision: Precision = "float32"
    why_not_rounded: str = ""  # in a model whose other layers are

    @property
    def packing(self) -> Packing:
        return Packing(is_flipped=self.is_flipped, precision=self.precision)

    def _precision_note(self, filters: Filters) -> str:
        if filters.is_rounded:
            return "int16"
        if self.precision == "int16":
            return "float32, since its weight can't be rounded"
        return self.why_not_rounded and f"float32, since {self.why_not_rounded}"

    def channel_axis(self, rank: int) -> int:
        return rank - 1

    def _sums_shape(self, assume: Assumptions, x: TensorType, weights: Sequence[TensorType]) -> Shape:
        total: Size = 0
        for weight in weights:
            if weight.rank != 2 or x.rank == 0:
                raise ValueError(f"a linear layer needs rows and a matrix, got {x} and {weight}")
            outputs, inputs = weight.shape[::-1] if self.is_flipped else weight.shape
            assume.equal(x.shape[-1], inputs, "the numbers of inputs that a linear layer is given and takes")
            total = total + outputs
        return (*x.shape[:-1], total)

    def _sums(self, x: Array, weights: Sequence[Array]) -> Array:
        return np.concatenate([x @ (weight if self.is_flipped else weight.T) for weight in weights], -1)

    def launch(self, builder: Builder, shape: Sizes, x: View, *weights: Weight, **named: View) -> View:
        rows = math.prod(shape[:-1])
        y = builder.new(shape)
        x = builder.reshaped(x, (rows, x.shape[-1]))
        epilogue = self._epilogue(builder, x, y, named)
        self._multiply(builder, x, weights, builder.reshaped(y, (rows, shape[-1])), None, epilogue)
        return y

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        return axes_except(node.rank - 1, []) if role in (0, "residual") else {}


@dataclass(frozen=True, kw_only=True)
class Conv(Product):
    """On `(batch, channels, *spatial)`, with one weight, in PyTorch's and ONNX's layout."""

    stride: tuple[int, ...]
    padding: Padding
    dilation: tuple[int, ...]
    groups: int = 1
    output_padding: tuple[int, ...] | None = None  # only a transposed convolution has it

    @property
    def is_transposed(self) -> bool:
        return self.output_padding is not None

    @property
    def packing(self) -> Packing:
        return Packing(groups=self.groups, transposed_stride=self.stride if self.is_transposed else ())

    def channel_axis(self, rank: int) -> int:
        return 1

    def _steppings(self, kernel: Shape) -> tuple[Stepping, ...]:
        return steppings(len(self.stride), kernel, self.stride, self.padding, self.dilation)

    def _sums_shape(self, assume: Assumptions, x: TensorType, weights: Sequence[TensorType]) -> Shape:
        (weight,) = weights
        require_images(x, len(self.stride))
        require_images(weight, len(self.stride))
        if self.groups < 1 or weight.shape[0] % self.groups != 0:
            raise ValueError(f"{self.groups} groups don't divide a weight of {weight}")
        along = self._steppings(weight.shape[2:])
        subject = "the numbers of channels that a convolution is given and takes"
        if self.output_padding is None:
            assume.equal(x.shape[1], weight.shape[1] * self.groups, subject)
            return (x.shape[0], weight.shape[0], *window_counts(assume, along, x.shape[2:]))
        assume.equal(x.shape[1], weight.shape[0], subject)
        sizes = []
        for stepping, size, extra in zip(along, x.shape[2:], self.output_padding, strict=True):
            sizes.append(stepping.spread(size, extra))  # type: ignore[arg-type]
            assume.at_least(sizes[-1], 1, "a length of a transposed convolution's result")
        return (x.shape[0], weight.shape[1] * self.groups, *sizes)

    def has_kernel(self, node: Node) -> bool:
        kernel: Any = node.operands[1].shape[2:]
        return super().has_kernel(node) and not (self.is_transposed and has_gaps(kernel, self.stride, self.dilation))

    def _sums(self, x: Array, weights: Sequence[Array]) -> Array:
        by_group = zip(np.split(x, self.groups, 1), np.split(weights[0], self.groups), strict=True)
        convolve = self._spread if self.is_transposed else self._convolve
        return np.concatenate([convolve(*group) for group in by_group], 1)

    def _convolve(self, x: Array, weight: Array) -> Array:
        windows = windows_of(x, self._steppings(weight.shape[2:]), 0)
        sums = np.tensordot(windows, weight, ([1, *range(x.ndim, windows.ndim)], range(1, weight.ndim)))
        return np.moveaxis(sums, -1, 1)

    def _spread(self, x: Array, weight: Array) -> Array:
        """Add each tap's products where they land, and then cut the padding off."""
        assert self.output_padding is not None
        axes = list(zip(self._steppings(weight.shape[2:]), x.shape[2:], self.output_padding, strict=True))
        padded = [(size - 1) * along.stride + along.extent + extra for along, size, extra in axes]
        y = np.zeros((len(x), weight.shape[1], *padded), x.dtype)
        for tap in np.ndindex(*weight.shape[2:]):
            starts = [at * along.dilation for at, (along, _, _) in zip(tap, axes, strict=True)]
            places = [
                slice(start, start + size * along.stride, along.stride)
                for start, (along, size, _) in zip(starts, axes, strict=True)
            ]
            y[:, :, *places] += np.einsum("ni...,io->no...", x, weight[:, :, *tap])
        pads = [along.pads(size) for along, size, _ in axes]
        return y[:, :, *[slice(before, -after or None) for before, after in pads]]

    def launch(self, builder: Builder, shape: Sizes, x: View, weight: Weight, **named: View) -> View:
        order = channels_last(len(shape))
        y = builder.new_in_order(shape, order)
        if Weight.pack([weight], self.packing).filters.storage == TAPS_FIRST:
            x = builder.in_order(x, order)
        options = LayerOptions(
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            channels_last=False,
            output_padding=self.output_padding,
        )
        self._multiply(builder, x, [weight], y, options, self._epilogue(builder, x, y, named))
        return y
