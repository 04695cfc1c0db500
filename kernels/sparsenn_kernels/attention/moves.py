"""Brings rows into a thread's workspace, in the compute type, and turns them into columns."""

from typing import Any

from ..lang.floats import load_first_like, widened
from ..lang.loops import when
from ..lang.memory import lanes_of, load_like, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector, as_vector
from ..lang.vector import select
from ..routines import call, routine
from ..tiles import load_transposed
from .problem import Floats, Heads, Stored, bytes_of, either, padded, retyped, row_of


@primitive
def _load_as(like: Vector, source: Pointer) -> Vector:
    return as_vector(widened(load_like(like, source)), like.dtype, None)


@primitive
def _load_first_as(like: Vector, source: Pointer, count: int) -> Vector:
    return as_vector(widened(load_first_like(like, source, count)), like.dtype, None)


@routine
def pack_rows(
    target: Floats, stride: int, source: Stored, source_bytes: int, rows: int, width: int, scale: float
) -> None:
    """Set `target = scale * source`, with zeros from `width` to `stride`, which is whole registers."""
    factor = splat(target, scale)
    lanes = lanes_of(target)
    whole = width & -lanes
    for row in range(rows):
        data = retyped(bytes_of(source) + row * source_bytes, source)
        out = target + row * stride
        for at in range(0, whole, lanes):
            store(out + at, _load_as(factor, data + at) * factor)
        for at in range(whole, stride, lanes):
            store(out + at, _load_first_as(factor, data + at, width - at) * factor)


@primitive
def _turn_square(target: Pointer, target_stride: int, source: Pointer, stride: int) -> None:
    for index, values in enumerate(load_transposed(source, stride)):
        store(target + index * target_stride, values)


@routine
def turn(target: Floats, target_stride: int, source: Floats, stride: int, rows: int, columns: int) -> None:
    """Set `target = source.T`, in squares of one register. Both have room for whole squares."""
    for top in range(0, rows, lanes_of(source)):
        for left in range(0, columns, lanes_of(source)):
            _turn_square(target + (left * target_stride + top), target_stride, source + (top * stride + left), stride)


def _locate(heads: Heads, head: int, first: int, width: int, spare: Pointer, is_read_once: bool) -> tuple[Any, ...]:
    """Return whether the rows are read in place, where they start, and their stride.

    A product needs them packed, since rows far apart would share a few cache sets. A kernel that reads them
    once, in vectors, needs only whole registers.
    """
    itemsize = spare.dtype.itemsize
    rows = row_of(heads, head, first, spare)
    stride = padded(spare, width)
    is_in_place = (heads.itemsize == itemsize) & (stride == width if is_read_once else heads.stride == width * itemsize)
    own_stride = heads.stride >> (itemsize.bit_length() - 1)
    return is_in_place, either(is_in_place, rows, spare), select(is_in_place, own_stride, stride)


@primitive
def fetch(
    heads: Heads, head: int, first: int, count: int, width: int, spare: Pointer, is_read_once: bool = False
) -> tuple[Pointer, int]:
    """Return some rows as (pointer, stride). If need be, they are copied to `spare`, padded to whole registers."""
    is_in_place, rows, stride = _locate(heads, head, first, width, spare, is_read_once)
    with when(~is_in_place):
        call(heads.pack, spare, stride, row_of(heads, head, first, spare), heads.stride, count, width, 1.0)
    return rows, stride


@primitive
def fetched(heads: Heads, head: int, first: int, width: int, spare: Pointer) -> tuple[Pointer, int]:
    """Return what an earlier `fetch` did."""
    _, rows, stride = _locate(heads, head, first, width, spare, False)
    return rows, stride
