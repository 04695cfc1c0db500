"""Compiles on all cores. Numba compiles on one thread, so the work goes to processes, which share the disk cache."""

import gc
import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager

from sparsenn_kernels.runtime import cache
from sparsenn_kernels.runtime.kernel import compile_listeners

from .._runtime.machine import usable_cpus
from .._runtime.memory import get_memory_limit
from .console import THREAD_KERNELS, progress

_BYTES_PER_WORKER = 1 << 30


class ColdCache(Exception):
    """A kernel would have to be compiled."""


def worker_count() -> int:
    """With no cache to write to, another process's work would be lost."""
    if cache.writable_folder() is None:
        return 1
    return max(min(usable_cpus(), get_memory_limit() // _BYTES_PER_WORKER), 1)


@contextmanager
def refusing_to_compile() -> Iterator[None]:
    def refuse(kernel: str) -> None:
        raise ColdCache

    compile_listeners.insert(0, refuse)
    try:
        yield
    finally:
        compile_listeners.remove(refuse)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it without a traceback of its own
    gc.set_threshold(100_000)  # collecting takes a tenth of the time to compile
    compile_listeners.append(lambda kernel: None)  # in place of the notice


def compile_ahead(jobs: Sequence[Callable[[], object]]) -> None:
    """Runs the jobs for the kernels that they leave in the cache."""
    for shared in THREAD_KERNELS.values():  # or every worker would compile them
        shared.address  # noqa: B018
    if (workers := min(worker_count(), len(jobs))) <= 1:
        for job in jobs:
            job()
        return
    progress(f"compiling kernels in {workers} processes (once; they are then cached)")
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
    try:
        for done, future in enumerate(as_completed([pool.submit(job) for job in jobs]), 1):
            future.result()
            progress(f"compiling kernels: {done} of {len(jobs)} jobs done", transient=True)
    finally:
        pool.shutdown(cancel_futures=True)
