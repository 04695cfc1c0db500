"""The limit on what one call may allocate."""

from .._arguments import integer
from . import settings
from .machine import usable_memory

_limit: int | None = None


def get_memory_limit() -> int:
    """Return the limit, in bytes, on the estimated result and workspace of one call.

    >>> import sparsenn
    >>> sparsenn.get_memory_limit() > 0
    True
    """
    global _limit
    if _limit is None:
        _limit = usable_memory()
    return _limit


def set_memory_limit(nbytes: float | None) -> None:
    """Make any call that would need more than `nbytes` raise `MemoryError` before it allocates.

    `None` restores the default: the machine's memory, or the container's if that is less.

    >>> import sparsenn
    >>> sparsenn.set_memory_limit(8 * 2**30)
    >>> sparsenn.get_memory_limit()
    8589934592
    >>> sparsenn.set_memory_limit(None)
    """
    global _limit
    if isinstance(nbytes, float) and nbytes.is_integer():  # 8e9 is a natural spelling
        nbytes = int(nbytes)
    _limit = None if nbytes is None else integer("set_memory_limit: nbytes", nbytes, 1)
    settings.changed()


def format_bytes(nbytes: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} {unit}" if unit == "bytes" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.3g} PiB"


def out_of_memory(subject: str, nbytes: float, advice: str) -> MemoryError:
    return MemoryError(
        f"{subject} needs about {format_bytes(nbytes)}, over the memory limit of "
        f"{format_bytes(get_memory_limit())}; {advice}, or raise the limit with sparsenn.set_memory_limit"
    )


def require_memory(subject: str, nbytes: float) -> None:
    """Raise a MemoryError about `subject` if it needs more than the limit."""
    if nbytes > get_memory_limit():
        raise out_of_memory(subject, nbytes, "work on smaller batches")
