"""Reads a user's array. Nothing is ever unpickled."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from .._storage.operands import operand
from .._storage.sparse import Sparse, to_scipy
from .console import UsageError

_NPY, _ZIP, _PICKLE = b"\x93NUMPY", b"PK", b"\x80"


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(len(_NPY))
    if start == _NPY:
        return np.load(path, allow_pickle=False)
    if not start.startswith(_ZIP):
        kind = (
            "is empty"
            if not start
            else "is a pickle, which is never loaded"
            if start.startswith(_PICKLE)
            else "is not a .npy or .npz file"
        )
        raise UsageError(f"--input {path} {kind}; save the array with numpy.save or scipy.sparse.save_npz")
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        if {"format", "shape", "data"} <= set(archive.files):
            return scipy.sparse.load_npz(path)
        if len(archive.files) != 1:
            raise UsageError(
                f"--input {path} holds {len(archive.files)} arrays {archive.files}, not one; save one with numpy.save"
            )
        return archive[archive.files[0]]


def load_array(path: Path) -> Any:
    """A dense array or a canonical sparse one, with at least one axis and one element."""
    try:
        value = _read(path)
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"--input {path} can't be read: {error.strerror or error}") from None
    except Exception as error:  # a damaged file can fail in NumPy, SciPy, zipfile or zlib, each in its own way
        if "allow_pickle" in str(error):
            raise UsageError(
                f"--input {path} holds pickled objects, which are never loaded; save a numeric array"
            ) from None
        raise UsageError(f"--input {path} is truncated or damaged: {error}") from None
    x = operand(f"--input {path}", value)
    if x.ndim == 0 or x.size == 0:
        raise UsageError(f"--input {path} has shape {x.shape}; it needs at least one axis and one element")
    return to_scipy(x.csr, x.shape, False) if isinstance(x, Sparse) else x
