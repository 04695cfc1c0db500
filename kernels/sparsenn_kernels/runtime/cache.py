"""The disk cache of compiled kernels.

Numba's own cache misses edits to callees and to options, and processes that share its per-function index
can pair a signature with another signature's code. Here a file holds one signature, is named by everything
that shaped its code, is replaced atomically and carries a checksum. Any failure is a miss, which also
covers a change to the two private Numba methods that serialise a compile result.
"""

import hashlib
import os
import pickle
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
from numba.core import compiler, serialize
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from ..lang import target
from . import fingerprint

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


def _file_name(kernel: Callable[..., Any], signature: str) -> str:
    versions = (sys.version, numba.__version__, llvmlite.__version__)
    options = (target.cpu(), target.vector_bytes(), target.CHECK_BOUNDS, int(numba.config.OPT))
    key = repr((fingerprint.of_function(kernel), signature, versions, options))
    return f"{kernel.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.nbc"


def load(kernel: Callable[..., Any], signature: str) -> Any:
    """The saved compile result, or None. The caller holds Numba's compiler lock."""
    for folder in _folders():
        with suppress(Exception):
            stored = (folder / _file_name(kernel, signature)).read_bytes()
            checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if hashlib.sha256(payload).digest() == checksum:
                context = cpu_target.target_context
                rtsys.initialize(context)  # the call wrapper links to Numba's runtime
                return compiler.CompileResult._rebuild(context, *pickle.loads(payload))
    return None


def save(kernel: Callable[..., Any], signature: str, compiled: Any) -> None:
    folder = writable_folder()
    if folder is None:
        return
    partial = folder / f"{uuid.uuid4().hex}.partial"
    with suppress(Exception):
        if compiled.library.has_dynamic_globals:  # it holds addresses from this process
            return
        payload = serialize.dumps(compiled._reduce())
        try:
            partial.write_bytes(hashlib.sha256(payload).digest() + payload)
            os.replace(partial, folder / _file_name(kernel, signature))
        finally:
            partial.unlink(missing_ok=True)
