"""Maps an op over aligned blocks."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask
import dask.array
import numpy as np
import scipy.sparse
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.utils import cached_cumsum, parse_bytes

from .._planning.calls import as_tuple
from .._planning.trace import untraced
from .._runtime.threads import serially
from .._storage.operands import operand
from .._storage.sparse import Shape, Sparse, to_scipy

Chunks = tuple[tuple[int, ...], ...]
Lazy = Any  # a Dask array


def is_sparse(x: Lazy) -> bool:
    return bool(scipy.sparse.issparse(x._meta))


def as_lazy(name: str, value: Any) -> Lazy:
    """An array in memory becomes one chunk. Sparse chunks become CSR, which Dask can slice."""
    if not isinstance(value, dask.array.Array):
        x = operand(name, value)
        value = to_scipy(x.csr, x.shape, x.is_matrix) if isinstance(x, Sparse) else x
        value = dask.array.from_array(value, -1, name=False, asarray=False, meta=example(value, (0,) * value.ndim))
    elif any(math.isnan(size) for size in value.shape):
        raise ValueError(f"{name} has unknown chunk sizes; call {name}.compute_chunk_sizes() first")
    elif is_sparse(value) and value.ndim == 2:
        value = value.map_blocks(_checked_csr, meta=example(value, (0, 0)))
    elif isinstance(value._meta, np.ma.MaskedArray):
        operand(name, value._meta)  # raises
    if is_sparse(value) and value.ndim != 2:
        raise ValueError(f"{name} must be 2-D to be sparse beside Dask arrays, got shape {value.shape}")
    return value


def _checked_csr(block: Any) -> Any:
    x = operand("a chunk", block)
    return to_scipy(x.csr, x.shape, x.is_matrix) if isinstance(x, Sparse) else block


def example(x: Any, shape: Shape) -> Any:
    """Zeros stored as `x`, or its chunks, are."""
    like = getattr(x, "_meta", x)
    if not scipy.sparse.issparse(like):
        return np.zeros(shape, x.dtype)
    kind = scipy.sparse.csr_matrix if isinstance(like, scipy.sparse.spmatrix) else scipy.sparse.csr_array
    return kind(shape, dtype=x.dtype) if len(shape) == 2 else like


def try_out(op: Callable[..., Any], inputs: dict[str, Lazy], options: dict[str, Any]) -> tuple[Any, ...]:
    """Runs the op on one cell of each input, which checks its options now and shows its results' types."""
    with untraced():
        return as_tuple(op(**options | {name: example(x, (1,) * x.ndim) for name, x in inputs.items()}))


def regular(size: int, step: int) -> tuple[int, ...]:
    return (step,) * (size // step) + ((size % step,) if size % step or not size else ())


def chunks_keeping_whole(x: Lazy, whole: Sequence[int]) -> Chunks:
    """Joins the chunks along some axes, and splits the others if a block would grow past both its old size
    and Dask's configured one."""
    chunks = [
        (x.shape[axis],) if axis in whole else tuple(filter(None, sizes)) or (0,) for axis, sizes in enumerate(x.chunks)
    ]
    budget = max(math.prod(x.chunksize), parse_bytes(dask.config.get("array.chunk-size")) // x.dtype.itemsize)
    for axis in range(x.ndim):
        block = math.prod(map(max, chunks))
        if block > budget and axis not in whole and not is_sparse(x):
            chunks[axis] = regular(x.shape[axis], max(max(chunks[axis]) * budget // block, 1))
    return tuple(chunks)


def first_position(chunks: Chunks, index: Shape) -> int:
    """The row-major position at which a block starts."""
    position = 0
    for sizes, at in zip(chunks, index, strict=False):
        starts = cached_cumsum(sizes, initial_zero=True)
        position = position * starts[-1] + starts[at]
    return position


class Task:
    """One block's call. It is opaque to Dask, which would otherwise look for keys among the options."""

    def __init__(self, function: Callable[..., Any], names: Sequence[str], options: dict[str, Any]) -> None:
        self._function, self._names, self._options = function, names, options

    def __call__(self, *blocks: Any) -> tuple[Any, ...]:
        with serially():  # Dask already runs one task per core
            return as_tuple(self._function(**self._options | dict(zip(self._names, blocks, strict=True))))


class Output(NamedTuple):
    example: Any
    chunks: Chunks


def _aligned_index(index: tuple[int, ...], x: Lazy) -> tuple[int, ...]:
    return tuple(index[axis] if count > 1 else 0 for axis, count in enumerate(x.numblocks))


def map_op(
    function: Callable[..., Any],
    inputs: dict[str, Lazy],
    options: dict[str, Any],
    outputs: Sequence[Output],
    block_options: Callable[[Shape], dict[str, Any]] = lambda index: {},
) -> Any:
    """Calls `function` for each block of the first output, on the inputs' blocks of the same index.

    Axes align from the left, and an axis with one chunk serves every index. `block_options` is given the index.
    """
    label, grid = getattr(function, "__name__", "sparsenn"), outputs[0].chunks
    options = {name: value for name, value in options.items() if name not in inputs}
    token = tokenize(label, {name: x.name for name, x in inputs.items()}, options, grid)
    calls, call_name = {}, f"{label}-call-{token}"
    for index in itertools.product(*[range(len(sizes)) for sizes in grid]):
        task = Task(function, list(inputs), options | block_options(index))
        calls[call_name, *index] = (task, *[(x.name, *_aligned_index(index, x)) for x in inputs.values()])
    graph = HighLevelGraph.from_collections(call_name, calls, dependencies=list(inputs.values()))

    results = []
    for number, output in enumerate(outputs):
        name, rank = f"{label}-{number}-{token}", len(output.chunks)
        layer = {(name, *key[1 : rank + 1]): (operator.itemgetter(number), key) for key in calls}
        whole = HighLevelGraph({**graph.layers, name: layer}, {**graph.dependencies, name: {call_name}})
        results.append(dask.array.Array(whole, name, output.chunks, meta=example(output.example, (0,) * rank)))
    return results[0] if len(results) == 1 else tuple(results)
