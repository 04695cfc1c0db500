"""Tells the user that a call is compiling, rather than hanging."""

import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace

_PATIENCE_SECONDS = 1.0
_NOTICE = "sparsenn: compiling kernels for this first call; later calls and later runs reuse them\n"

compile_listeners: list[Callable[[str], None]] = []
"""Each is called with a kernel's name just before that kernel is compiled. They take the notice's place."""

_logger = logging.getLogger("sparsenn")
_noticed = threading.Event()
_wait = SimpleNamespace(start=-math.inf, end=-math.inf)  # guarded by the compiler's lock


def _is_watched() -> bool:
    """Whether standard error is a terminal or a notebook's cell."""
    if type(sys.stderr).__module__.startswith(("ipykernel", "marimo")):
        return True
    with suppress(AttributeError, ValueError):  # there is none, or it is closed
        return sys.stderr.isatty()
    return False


def _notice() -> None:
    _noticed.set()
    with suppress(OSError, ValueError):
        sys.stderr.write(_NOTICE)
        sys.stderr.flush()


@contextmanager
def announced() -> Iterator[None]:
    """Show the notice if the wait for a kernel gets long. It comes from a timer, so that it shows during the wait."""
    start = time.perf_counter()
    if start - _wait.end > _PATIENCE_SECONDS / 4:  # short compilations in a row are one wait
        _wait.start = start
    timer = threading.Timer(_wait.start + _PATIENCE_SECONDS - start, _notice)
    if not compile_listeners and not _noticed.is_set() and _is_watched():
        with suppress(RuntimeError):  # no new threads at exit
            timer.start()
    try:
        yield
    finally:
        timer.cancel()
        _wait.end = time.perf_counter()


@contextmanager
def reported(name: str, signature: str) -> Iterator[None]:
    """Log one compilation, and tell the listeners."""
    for listener in compile_listeners:
        listener(name)
    _logger.debug("compiling %s for %s", name, signature)
    start = time.perf_counter()
    yield
    _logger.info("compiled %s in %.2f s", name, time.perf_counter() - start)
