"""The disk cache of compiled kernels.

Numba's own cache misses edits to callees and to options, and processes that share its per-function index
can pair a signature with another signature's code. Here a file holds one signature, is named by everything
that shaped its code, is replaced atomically and carries a checksum. Any failure is a miss.

A name ends with the digests of the kernel's sources, so files that an edit or an upgrade outdates can be told apart.
"""

import hashlib
import os
import shutil
import sys
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import platformdirs

from ..lang import target
from . import fingerprint
from .machine_code import MachineCode

_BESIDE_SOURCES = fingerprint.PACKAGE / "__pycache__" / "sparsenn-kernels"
_CHECKSUM_BYTES = 32
_DIGESTS_FOLLOW = "_from_"
_SHARED_GRACE_SECONDS = 30 * 24 * 3600
_LONGEST_WAIT_SECONDS = 60.0  # far longer than a compilation, so the lock's holder is suspended or stuck
_POLL_SECONDS = 0.02


def _folders() -> list[Path]:
    if not fingerprint.SOURCES:  # frozen or zipped: nothing to key on
        return []
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "sparsenn")]
    folders = [_BESIDE_SOURCES]
    with suppress(RuntimeError, KeyError):  # no home folder
        folders.append(platformdirs.user_cache_path("sparsenn", appauthor=False) / "kernels")
    return [folder for folder in folders if folder.is_absolute()]


def _remove_outdated(folder: Path) -> None:
    """Delete the kernels that were compiled from other sources.

    A folder that is not beside the sources may serve several installs, so there they must also be long unused.
    """
    is_shared = folder != _BESIDE_SOURCES
    current = fingerprint.current_digests()
    for path in folder.glob("*.nbc"):
        digests = path.stem.rpartition(_DIGESTS_FOLLOW)[2].split("_")
        if current.issuperset(digests):
            continue
        with suppress(OSError):  # another process came first, or owns it
            status = path.stat()
            unused_seconds = time.time() - max(status.st_atime, status.st_mtime)
            if not is_shared or unused_seconds > _SHARED_GRACE_SECONDS:
                path.unlink()
    if not is_shared:  # pip leaves an earlier install's folder behind
        for outdated in set(folder.parent.glob("sparsenn-*")) - {folder}:
            shutil.rmtree(outdated, ignore_errors=True)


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
            _remove_outdated(folder)
            return folder
    return None


def name_of(kernel: Callable[..., Any], signature: str) -> str:
    """Return a name for the file, and for the function in it."""
    versions = (sys.version, numba.__version__, llvmlite.__version__)
    options = (target.cpu(), target.vector_bytes(), target.CHECK_BOUNDS, int(numba.config.OPT))
    source = fingerprint.of_function(kernel)
    key = hashlib.sha256(repr((source, signature, versions, options)).encode()).hexdigest()[:24]
    return f"{kernel.__name__}_{key}{_DIGESTS_FOLLOW}{'_'.join(source.digests)}"


def _wait_for_lock(descriptor: int, name: str) -> None:
    """Lock the byte of the lock file that stands for `name`, or give up after a long wait."""
    if sys.platform != "win32":
        import fcntl

        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        offset = zlib.crc32(name.encode()) >> 1
        while time.monotonic() < deadline:
            with suppress(BlockingIOError, PermissionError):  # another process holds it
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
                return
            time.sleep(_POLL_SECONDS)


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Keep other processes from compiling the kernel `name` during the block.

    The system frees a POSIX record lock when its holder dies, and a forked child doesn't inherit it.
    The lock only saves work, so the block runs even where it can't be had.
    """
    folder = writable_folder()
    with ExitStack() as stack:
        if folder is not None:
            with suppress(OSError):
                file = stack.enter_context((folder / "lock").open("ab"))
                _wait_for_lock(file.fileno(), name)
        yield


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def load(name: str) -> MachineCode | None:
    for folder in _folders():
        with suppress(OSError):
            stored = (folder / f"{name}.nbc").read_bytes()
            checksum = stored[:_CHECKSUM_BYTES]
            payload = stored[_CHECKSUM_BYTES:]
            if _checksum(name, payload) == checksum:
                returns, _, code = payload.partition(b"\n")
                return MachineCode(code, returns.decode())
    return None


def save(name: str, compiled: MachineCode) -> None:
    folder = writable_folder()
    if folder is None:
        return
    partial = folder / f"{uuid.uuid4().hex}.partial"
    payload = compiled.returns.encode() + b"\n" + compiled.code
    with suppress(OSError):
        try:
            partial.write_bytes(_checksum(name, payload) + payload)
            os.replace(partial, folder / f"{name}.nbc")
        finally:
            partial.unlink(missing_ok=True)
