"""Reads Matrix Market files.

Not with `scipy.io.mmread`, which ends the process on some files, and on others reads only the start of a number.
"""

import io
import warnings
from typing import Any

import numpy as np
import scipy.sparse

from .._storage.sparse import Array, index_type

BANNER = b"%%matrixmarket"
_FIELDS = ("real", "double", "integer", "unsigned-integer", "pattern")
_MIRROR_SIGNS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}
_PADDING = b" \t\r\n\f\v\0\x1a"  # the last is DOS's end of file


class MarketError(Exception):
    """Says what is wrong with the file, in words that follow its name."""


def _kind(banner: str) -> tuple[bool, str, str]:
    """Whether the file lists coordinates, its field and its symmetry."""
    match banner.lower().split()[1:]:
        case ["matrix", _, "complex", *_]:
            raise MarketError("holds complex numbers; save their real parts or their magnitudes")
        case ["matrix", "coordinate" | "array" as layout, field, symmetry, *_]:
            if field in _FIELDS and symmetry in _MIRROR_SIGNS and (layout, field) != ("array", "pattern"):
                return layout == "coordinate", field, symmetry
    raise MarketError(f"starts with {banner.strip()[:80]!r}, not as in '%%MatrixMarket matrix coordinate real general'")


def _sizes(text: io.TextIOWrapper, names: tuple[str, ...]) -> tuple[list[int], int]:
    """The numbers on the first line after the comments, and that line's number."""
    for number, line in enumerate(iter(text.readline, ""), 2):
        if words := line.partition("%")[0].split():
            if len(words) != len(names) or not all(word.isdecimal() and int(word) < 2**53 for word in words):
                raise MarketError(f"must count its {', '.join(names)} on line {number}, not {line.strip()[:80]!r}")
            return list(map(int, words)), number
    raise MarketError("is truncated: it ends before its sizes")


def _check_line(line: str, number: int, width: int) -> None:
    words = line.partition("%")[0].split()
    for word in words:
        try:
            float(word)
        except ValueError:
            stray = next((each for each in word if each not in "0123456789+-.eE"), word[:40])
            raise MarketError(f"has {stray!r} on line {number}; write numbers as in 1234.5 or 1e-3") from None
    if len(words) not in (0, width):
        raise MarketError(f"has {len(words)} numbers on line {number}, where its first line calls for {width}")


def _table(text: io.TextIOWrapper, first_line: int, count: int, width: int) -> Array:
    """The rest of the file, as (count, width). Every index below 2**53 is exact in float64."""
    start = text.tell()
    try:
        with warnings.catch_warnings(action="ignore"):  # that there are no entries
            table: Array = np.loadtxt(text, np.dtype([("numbers", np.float64, (width,))]), "%", ndmin=1)["numbers"]
    except ValueError:
        text.seek(start)
        for number, line in enumerate(text, first_line):  # slow, so it is done only to word the error
            _check_line(line, number, width)
        raise
    if len(table) != count:
        fault = "truncated" if len(table) < count else "too long"
        raise MarketError(f"is {fault}: it declares {count} entries, and has {len(table)}")
    return table


def _values(column: Array, field: str) -> Array:
    if "integer" not in field:
        return np.ascontiguousarray(column)
    if not (is_whole := np.isfinite(column) & (column == np.trunc(column))).all():
        raise MarketError(f"declares integers, but holds {column[~is_whole][0]}; change its first line to 'real'")
    return column.astype(np.float32)  # the type that integers are computed in


def _indices(column: Array, size: int, axis: str) -> Array:
    if not (is_valid := (column >= 1) & (column <= size) & (column == np.trunc(column))).all():
        raise MarketError(f"has the {axis} {column[~is_valid][0]:g}, which is out of bounds: they run from 1 to {size}")
    return (column - 1).astype(index_type(size))


def _check_one_triangle(rows: Array, columns: Array) -> None:
    if (rows < columns).any() and (rows > columns).any():
        pairs = np.stack([rows, columns])
        if np.unique(np.sort(pairs, axis=0), axis=1).size < np.unique(pairs, axis=1).size:
            raise MarketError("is symmetric, yet lists both triangles; change its first line to 'general'")


def _sparse(table: Array, shape: tuple[int, int], field: str, sign: int) -> Any:
    rows, columns = _indices(table[:, 0], shape[0], "row"), _indices(table[:, 1], shape[1], "column")
    values = np.ones(len(table)) if field == "pattern" else _values(table[:, 2], field)
    if sign:
        _check_one_triangle(rows, columns)
        mirrored = rows != columns
        values = np.concatenate([values, sign * values[mirrored]])
        rows, columns = np.concatenate([rows, columns[mirrored]]), np.concatenate([columns, rows[mirrored]])
    return scipy.sparse.coo_array((values, (rows, columns)), shape)


def _dense(text: io.TextIOWrapper, first_line: int, shape: tuple[int, int], field: str, sign: int) -> Array:
    """Stored by columns. A symmetric matrix has only its lower triangle, and a skew one not even the diagonal."""
    if not sign:
        values = _values(_table(text, first_line, shape[0] * shape[1], 1)[:, 0], field)
        return np.ascontiguousarray(values.reshape(shape, order="F"))
    first_diagonal = 1 if sign < 0 else 0
    longest = shape[0] - first_diagonal
    values = _values(_table(text, first_line, longest * (longest + 1) // 2, 1)[:, 0], field)
    matrix = np.zeros(shape, values.dtype)
    columns, rows = np.triu_indices(shape[0], first_diagonal)
    matrix[rows, columns], matrix[columns, rows] = values, sign * values
    return matrix


def read(content: bytes) -> Any:
    """A COO array or a dense one, as the file holds it."""
    text = io.TextIOWrapper(io.BytesIO(content.rstrip(_PADDING)), "utf-8-sig", "replace")
    is_sparse, field, symmetry = _kind(text.readline())
    (rows, columns, *entries), line = _sizes(text, ("rows", "columns", "entries") if is_sparse else ("rows", "columns"))
    sign = _MIRROR_SIGNS[symmetry]
    if sign and rows != columns:
        raise MarketError(f"is {symmetry}, but its shape {rows, columns} isn't square")
    if not is_sparse:
        return _dense(text, line + 1, (rows, columns), field, sign)
    return _sparse(_table(text, line + 1, entries[0], 2 if field == "pattern" else 3), (rows, columns), field, sign)
