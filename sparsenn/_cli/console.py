"""Errors, figures and progress messages. The last go to standard error, so that results can be piped."""

import codecs
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from sparsenn_kernels.runtime import board, describing, launcher
from sparsenn_kernels.runtime.kernel import compile_listeners

# Small, and every op's. Each is named as a compile listener hears of it.
THREAD_KERNELS = {
    kernel._function.__name__: kernel
    for kernel in (launcher.call_kernel, describing.describe_call, board.watch, board.join)
}

_ASCII_SPELLINGS = str.maketrans({"×": "x", "µ": "u"})


def _spell_in_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(_ASCII_SPELLINGS)
    return text.encode("ascii", "backslashreplace").decode(), error.end


def tolerate_any_encoding() -> None:
    """Make output fall back on ASCII for a character that its encoding lacks, be it ours or in a file's name."""
    codecs.register_error("sparsenn.ascii", _spell_in_ascii)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="sparsenn.ascii")


class UsageError(Exception):
    """Ends the command with one line that names the cause."""


def in_command_line_terms(error: Exception) -> str:
    """An error on one line. The library's advice for too little memory is Python, so it is replaced."""
    message = " ".join(str(error).split())
    cause, separator, _ = message.partition("; ")
    if isinstance(error, MemoryError) and separator:
        return f"{cause}; choose other ops, or a smaller --shape or --input"
    return message


def ratio(value: float) -> str:
    return f"{value:.2g}×" if value < 9.95 else f"{value:,.0f}×"


def percent(share: float) -> str:
    return f"{100 * share:.0f}%" if share >= 0.0995 else f"{100 * share:.2g}%"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def progress(message: str, transient: bool = False) -> None:
    """On a terminal each message replaces the last. Elsewhere, transient ones are left out."""
    if sys.stderr.isatty():
        print(f"\r{message[:78]:<78}\r", end="", file=sys.stderr, flush=True)
    elif message and not transient:
        print(message, file=sys.stderr, flush=True)


@contextmanager
def announcing_compilation() -> Iterator[None]:
    announced = set(THREAD_KERNELS)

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
