"""Checks coordinates, and sorts them. Here they are columns, (4, sites): the sample, and then three axes."""

from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.points.search import BIAS

from ..._storage.halves import is_float
from ..._storage.operands import LazyOperandError, operand
from ..._storage.sparse import Array, Shape, Sparse

WHOLE_SAMPLES = "make a map for each chunk of whole samples, and map over those with dask.delayed"
_MERGING = (
    "merge them with `sites, owner = np.unique(coordinates, axis=0, return_inverse=True)` and "
    "`merged = np.zeros((len(sites), x.shape[1]), x.dtype); np.add.at(merged, owner, x)`"
)


def first_row(is_bad: Array, coordinates: Array) -> str:
    row = int(is_bad.reshape(len(coordinates), -1).any(axis=1).argmax())
    return f"row {row} is {coordinates[row].tolist()}"


def checked_coordinates(given: Any) -> Array:
    """A read-only copy, in int32."""
    if isinstance(given, np.ma.MaskedArray) or getattr(given, "dtype", None) == np.dtype(object):
        raise TypeError("coordinates must be a plain array of integers, with no mask and no objects")
    try:
        coordinates = operand("coordinates", given)
    except LazyOperandError:
        raise TypeError(f"coordinates is a Dask array; {WHOLE_SAMPLES}") from None
    if isinstance(coordinates, Sparse):
        raise TypeError("coordinates must be a dense array of integers, got a sparse one; pass its .toarray()")
    if coordinates.ndim != 2 or not 2 <= coordinates.shape[1] <= 4:
        raise ValueError(
            f"coordinates must have a row for each site: its sample, and then one to three axes; "
            f"got shape {coordinates.shape}"
        )
    if coordinates.size and coordinates.dtype.kind not in "iu":
        is_fraction = coordinates != np.floor(coordinates) if is_float(coordinates.dtype) else np.ones(len(coordinates))
        raise TypeError(
            f"coordinates must be integers, got {coordinates.dtype}, and {first_row(is_fraction, coordinates)}; "
            "pass np.floor(points / voxel_size).astype(int)"
        )
    if coordinates.size and not -BIAS <= int(coordinates.min()) <= int(coordinates.max()) < BIAS:
        is_outside = (coordinates < -BIAS) | (coordinates >= BIAS)
        raise ValueError(f"coordinates must fit int32, and {first_row(is_outside, coordinates)}; use larger voxels")
    own = np.array(coordinates, np.int32, order="C")
    own.flags.writeable = False
    return own


def as_columns(coordinates: Array) -> Array:
    columns = np.zeros((4, len(coordinates)), np.int32)
    columns[0], columns[5 - coordinates.shape[1] :] = coordinates[:, 0], coordinates[:, 1:].T
    return columns


def require_inside(coordinates: Array, columns: Array, spatial_shape: Shape) -> None:
    if columns.size and (columns.min() < 0 or (columns[-len(spatial_shape) :].max(axis=1) >= spatial_shape).any()):
        is_outside = (coordinates < 0) | (coordinates >= (BIAS, *spatial_shape))
        raise ValueError(
            f"coordinates must lie within spatial_shape={spatial_shape}, in a sample that isn't negative, and "
            f"{first_row(is_outside, coordinates)}; shift or crop them"
        )


def _sorting(columns: Array) -> tuple[Array, Array]:
    """The rows in order, and whether each of those differs from the one before.

    As many axes as fit a word beside the row's number are sorted at once, the last ones first.
    """
    count = columns.shape[1]
    row_bits, is_new = count.bit_length(), np.ones(count, bool)
    keys, used, order = np.arange(count), row_bits, None
    for column in columns[::-1] if count else ():
        lowest = int(column.min())
        bits = (int(column.max()) - lowest).bit_length()
        if used + bits > 63:
            moves = np.sort(keys) & ((1 << row_bits) - 1)
            keys, used, order = np.arange(count), row_bits, moves if order is None else order[moves]
        if bits:
            digits = np.subtract(column if order is None else column[order], lowest, dtype=np.int64)
            keys |= np.left_shift(digits, used, out=digits)
            used += bits
    keys.sort()
    moves = keys & ((1 << row_bits) - 1)
    if order is None:
        keys >>= row_bits
        is_new[1:] = keys[1:] != keys[:-1]
        return moves, is_new
    ordered = columns.take(order := order[moves], axis=1)
    is_new[1:] = (ordered[:, 1:] != ordered[:, :-1]).any(axis=0)
    return order, is_new


class Side(NamedTuple):
    """The sites at one end of a map."""

    coordinates: Array  # by row
    spatial_shape: Shape | None
    rows: Array  # by rank in sorted order


def given_side(coordinates: Array, spatial_shape: Shape | None) -> tuple[Side, Array]:
    """With its sites in sorted order."""
    columns = as_columns(coordinates)
    if spatial_shape is not None:
        require_inside(coordinates, columns, spatial_shape)
    rows, is_new = _sorting(columns)
    if not is_new.all():
        first, second = rows[is_new.argmin() - 1 :][:2]
        raise ValueError(
            f"coordinates has a repeated site: rows {first} and {second} are both {coordinates[first].tolist()}; "
            + _MERGING
        )
    return Side(coordinates, spatial_shape, rows), columns.take(rows, axis=1)


def distinct_side(columns: Array, spatial_shape: Shape, ranks: Array) -> Side:
    """Each site once, in sorted order. `ranks` gets the place of each of `columns` among those."""
    order, is_new = _sorting(columns)
    ranks[order] = is_new.cumsum(dtype=np.int32) - 1
    distinct = columns.take(order[is_new], axis=1)
    coordinates = np.stack([distinct[0], *distinct[-len(spatial_shape) :]], axis=1)
    coordinates.flags.writeable = False
    return Side(coordinates, spatial_shape, np.arange(len(coordinates)))
