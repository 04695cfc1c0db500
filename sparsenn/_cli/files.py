"""Reads a user's array. The file's content decides its format, and no code in it is ever run."""

import bz2
import codecs
import gzip
import zipfile
from collections.abc import Collection
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from .._storage.operands import operand
from .._storage.sparse import Sparse, to_scipy
from . import checkpoints, market
from .console import UsageError

FORMATS = ".npy, .npz (NumPy's or SciPy's), .pt, .safetensors and Matrix Market (also as .gz or .bz2)"
_NPY, _ZIP, _PICKLE, _GZIP, _BZIP2 = b"\x93NUMPY", b"PK", b"\x80", b"\x1f\x8b", b"BZh"
_OLD_TORCH = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")  # the first thing that torch.save pickles, unless it zips
_SAFETENSORS = b"\0\0\0\0{"  # the high half of the header's length, and the header's start
_SCIPY_KEYS = {"format", "shape", "data"}
_MOST_LISTED_KEYS = 12


def _refusal(path: Path, cause: str) -> UsageError:
    return UsageError(f"--input {path} {cause}; the formats that work are {FORMATS}")


def _choose(path: Path, key: str | None, names: Collection[str]) -> str:
    """A file that is a lone tensor has the one name ""."""
    if not names:
        raise _refusal(path, "holds no array")
    if key is None and len(names) == 1:
        return next(iter(names))
    if list(names) == [""]:
        raise UsageError(f"--input {path} holds one array, with no name; leave out --key")
    if list(names).count(key or "") > 1:
        raise UsageError(f"--input {path} has several arrays named {key!r}; save the one that you want alone")
    if key is not None and key in names:
        return key
    likely = get_close_matches(key, names, _MOST_LISTED_KEYS, 0) if key else list(names)[:_MOST_LISTED_KEYS]
    others = f" and {len(names) - len(likely)} more" if len(names) > len(likely) else ""
    cause = f"holds {len(names)} arrays" if key is None else f"has no array {key!r}"
    raise UsageError(f"--input {path} {cause}; pass --key with one of {', '.join(likely)}{others}")


def _read_zip(path: Path, key: str | None) -> Any:
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    if any(member.endswith("/constants.pkl") for member in members):
        raise _refusal(path, "is a TorchScript program, which is never loaded; save its state_dict()")
    if any(member.endswith("/data.pkl") for member in members):
        return checkpoints.read_torch(path, partial(_choose, path, key))
    names = [member.removesuffix(".npy") for member in members if member.endswith(".npy")]
    if key is None and set(names) >= _SCIPY_KEYS:
        return scipy.sparse.load_npz(path)
    with np.load(path, allow_pickle=False) as arrays:
        return arrays[_choose(path, key, names)]


def _is_market(content: bytes) -> bool:
    return content[:64].removeprefix(codecs.BOM_UTF8).lstrip(b" \t").lower().startswith(market.BANNER)


def _read(path: Path, key: str | None) -> Any:
    with path.open("rb") as file:
        start = file.read(64)
    if start[4:].startswith(_SAFETENSORS):  # first, since its length may look like any other format's start
        return checkpoints.read_safetensors(path, partial(_choose, path, key))
    if start.startswith(_ZIP):
        return _read_zip(path, key)
    if start.startswith(_PICKLE):
        if _OLD_TORCH not in start:
            raise _refusal(path, "is a pickle, which is never loaded")
        return checkpoints.read_torch(path, partial(_choose, path, key))
    if not (start.startswith((_NPY, _GZIP, _BZIP2)) or _is_market(start)):
        raise _refusal(path, "is in an unknown format" if start else "is empty")
    _choose(path, key, [""])
    if start.startswith(_NPY):
        return np.load(path, allow_pickle=False)
    if _is_market(start):
        return market.read(path.read_bytes())
    with (gzip.open if start.startswith(_GZIP) else bz2.open)(path) as unpacked:
        if not _is_market(start := unpacked.read(64)):
            raise _refusal(path, "is compressed, but doesn't hold a Matrix Market file, so unpack it first")
        return market.read(start + unpacked.read())


def load_array(path: Path, key: str | None = None) -> Any:
    """A dense array or a canonical sparse one, with at least one axis and one element."""
    try:
        value = _read(path, key)
    except UsageError:
        raise
    except market.MarketError as error:
        raise UsageError(f"--input {path} {error}") from None
    except MemoryError:
        raise UsageError(f"--input {path} declares an array that doesn't fit in memory") from None
    except Exception as error:  # a damaged file can fail in any of the readers, each in its own way
        if isinstance(error, OSError) and error.strerror:
            raise UsageError(f"--input {path} can't be read: {error.strerror}") from None
        if "allow_pickle" in str(error):
            raise _refusal(path, "holds pickled objects, which are never loaded") from None
        raise _refusal(path, f"is truncated or damaged ({str(error)[:200] or type(error).__name__})") from None
    x = operand(f"--input {path}", value)
    if x.ndim == 0 or x.size == 0:
        raise UsageError(f"--input {path} has shape {x.shape}; it needs at least one axis and one element")
    return to_scipy(x.csr, x.shape, False) if isinstance(x, Sparse) else x
