"""Progress messages. They go to standard error, so that results can be piped."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from sparsenn_kernels.runtime.kernel import compile_listeners


class UsageError(Exception):
    """Ends the command with one line that names the cause."""


def in_command_line_terms(error: Exception) -> str:
    """An error on one line. The library's advice for too little memory is Python, so it is replaced."""
    message = " ".join(str(error).split())
    cause, separator, _ = message.partition("; ")
    if isinstance(error, MemoryError) and separator:
        return f"{cause}; choose other ops, or a smaller --shape or --input"
    return message


def progress(message: str, transient: bool = False) -> None:
    """On a terminal each message replaces the last. Elsewhere, transient ones are left out."""
    if sys.stderr.isatty():
        print(f"\r{message[:78]:<78}\r", end="", file=sys.stderr, flush=True)
    elif message and not transient:
        print(message, file=sys.stderr, flush=True)


@contextmanager
def announcing_compilation() -> Iterator[None]:
    announced = {"call_kernel", "describe_call", "watch", "join"}  # the threads' own small kernels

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
