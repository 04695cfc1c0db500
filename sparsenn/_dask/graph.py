"""Maps a function over aligned blocks. Only Dask's public functions are used, so array expressions work too."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array
import dask.sizeof
import numpy as np

from .._planning.calls import as_tuple
from .._planning.spec import Arguments
from .._runtime.threads import serially
from .._storage.sparse import Shape
from .chunks import Chunks, Lazy, is_scipy, is_sparse, meta_like, stored_like, to_dense

BlockOptions = Callable[[Shape], Arguments]  # from a block's index


def _unnested(blocks: Any) -> list[Any]:
    """Dask hands over the blocks along a dropped axis as a list."""
    return [block for inner in blocks for block in _unnested(inner)] if isinstance(blocks, list) else [blocks]


class _Results:
    """A block's results, in a box that Dask won't look into."""

    def __init__(self, *arrays: Any) -> None:
        self.arrays = arrays

    def __sizeof__(self) -> int:
        return sum(dask.sizeof.sizeof(array) for array in self.arrays)  # by which a cluster spills


class _Task:
    """One block's call. It is opaque to Dask, which would otherwise look for keys among the options."""

    def __init__(self, call: Callable[..., Any], names: list[str], grid: Shape, options: BlockOptions | None) -> None:
        self._call, self._names, self._grid, self._options = call, names, grid, options

    def __call__(self, number: Any, *blocks: Any) -> _Results:
        arguments = dict(zip(self._names, _unnested([*blocks]), strict=True))
        if self._options is not None:
            arguments |= self._options(tuple(map(int, np.unravel_index(number.item(), self._grid))))
        with serially():  # Dask already runs one task per core
            return _Results(*as_tuple(self._call(**arguments)))


def _as_declared(number: int, meta: Any, results: Any) -> Any:
    """An input's chunks need not all be stored as its meta is, but ours are."""
    result = _unnested(results)[0].arrays[number]
    if is_sparse(result) != is_sparse(meta) or is_scipy(result) != is_scipy(meta):
        return stored_like(meta, to_dense(result))
    return result if result.dtype == meta.dtype else result.astype(meta.dtype)


def _pick(number: int, results: Any, **unused: Any) -> Any:
    """Dask also tries this, and `_add`, on an empty array."""
    return _Results(results.arrays[number]) if isinstance(results, _Results) else results


def _add(results: Any, **unused: Any) -> Any:
    """Sparse terms share one pattern, which SciPy's own sum wouldn't keep."""
    if isinstance(results, np.ndarray):
        return results
    terms = [each.arrays[0] for each in _unnested(results)]
    if not is_sparse(terms[0]):
        return _Results(np.asarray(sum(term.astype(np.promote_types(term.dtype, np.float32)) for term in terms)))
    total = terms[0].copy()
    total.data = sum(term.data for term in terms)
    return _Results(total)


class Mapped:
    """`call` on each block of a `grid`, given the blocks of the same index in the `aligned` arrays.

    Axes align from the left. An axis with one chunk serves every index, and a `shared` array goes whole.
    """

    def __init__(
        self,
        call: partial[Any],
        grid: Shape,
        aligned: dict[str, Lazy],
        shared: dict[str, Lazy],
        options: BlockOptions | None = None,
    ) -> None:
        self._label, self._axes = call.func.__name__, tuple(range(len(grid)))
        numbers = dask.array.from_array(np.arange(math.prod(grid)).reshape(grid), 1)
        pairs, unused = [numbers, self._axes], len(grid)
        for name, x in (aligned | shared).items():
            on_grid = [name in aligned and axis < len(grid) and x.numblocks[axis] > 1 for axis in range(x.ndim)]
            axes = tuple(axis if on_grid[axis] else unused + axis for axis in range(x.ndim))
            pairs += [x if name in aligned else x.rechunk(-1), axes]
            unused += x.ndim
        task, ones = _Task(call, [*aligned, *shared], grid, options), dict.fromkeys(self._axes, 1)
        self._calls = self._blockwise(task, self._axes, *pairs, adjust_chunks=ones, meta=np.empty((0,) * len(grid)))

    def _blockwise(self, *arguments: Any, meta: Any, **keywords: Any) -> Lazy:
        options = {"align_arrays": False, "token": self._label, "dtype": meta.dtype, "meta": meta}
        return dask.array.blockwise(*arguments, **options, **keywords)

    def _array(self, source: Lazy, number: int, example: Any, chunks: Chunks) -> Lazy:
        if is_scipy(example) and len(chunks) != 2 and any(len(sizes) > 1 for sizes in chunks):
            shape = tuple(map(sum, chunks))
            raise ValueError(
                f"Dask can join SciPy's sparse chunks only in 2-D, and the result has shape {shape}; "
                "leave out out_format='csr', or give x two axes"
            )
        meta, by_axis = meta_like(example, len(chunks)), list(enumerate(chunks))
        return self._blockwise(
            partial(_as_declared, number, meta),
            tuple(range(len(chunks))),
            *(source, tuple(range(source.ndim))),
            adjust_chunks=dict(by_axis[: source.ndim]),
            new_axes={axis: sizes[0] for axis, sizes in by_axis[source.ndim :]},
            meta=meta,
        )

    def joined(self, number: int, example: Any, chunks: Chunks) -> Lazy:
        """The array whose chunks are each block's result of this `number`, stored as `example` is."""
        return self._array(self._calls, number, example, chunks)

    def summed(self, number: int, example: Any, shape: Shape) -> Lazy:
        """The sum of those results, in a tree whose order depends only on the grid."""
        options = {"dtype": np.float64, "concatenate": False, "meta": np.empty(0), "name": f"{self._label}-sum"}
        total = dask.array.reduction(self._calls, partial(_pick, number), _add, combine=_add, **options)
        return self._array(total, 0, example, tuple((size,) for size in shape))
