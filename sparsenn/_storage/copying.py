"""Copies between dense arrays. NumPy's casts of half precision, and its transposed copies, are many times slower."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from sparsenn_kernels import copying as kernels
from sparsenn_kernels.copying import SQUARE, Tiling

from .._runtime.threads import Launch
from .halves import for_kernel, is_float, is_half
from .sparse import Array, Shape

SECONDS_PER_BYTE = 0.04e-9  # to pass over memory once
# Below these sizes NumPy is as quick as a launch, and spares a compilation.
_FEWEST_HALVES, _FEWEST_CELLS = 1 << 9, 1 << 15
_SMALLEST_PLANE, _TILE_CELLS = 64, 1 << 13
_Axis = tuple[int, int, int]  # its size, and its strides in the source and the target, in elements
_Copy = Callable[[Array, Array], None]


def _merged_axes(shape: Shape, strides: Shape) -> list[_Axis]:
    """Innermost first, with axes that run on from each other made one."""
    axes: list[_Axis] = []
    target_stride = 1
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = (axes[-1][0] * size, *axes[-1][1:])
        elif size != 1:
            axes.append((size, stride, target_stride))
        target_stride *= size
    return axes


def _tiled(axes: list[_Axis], across: _Axis, itemsize: int) -> _Copy:
    """`across` is the axis along which the source's elements are adjacent."""
    is_transposed = across is not axes[0]
    down, *others = [axis for axis in axes if axis is not across] or [(1, 0, 0)]
    if is_transposed:
        kernel, target_stride, height, width = kernels.copy_transposed, across[2], SQUARE, SQUARE
    else:
        width = min(across[0], _TILE_CELLS)
        kernel, target_stride, height = kernels.copy_rows, down[2], min(_TILE_CELLS // width, down[0])
    tiling = Tiling(np.array(others, np.int64), len(others), down[0], across[0], down[1], target_stride, height, width)
    planes = math.prod(size for size, _, _ in others)
    seconds = planes * down[0] * across[0] * itemsize * SECONDS_PER_BYTE * (3 if is_transposed else 1)
    launch = Launch(kernel, planes * -(-down[0] // height) * -(-across[0] // width), seconds)
    return lambda target, source: launch((for_kernel(target), for_kernel(source), tiling))


@lru_cache(maxsize=256)
def _copier(shape: Shape, byte_strides: Shape, source: np.dtype[Any], target: np.dtype[Any]) -> _Copy | None:
    """Our copy of such an array into a contiguous one, or None where NumPy's will do."""
    if not all(is_float(dtype) and dtype.isnative for dtype in (source, target)):
        return None
    if is_half(target) and source.itemsize == 8:  # through float32 it would round twice
        return None
    casts_half = source != target and (is_half(source) or is_half(target))
    if math.prod(shape) < (_FEWEST_HALVES if casts_half else _FEWEST_CELLS):
        return None
    is_whole = not any(stride % source.itemsize for stride in byte_strides)
    axes = _merged_axes(shape, tuple(stride // source.itemsize for stride in byte_strides)) if is_whole else []
    across = next((axis for axis in axes if axis[1] == 1), None)
    if across is not None and across is axes[0]:
        return _tiled(axes, across, max(target.itemsize, 4)) if casts_half else None
    if across is not None and not is_half(target) and across[0] * axes[0][0] >= _SMALLEST_PLANE:
        return _tiled(axes, across, target.itemsize)
    return _through_bits if casts_half else None


def _through_bits(target: Array, source: Array) -> None:
    """NumPy gathers a slice at a time without casting it, and then we cast that."""
    step = max(16 * _TILE_CELLS * len(source) // source.size, 1)
    for first in range(0, len(source), step):
        if source.size > 16 * _TILE_CELLS * len(source):
            copy_into(target[first], source[first])
        else:
            copy_into(target[first : first + step], source[first : first + step].copy())


def copier_for(target: Array, source: Array) -> _Copy | None:
    if target.size < _FEWEST_HALVES or target.shape != source.shape or not target.flags.c_contiguous:
        return None
    return _copier(source.shape, source.strides, source.dtype, target.dtype)


def copy_into(target: Array, source: Array) -> None:
    """`target[...] = source`, for arrays that don't overlap."""
    if (copy := copier_for(target, source)) is not None:
        copy(target, source)
    elif target.dtype == source.dtype:
        target[...] = source
    else:
        with np.errstate(over="ignore", invalid="ignore"):  # beyond float16's range is inf, as if computed so
            np.copyto(target, source, casting="unsafe")
