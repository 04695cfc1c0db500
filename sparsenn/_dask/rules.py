"""How calls are cut between cells, rows and windows."""

from collections.abc import Collection
from functools import partial
from types import SimpleNamespace
from typing import Any

from .._arguments import integer
from .._ops.windows import Unflattened, is_sequence, tensor_of
from .._planning.spec import Arguments
from .._planning.splits import Cells, Rows, Windows
from .._storage.operands import require_shape
from .._storage.sparse import Shape
from .call import Cut, LazyCall
from .chunks import (
    Chunks,
    Lazy,
    chunks_keeping_whole,
    first_position,
    first_thick_axis,
    fitted,
    most_divided,
    rescaled,
)


def _aligned(call: LazyCall, arrays: dict[str, Lazy], x_chunks: Chunks, grid: Chunks) -> dict[str, Lazy]:
    """The forward op's input takes `x_chunks`. The rest are its results, or their gradients."""
    x, shape = call.spec.arrays[0], tuple(map(sum, grid))
    for name in arrays.keys() - {x}:
        require_shape(name, arrays[name], shape, "the forward call's result")
    return {name: array.rechunk(x_chunks if name == x else grid) for name, array in arrays.items()}


def _cut_around(call: LazyCall, arrays: dict[str, Lazy], whole: Collection[int]) -> Cut:
    """For an op whose input and result differ only on the axes that stay whole."""
    x, shape = call.input, call.result_shape()
    alike = [array for array in arrays.values() if array is x or array.shape == shape]
    chunks = chunks_keeping_whole(most_divided(alike), whole)
    grid = fitted(chunks, shape, whole)
    return Cut(grid, _aligned(call, arrays, fitted(chunks, x.shape, whole), grid))


def _moved(name: str, offset: int, chunks: Chunks, index: Shape) -> Arguments:
    return {name: offset + first_position(chunks, index)}


def by_cells(call: LazyCall, split: Cells) -> Any:
    arrays, examples = call.make_lazy(), call.try_out()
    if split.offset is None:
        return call.run(_cut_around(call, arrays, ()), examples)
    (x,) = arrays.values()
    cut = _cut_around(call, arrays, range(first_thick_axis(x, x.ndim) + 1, x.ndim))
    cut.block_options = partial(_moved, split.offset, integer(split.offset, call.options[split.offset]), cut.grid)
    return call.run(cut, examples)


def by_rows(call: LazyCall, split: Rows) -> Any:
    arrays, row_axes, unit = call.make_lazy(*split.shared), 1, {}
    if split.trailing_shape is not None:
        row_shape = call.options[split.trailing_shape]
        row_axes = len(row_shape) if is_sequence(row_shape) else 1
        unit = {split.trailing_shape: (1,) * row_axes}
    examples, shape = call.try_out(**unit), call.result_shape()
    first = len(shape) - row_axes if split.axis is None else int(call.options[split.axis]) % max(len(shape), 1)
    return call.run(_cut_around(call, arrays, range(first, first + row_axes)), examples, shape[first:])


def _cut_flattened(call: LazyCall, arrays: dict[str, Lazy], tensor: Unflattened, is_divisible: bool) -> Cut:
    """Between the items of the tensor's first axis, each of which is a whole number of rows."""
    x, (rows, columns), items = arrays["x"], call.result_shape(), tensor.shape[0] if is_divisible else 1
    x_unit, y_unit = x.shape[0] // max(items, 1), rows // max(items, 1)
    sizes = chunks_keeping_whole(x, [1])[0]
    grid = (rescaled(sizes, x_unit, y_unit), (columns,))
    aligned = _aligned(call, arrays, (rescaled(sizes, x_unit, x_unit), x.shape[1:]), grid)
    return Cut(grid, aligned, {"input_shape": (-1, *tensor.shape[1:]) if is_divisible else tensor.shape})


def by_samples(call: LazyCall, tensor: Unflattened, shared: tuple[str, ...]) -> Any:
    """With nothing `shared`, between channels too."""
    arrays, options = call.make_lazy(*shared), call.options

    # The results' types don't depend on the geometry.
    unit: Arguments = {"kernel_size": 1, "stride": 1, "padding": 0, "output_padding": 0, "dilation": 1, "groups": 1}
    unit["input_shape"] = None if tensor.split is None else (1,) * len(tensor.shape)
    unit["weight_shape"] = None if options.get("weight_shape") is None else (1,) * (tensor.axes + 2)
    examples = call.try_out(**unit)

    spatial = range(tensor.first_spatial, tensor.first_spatial + tensor.axes)
    whole = range(len(tensor.batch), len(tensor.shape)) if shared else spatial
    if tensor.split is None:
        cut = _cut_around(call, arrays, whole)
        cut.options = {"input_shape": None}
    else:
        cut = _cut_flattened(call, arrays, tensor, 0 not in whole)
    if not shared:
        return call.run(cut, examples)
    y = call.spec.shape(options | call.arrays | {"x": SimpleNamespace(shape=tensor.shape), "input_shape": None})
    return call.run(cut, examples, (tensor._replace(shape=y).channels,))


def by_windows(call: LazyCall, split: Windows) -> Any:
    layout = (call.options["input_shape"], split.axes, call.options.get("channels_last", False))
    tensor = tensor_of(call.make_lazy()["x"].shape, *layout, is_per_channel=not split.shared)
    return by_samples(call, tensor, split.shared)
