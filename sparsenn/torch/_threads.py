"""PyTorch's threads, which the kernels borrow. Its idle workers spin, and would starve helpers of our own."""

import ctypes
import os
import sys
from functools import cache

import torch

from .._runtime.threads import Team


def _openmp_entries() -> list[int]:
    """Return the addresses that a `Team` needs, if PyTorch uses OpenMP. LLVM's and Intel's have GNU's names too."""
    if sys.platform == "win32" or "parallel backend: OpenMP" not in torch.__config__.parallel_info():
        return []
    try:
        library = ctypes.CDLL(torch._C.__file__, os.RTLD_NOLOAD)  # a look-up in it covers all that it depends on
        entries = [library.GOMP_parallel, library.omp_get_thread_num]
    except (OSError, AttributeError):
        return []
    return [ctypes.cast(entry, ctypes.c_void_p).value or 0 for entry in entries]


@cache
def _team_of(size: int, is_forked: bool) -> Team:
    return Team(size) if is_forked else Team(size, *_openmp_entries())


_is_forked = False


def _note_fork() -> None:
    """Stop borrowing OpenMP's workers, which don't survive a fork. It would wait for them for ever."""
    global _is_forked
    _is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def team() -> Team:
    """Return PyTorch's threads, as many as it is set to use."""
    return _team_of(torch.get_num_threads(), _is_forked)
