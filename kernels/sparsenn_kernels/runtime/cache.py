"""The disk cache of compiled kernels.

Numba's own cache misses edits to callees and to options, and processes that share its per-function index
can pair a signature with another signature's code. Here a file holds one signature, is named by everything
that shaped its code, is replaced atomically and carries a checksum. Any failure is a miss.
"""

import hashlib
import os
import shutil
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import platformdirs

from ..lang import target
from . import fingerprint
from .machine_code import MachineCode

_BESIDE_SOURCES = fingerprint.PACKAGE / "__pycache__"
_CHECKSUM_BYTES = 32
_RELEASE = "sparsenn-" + fingerprint.of_modules(fingerprint.SOURCES)[:16]


def _folders() -> list[Path]:
    if not fingerprint.SOURCES:  # frozen or zipped: nothing to key on
        return []
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "sparsenn")]
    folders = [_BESIDE_SOURCES / _RELEASE]
    with suppress(RuntimeError, KeyError):  # no home folder
        folders.append(platformdirs.user_cache_path("sparsenn", appauthor=False) / "kernels")
    return [folder for folder in folders if folder.is_absolute()]


@cache
def writable_folder() -> Path | None:
    """Where newly compiled kernels are saved, or None if no candidate can be written to."""
    for folder in _folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            # Not `tempfile`, which on Windows takes a refusal for a name clash, and tries billions of names.
            probe = folder / f"{uuid.uuid4().hex}.partial"
            probe.touch()
            probe.unlink()
            if folder.parent == _BESIDE_SOURCES:  # other folders may serve several installs
                for outdated in set(_BESIDE_SOURCES.glob("sparsenn-*")) - {folder}:
                    shutil.rmtree(outdated, ignore_errors=True)
            return folder
    return None


def name_of(kernel: Callable[..., Any], signature: str) -> str:
    """A name for the file, and for the function in it."""
    versions = (sys.version, numba.__version__, llvmlite.__version__)
    options = (target.cpu(), target.vector_bytes(), target.CHECK_BOUNDS, int(numba.config.OPT))
    key = repr((fingerprint.of_function(kernel), signature, versions, options))
    return f"{kernel.__name__}_{hashlib.sha256(key.encode()).hexdigest()[:24]}"


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def load(name: str) -> MachineCode | None:
    for folder in _folders():
        with suppress(OSError):
            stored = (folder / f"{name}.nbc").read_bytes()
            checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if _checksum(name, payload) == checksum:
                returns, _, code = payload.partition(b"\n")
                return MachineCode(code, returns.decode())
    return None


def save(name: str, compiled: MachineCode) -> None:
    folder = writable_folder()
    if folder is None:
        return
    partial, payload = folder / f"{uuid.uuid4().hex}.partial", compiled.returns.encode() + b"\n" + compiled.code
    with suppress(OSError):
        try:
            partial.write_bytes(_checksum(name, payload) + payload)
            os.replace(partial, folder / f"{name}.nbc")
        finally:
            partial.unlink(missing_ok=True)
