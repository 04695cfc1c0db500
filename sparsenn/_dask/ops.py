"""How ReLU, dropout, softmax, pooling and linear split into blocks."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from .._arguments import integer
from .._ops.linear import output_shape
from .._ops.pool.geometry import Window
from .._storage.operands import require_shape
from .blocks import Chunks, Lazy, Output, as_lazy, chunks_keeping_whole, first_position, map_op, try_out

Op = Callable[..., Any]
Arguments = dict[str, Any]


def _lazy_inputs(arguments: Arguments, *names: str) -> dict[str, Lazy]:
    return {
        name: as_lazy(name, arguments[name])
        for name in names
        if name in arguments and (arguments[name] is not None or name not in ("indices", "bias"))
    }


def _lead(inputs: dict[str, Lazy]) -> Lazy:
    return max(inputs.values(), key=lambda x: x.npartitions)


def _same_shape(op: Op, arguments: Arguments, inputs: dict[str, Lazy], chunks: Chunks, **extras: Any) -> Any:
    *_, last = inputs
    for name, x in inputs.items():
        require_shape(name, x, inputs[last].shape, last)
    (result,) = try_out(op, inputs, arguments)
    return map_op(
        op, {name: x.rechunk(chunks) for name, x in inputs.items()}, arguments, [Output(result, chunks)], **extras
    )


def elementwise(op: Op, arguments: Arguments) -> Any:
    inputs = _lazy_inputs(arguments, "dy", "x")
    return _same_shape(op, arguments, inputs, _lead(inputs).chunks)


def dropout(op: Op, arguments: Arguments) -> Any:
    """A block must be one run of row-major positions, so that an offset places its mask."""
    inputs, offset = _lazy_inputs(arguments, "dy", "x"), integer("offset", arguments["offset"])
    x = _lead(inputs)
    first_whole = next((axis + 1 for axis, size in enumerate(x.chunksize) if size > 1), x.ndim)
    chunks = chunks_keeping_whole(x, range(first_whole, x.ndim))

    return _same_shape(
        op, arguments, inputs, chunks, block_options=lambda index: {"offset": offset + first_position(chunks, index)}
    )


def softmax(op: Op, arguments: Arguments) -> Any:
    inputs = _lazy_inputs(arguments, "dy", "x", "y")
    x = _lead(inputs)
    axis = integer("axis", arguments["axis"], -max(x.ndim, 1), max(x.ndim, 1) - 1)
    return _same_shape(op, arguments, inputs, chunks_keeping_whole(x, [axis % max(x.ndim, 1)]))


def _rescaled(sizes: Sequence[int], old_unit: int, new_unit: int) -> tuple[int, ...]:
    """Chunks of whole units, cut near where these are, and measured in the new unit."""
    edges = np.unique(np.cumsum([0, *sizes]) // old_unit).tolist() if old_unit else []
    return tuple([(stop - start) * new_unit for start, stop in pairwise(edges)]) or (0,)


def pool(op: Op, arguments: Arguments) -> Any:
    inputs, axes = _lazy_inputs(arguments, "dy", "x", "indices"), int(op.__name__[len("max_pool")])
    x, window = inputs["x"], Window(axes, *[arguments[name] for name in Window._fields[1:]])
    pooling = window.over(x.shape)
    tensor, pooled = pooling.tensor_shape, pooling.result_shape
    for name in inputs.keys() - {"x"}:
        require_shape(name, inputs[name], pooled, "the pooled result")

    if tensor == x.shape and (x.ndim != 2 or len(tensor) > axes):
        x_chunks = chunks_keeping_whole(x, range(x.ndim - axes, x.ndim))
        y_chunks = (*x_chunks[:-axes], *[(size,) for size in pooled[-axes:]])
        block_shape = None
    else:  # A flattened tensor is cut between samples. With no batch axis it is one sample.
        samples = tensor[0] if len(tensor) > axes else 1
        x_unit, y_unit = (rows // max(samples, 1) for rows in (x.shape[0], pooled[0]))
        rows = chunks_keeping_whole(x, [1])[0]
        x_chunks, y_chunks = (
            (_rescaled(rows, x_unit, x_unit), x.shape[1:]),
            (_rescaled(rows, x_unit, y_unit), pooled[1:]),
        )
        block_shape = (-1, *tensor[1:]) if len(tensor) > axes else tensor
    arguments = arguments | {"input_shape": block_shape}

    # The types don't depend on the geometry, so one cell shows them.
    unit = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1, "input_shape": (1,) * (axes + 1)}
    unit |= {"input_shape": None} if x.ndim != 2 else {}
    results = try_out(op, inputs, arguments | unit)
    blocks = {name: value.rechunk(x_chunks if name == "x" else y_chunks) for name, value in inputs.items()}
    return map_op(
        op, blocks, arguments, [Output(result, x_chunks if "dy" in inputs else y_chunks) for result in results]
    )


def linear(op: Op, arguments: Arguments) -> Any:
    if "dy" in arguments:
        raise TypeError(
            "Dask arrays aren't supported, because the weight's gradient sums over every block; "
            "call it on each block with dask.delayed, and add the results"
        )
    inputs = _lazy_inputs(arguments, "x", "weight", "bias")
    x, shape = inputs["x"], output_shape(inputs["x"], inputs["weight"], inputs.get("bias"))
    chunks = chunks_keeping_whole(x, [x.ndim - 1])
    (result,) = try_out(op, inputs, arguments)
    blocks = {name: value.rechunk(chunks if name == "x" else -1) for name, value in inputs.items()}
    return map_op(op, blocks, arguments, [Output(result, (*chunks[:-1], shape[-1:]))])
