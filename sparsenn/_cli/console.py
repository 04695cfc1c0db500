"""Progress messages. They go to standard error, so that results can be piped."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from sparsenn_kernels.runtime.kernel import compile_listeners


class UsageError(Exception):
    """Ends the command with one line that names the cause."""


def progress(message: str, transient: bool = False) -> None:
    """On a terminal each message replaces the last. Elsewhere, transient ones are left out."""
    if sys.stderr.isatty():
        print(f"\r{message[:78]:<78}\r", end="", file=sys.stderr, flush=True)
    elif message and not transient:
        print(message, file=sys.stderr, flush=True)


@contextmanager
def announcing_compilation() -> Iterator[None]:
    announced = {"call_kernel", "watch", "join"}  # the threads' own small kernels

    def announce(kernel: str) -> None:
        if kernel not in announced:
            announced.add(kernel)
            progress(f"compiling {kernel} (once; it is then cached)")

    compile_listeners.append(announce)
    try:
        yield
    finally:
        compile_listeners.remove(announce)
        progress("")
