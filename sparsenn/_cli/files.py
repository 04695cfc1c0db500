"""Reads a user's array. Nothing is ever unpickled."""

import bz2
import gzip
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

from .._storage.operands import operand
from .._storage.sparse import Sparse, to_scipy
from .console import UsageError

_NPY, _ZIP, _PICKLE, _MARKET = b"\x93NUMPY", b"PK", b"\x80", b"%%matrixmarket"
_GZIP, _BZIP2 = b"\x1f\x8b", b"BZh"
_SCIPY_KEYS = {"format", "shape", "data"}


def _read_archive(path: Path, key: str | None) -> Any:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        if key is None and set(archive.files) >= _SCIPY_KEYS:
            return scipy.sparse.load_npz(path)
        if key in archive.files or (key is None and len(archive.files) == 1):
            return archive[key or archive.files[0]]
        cause = f"holds {len(archive.files)} arrays" if key is None else f"has no array {key!r}"
        advice = f"; pass --key with one of {', '.join(archive.files)}" if archive.files else ""
        raise UsageError(f"--input {path} {cause}{advice}")


def _read_market(path: Path, opener: Callable[..., Any]) -> Any:
    with opener(path, "rb") as file:
        if file.read(len(_MARKET)).lower() != _MARKET:
            raise UsageError(f"--input {path} is compressed, but doesn't hold a Matrix Market file; unpack it first")
        file.seek(0)
        # Unpacked here, since SciPy's reader can't pass on an error from a stream that it reads in threads.
        text = file.read()
    # SciPy reads 1,5 and 1D5 as 1.
    comments = re.match(rb"(\s*%.*)*", text)
    if comments and (stray := re.compile(rb"[,dD]").search(text, comments.end())):
        line = text.count(b"\n", 0, stray.start()) + 1
        raise UsageError(f"--input {path} has {stray[0].decode()!r} on line {line}; write numbers as in 1234.5 or 1e-3")
    return scipy.io.mmread(io.BytesIO(text), spmatrix=False)


def _read(path: Path, key: str | None) -> Any:
    with path.open("rb") as file:
        start = file.read(len(_MARKET))
    if start.startswith(_ZIP):
        return _read_archive(path, key)
    if key is not None:
        raise UsageError(f"--input {path} is not an .npz file, so it has no keys; leave out --key")
    if start.startswith(_NPY):
        return np.load(path, allow_pickle=False)
    if start.lower() == _MARKET:
        return _read_market(path, open)
    if start.startswith((_GZIP, _BZIP2)):
        return _read_market(path, gzip.open if start.startswith(_GZIP) else bz2.open)
    cause = "is a pickle, which is never loaded" if start.startswith(_PICKLE) else "is not a .npy or .npz file"
    raise UsageError(
        f"--input {path} {cause if start else 'is empty'}; "
        "pass a Matrix Market file, or one saved by numpy.save or scipy.sparse.save_npz"
    )


def load_array(path: Path, key: str | None = None) -> Any:
    """A dense array or a canonical sparse one, with at least one axis and one element."""
    try:
        value = _read(path, key)
    except UsageError:
        raise
    except MemoryError:
        raise UsageError(f"--input {path} declares an array that doesn't fit in memory") from None
    except Exception as error:  # a damaged file can fail in NumPy, SciPy, zipfile or zlib, each in its own way
        if isinstance(error, OSError) and error.strerror:
            raise UsageError(f"--input {path} can't be read: {error.strerror}") from None
        if "allow_pickle" in str(error):
            raise UsageError(
                f"--input {path} holds pickled objects, which are never loaded; save a numeric array"
            ) from None
        raise UsageError(f"--input {path} is truncated or damaged: {error}") from None
    x = operand(f"--input {path}", value)
    if x.ndim == 0 or x.size == 0:
        raise UsageError(f"--input {path} has shape {x.shape}; it needs at least one axis and one element")
    return to_scipy(x.csr, x.shape, False) if isinstance(x, Sparse) else x
