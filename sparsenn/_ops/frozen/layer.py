"""`freeze`, and the layer that it returns."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from sparsenn_kernels.products.epilogue import finish_cells

from ..._arguments import flag
from ..._planning.calls import signature_of
from ..._planning.dispatch import Path
from ..._planning.plan import Planner
from ..._planning.public import OPS, name_error
from ..._runtime.memory import require_memory
from ..._runtime.threads import run_kernel
from ..._storage.convert import to_dense
from ..._storage.copying import SECONDS_PER_BYTE
from ..._storage.forms import Form
from ..._storage.operands import FLOAT32, DType, LazyOperandError, compute_type, float_type, operand, require_shape
from ..._storage.out import check_out, plain_out
from ..._storage.result import Result
from ..._storage.sparse import Array, Operand, Shape, Sparse
from ..conv.engine import epilogue_of
from ..conv.geometry import checked_groups, filter_shape
from ..linear.drafts import output_shape
from ..windows import steppings, transposed_steppings
from . import drafts
from .formats import as_scipy
from .phases import PhasedWeight, has_gaps
from .weights import INT16_STRIPS, STRIPS, PackedWeight, Precision, check_precision

ACTIVATIONS = (None, "relu", "relu6", "gelu", "gelu_tanh", "silu")
_AXES = {"linear": 0, **{f"conv{kind}{axes}d": axes for kind in ("", "_transpose") for axes in (1, 2, 3)}}
_OF_EACH_CALL = ("input_shape", "path", "out", "out_format")


@cache
def _planner(op: str, dtype: DType) -> Planner:
    return Planner(op, partial(drafts.forward, dtype), "residual?", "x", sampled=["x"], is_eager=True, in_place=True)


def _in_memory(name: str, value: Any) -> Operand:
    try:
        return operand(name, value)
    except LazyOperandError:
        advice = (
            "run the layer on each block with x.map_blocks(layer, dtype=...)"
            if name == "x"
            else f"pass {name}.compute()"
        )
        raise TypeError(f"{name} is a Dask array, which a frozen layer doesn't take; {advice}") from None


def _convolution_options(axes: int, shape: Shape, given: dict[str, Any]) -> dict[str, Any]:
    """Return the checked `LayerOptions` by name, as values that later changes to the caller's lists don't reach."""
    groups = checked_groups(shape, given["groups"], "output_padding" in given)
    sizes = (shape[2:], given["stride"], given["padding"], given["dilation"])
    extra = {}
    if "output_padding" in given:
        along, extra["output_padding"] = zip(*transposed_steppings(axes, *sizes, given["output_padding"]), strict=True)
    else:
        along = steppings(axes, *sizes, allow_causal=axes == 1)
    _, stride, padding, dilation, _ = zip(*along, strict=True)
    layout = flag("channels_last", given["channels_last"])
    pads = padding[0] if isinstance(padding[0], str) else padding
    return {"stride": stride, "padding": pads, "dilation": dilation, "groups": groups, "channels_last": layout} | extra


def _check_layer_precision(precision: Precision, op: str, compute: DType) -> None:
    check_precision(precision)
    if precision == "int16" and op != "linear":
        raise ValueError(f"precision='int16' is only for linear, got {op}; leave it out")
    if precision == "int16" and compute != FLOAT32:
        raise ValueError(
            f"precision='int16' computes in float32, got a {compute} weight; pass weight.astype('float32')"
        )


class FrozenLayer:
    """A linear layer or a convolution with its bias and activation, made by `freeze`. Threads may share it.

    >>> import sparsenn
    >>> sparsenn.freeze(sparsenn.linear, [[1.0, 10.0]], activation="relu")
    FrozenLayer(linear, weight of shape (1, 2), float64, activation='relu')
    """

    __module__ = "sparsenn"  # by which a pickle names it

    def __init__(
        self, op: str, arguments: dict[str, Any], activation: str | None, precision: Precision = "float32"
    ) -> None:
        weight = _in_memory("weight", arguments["weight"])
        bias = None if arguments["bias"] is None else _in_memory("bias", arguments["bias"])
        axes = _AXES[op]
        is_transposed = "output_padding" in arguments
        if axes:
            shape = filter_shape(axes, weight.shape, arguments["weight_shape"], is_transposed)
            self._options = _convolution_options(axes, shape, arguments)
        else:
            if len(weight.shape) != 2:
                raise ValueError(f"weight must have shape (out, in), got {weight.shape}")
            output_shape(weight, weight, bias)
            shape = (*weight.shape, 1)
            self._options = {}
        self._op = op
        self._activation = activation
        self._precision = precision
        self._dtype = float_type(weight)
        compute = compute_type(self._dtype)
        _check_layer_precision(precision, op, compute)

        held = weight.entries if isinstance(weight, Sparse) and not is_transposed else weight.size
        require_memory("packing the weight", held * compute.itemsize)
        groups = self._options.get("groups", 1)
        channels_last = self._options.get("channels_last", True)
        self._weight: PackedWeight | PhasedWeight
        if is_transposed:
            self._weight = PhasedWeight.of(weight, shape, groups, compute, channels_last, self._options["stride"])
        else:
            self._weight = PackedWeight.of(weight, shape, groups, compute, channels_last, precision=precision)
        self._has_gaps = is_transposed and has_gaps(shape[2:], self._options["stride"], self._options["dilation"])
        self._takes_sparse = self._weight.filters.storage in (STRIPS, INT16_STRIPS) and not is_transposed

        outputs = self._weight.filters.shape[:1]
        if bias is not None and axes:
            require_shape("bias", bias, outputs, "the result's channels")
        self._bias = None if bias is None else np.broadcast_to(to_dense(bias, compute), outputs).copy()
        self._epilogue = epilogue_of(compute, activation, bias=self._bias)
        self._planner = _planner(op, self._dtype)
        self._key = (tuple(self._weight.filters), tuple(self._options.values()))

    @property
    def nbytes(self) -> int:
        """The bytes that the layer holds."""
        return self._weight.nbytes + (0 if self._bias is None else self._bias.nbytes)

    def __repr__(self) -> str:
        shape = self._weight.filters.given_shape if self._options else self._weight.filters.shape[:2]
        options = f"activation={self._activation!r}"
        if self._precision != "float32":
            options += f", precision={self._precision!r}"
        return f"FrozenLayer({self._op}, weight of shape {shape}, {self._dtype}, {options})"

    def _weight_arguments(self, weight: Any) -> dict[str, Any]:
        shape = self._weight.filters.given_shape
        if self._options:
            return {"weight": weight, **self._options, "weight_shape": shape}
        return {"weight": weight.reshape(shape[:2])}

    def __reduce__(self) -> tuple[Any, ...]:
        """Return the stored format: the op's name and `freeze`'s arguments, with nothing packed."""
        weight = self._weight.unpacked()
        if self._dtype.itemsize == 2:  # which SciPy lacks
            weight = (weight if isinstance(weight, np.ndarray) else weight.toarray()).astype(self._dtype)
        arguments = self._weight_arguments(weight) | {"bias": self._bias}
        return FrozenLayer, (self._op, arguments, self._activation, self._precision)

    def __call__(
        self, x: Any, *, residual: Any = None, input_shape: Any = None, out: Array | None = None, path: Path = "auto"
    ) -> Any:
        """Return `activation(op(x, weight, bias, ...) + residual)`. `residual` may be `x` or `out`."""
        try:
            source = x if type(x) is np.ndarray else _in_memory("x", x)
            if residual is not None and type(residual) is not np.ndarray:
                residual = _in_memory("residual", residual)
            filters = self._weight.filters
            lacks_kernel = type(source) is Sparse and not self._takes_sparse
            if 0 in source.shape or 0 in filters.shape or lacks_kernel or self._has_gaps:
                return self._in_two_steps(x, source, residual, input_shape, out, path)
            options = (*self._key, input_shape)
            return self._planner.run((residual, source), options, path, out, None, self._weight.data, self._epilogue)
        except (ValueError, TypeError, MemoryError) as error:
            name_error(f"frozen {self._op}", error)
            raise

    def _in_two_steps(self, x: Any, source: Operand, residual: Any, input_shape: Any, out: Any, path: Any) -> Any:
        """Run the op itself and then the epilogue, for a call that no kernel of this weight's format can take."""
        weight = self._weight
        options = drafts.LayerOptions(**self._options) if self._options else None
        shape, convolution = drafts.geometry_of(source.shape, weight.filters.given_shape, options, input_shape)
        added = None if residual is None else operand("residual", residual)
        drafts.check_residual(None if added is None else Form.of(added), shape)
        plain = None if out is None else plain_out(out)
        result = Result.of(shape, self._dtype, out=None if plain is None else Form.of(plain))
        if plain is not None:
            check_out(plain, (added, source), in_place=True)

        if type(weight) is PackedWeight and weight.filters.is_pruned:
            arguments = self._weight_arguments(as_scipy(weight.data))
        else:
            arguments = self._weight_arguments(weight.unpacked())
        if convolution is not None:
            arguments["input_shape"] = input_shape
        sums = to_dense(OPS[self._op](x, **arguments, path=path), result.compute)
        added = None if added is None else to_dense(added, result.compute)
        epilogue = epilogue_of(result.compute, self._activation, None, self._bias, added)
        buffer = result.buffer(plain)
        tensor = convolution and (convolution.x if type(weight) is PhasedWeight else convolution.y)
        inner = 1 if tensor is None or tensor.channels_last else math.prod(tensor.spatial)
        channels = weight.filters.shape[0]
        rows = sums.size // max(channels if inner == 1 else inner, 1)
        run_kernel(finish_cells, (sums, epilogue, buffer, channels, inner), rows, sums.nbytes * SECONDS_PER_BYTE)
        y = result.from_buffer(buffer, plain)
        return y if out is None else out


def freeze(
    op: Callable[..., Any],
    weight: Any,
    bias: Any = None,
    *args: Any,
    activation: str | None = None,
    precision: Precision = "float32",
    **kwargs: Any,
) -> FrozenLayer:
    """Pack the weight of `linear` or a convolution once, for many calls. The other arguments are the op's own.

    The layer adds the bias and a `residual`, and applies the `activation`, in the same pass: "relu", "relu6", "gelu",
    "gelu_tanh" or "silu". It is a snapshot, which later changes to these arrays don't reach.

    With `precision="int16"`, a linear layer rounds each row of its weight and of its input to 16-bit integers, and
    sums those exactly. A product's error is at most `4e-5 * sqrt(inputs)` times the lengths of its two rows.

    >>> import sparsenn
    >>> layer = sparsenn.freeze(sparsenn.linear, [[1.0, 10.0], [-3.0, 1.0]], [0.5, 0.5], activation="relu")
    >>> layer([[1.0, 2.0]], residual=[[100.0, 0.0]])
    array([[121.5,   0. ]])
    """
    try:
        name = getattr(op, "__name__", "")
        if name not in _AXES or OPS[name] is not op:
            raise TypeError(f"op must be sparsenn.linear or one of sparsenn's convolutions, got {op!r}")
        if not isinstance(activation, str | None) or activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(map(repr, ACTIVATIONS))}, got {activation!r}")
        if misplaced := [keyword for keyword in _OF_EACH_CALL if keyword in kwargs]:
            raise TypeError(f"{misplaced[0]} isn't frozen; the layer takes input_shape, out and path on each call")
        bound = signature_of(op).bind(None, weight, bias, *args, **kwargs)
        bound.apply_defaults()
        return FrozenLayer(name, bound.arguments, activation, precision)
    except (ValueError, TypeError, MemoryError) as error:
        name_error("freeze", error)
        raise
