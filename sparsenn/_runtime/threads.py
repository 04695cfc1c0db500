"""Runs serial kernels and Python tasks over ranges, on the calling thread and a few helpers.

Numba's own threading is never used: its idle threads spin against BLAS's, and it isn't safe across a fork
or from several callers. Helpers here soon sleep when idle, and a caller never waits for one that hasn't started.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sparsenn_kernels.lang.memory import CACHE_LINE
from sparsenn_kernels.runtime import board, float_mode
from sparsenn_kernels.runtime.launch import PerThread, RangeKernel

from .thread_count import Team, borrow, borrowed, get_num_threads

__all__ = ["Team", "borrow", "borrowed"]

Returned = TypeVar("Returned")

_TASK_THREAD_SECONDS = 80e-6  # a thread is worth this much work in Python tasks, which pass the GIL around
_KERNEL_THREAD_SECONDS = 12e-6  # and this much in one kernel
_REPLAYED_THREAD_SECONDS = 4e-6  # or in a recorded launch, since a program wakes its helpers only once
_SMALLEST_CHUNK_SECONDS = 4e-6
LONGEST_LAUNCH_SECONDS = 0.1  # Python sees Ctrl-C only between launches, and between pieces
_GOOD_PIECE_SECONDS = 200e-6  # pieces of this size balance the load, and their overhead doesn't show
_LONGEST_PIECE_SECONDS = 20e-3
_PIECES_PER_THREAD = 4


class _Job:
    """A Python task for each of `count` indices, which threads claim one at a time."""

    def __init__(self, task: Callable[[int], Any], count: int) -> None:
        self.task: Callable[[int], Any] | None = task
        self._unclaimed = iter(range(count))
        self._claiming = threading.Lock()
        self.float_mode = float_mode.current()
        self.results: dict[int, Any] = {}
        self.error: BaseException | None = None

    def _claim(self) -> int | None:
        with self._claiming:  # without a GIL, threads that share an iterator repeat items and overrun its end
            return next(self._unclaimed, None)

    def work(self) -> None:
        _state.job = self
        try:
            while self.error is None and (task := self.task) and (index := self._claim()) is not None:
                self.results[index] = task(index)
        except BaseException as error:
            self.error = self.error or error
        finally:
            _state.job = None


class _ThreadState(threading.local):
    job: _Job | None = None
    is_serial = False
    recorder: Callable[..., None] | None = None


class _Ticket(NamedTuple):
    job: _Job
    lock: threading.Lock  # a helper holds it while it works on the job


class _Helpers:
    """The pool of threads. Each waits for a ticket to a Python job, or for None, which sends it to watch the board."""

    def __init__(self) -> None:
        self.tickets: SimpleQueue[_Ticket | None] = SimpleQueue()
        self.board = board.new_board()
        self.cells = self.board.data
        self.address = self.board.ctypes.data
        self.count = 0
        self.hiring = threading.Lock()

    def hire(self, wanted: int) -> int:
        """Start threads until there are so many helpers. Return how many of those there are."""
        if self.count < wanted:
            watch = board.watch.callable()  # here, so that a helper never compiles
            with self.hiring, suppress(RuntimeError):  # no new threads at exit, or beyond the system's limit
                while self.count < wanted:
                    threading.Thread(target=self._serve, args=(watch,), name="sparsenn", daemon=True).start()
                    self.count += 1
        return min(self.count, wanted)

    def summon(self, wanted: int) -> int:
        """Wake helpers to watch the board, and return how many. A miscount only costs a thread for one call."""
        if self.cells[board.WATCHING] < wanted:
            wanted = self.hire(wanted)
            for _ in range(wanted - self.cells[board.WATCHING] - self.tickets.qsize()):
                self.tickets.put(None)
        return wanted

    def _serve(self, watch: Callable[..., int]) -> None:
        """Be a helper: take a ticket, do its job if it has one, and then watch the board until it is idle."""
        thread_number = 1
        while True:
            ticket = self.tickets.get()
            if ticket is not None and ticket.lock.acquire(blocking=False):  # else the caller has finished without us
                float_mode.write(ticket.job.float_mode)
                ticket.job.work()
                ticket.lock.release()
            recalls = self.cells[board.RECALLS]
            if self.tickets.empty():
                thread_number = watch(self.address, recalls, thread_number)


def _forget_helpers() -> None:
    global _helpers
    _helpers = _Helpers()


_state = _ThreadState()
_helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)


@contextmanager
def serially() -> Iterator[None]:
    """Keep this thread's calls on this thread, for callers that already run one task per core."""
    before = _state.is_serial
    _state.is_serial = True
    try:
        yield
    finally:
        _state.is_serial = before


@contextmanager
def recording(recorder: Callable[..., None] | None) -> Iterator[None]:
    """Hand this thread's launches to `recorder` instead of running them. With None, they run again."""
    before = _state.recorder
    _state.recorder = recorder
    try:
        yield
    finally:
        _state.recorder = before


def _task_threads(seconds: float) -> int:
    """Return how many threads are worth using for Python tasks that would take one thread about this long."""
    if seconds < 2 * _TASK_THREAD_SECONDS or _state.job or _state.is_serial:
        return 1
    return min(get_num_threads(), int(seconds / _TASK_THREAD_SECONDS))


def pieces_for(seconds: float) -> int:
    """Return how many tasks to cut this much work into: to balance the threads, and to let Ctrl-C through."""
    threads = _task_threads(seconds)
    for_interrupts = int(seconds / _LONGEST_PIECE_SECONDS) + 1
    if threads == 1:
        return for_interrupts
    each = min(max(int(seconds / threads / _GOOD_PIECE_SECONDS), 1), _PIECES_PER_THREAD)
    return max(threads * each, 8 * (for_interrupts - 1))


def _stop_if_abandoned() -> None:
    if _state.job is not None and _state.job.error is not None:
        raise InterruptedError  # never seen: the outer job reports its first error


def run_tasks(task: Callable[[int], Returned], count: int, seconds: float) -> list[Returned]:
    """Return `[task(i) for i in range(count)]`, which would take one thread about `seconds`.

    Called from within a task it runs in order, and stops early if the outer job fails or is interrupted.
    """
    if count == 1:
        return [task(0)]
    helpers = _helpers.hire(min(_task_threads(seconds), count) - 1)
    if helpers <= 0:
        results = []
        for index in range(count):
            _stop_if_abandoned()
            results.append(task(index))
        return results

    job = _Job(task, count)
    tickets = [_Ticket(job, threading.Lock()) for _ in range(helpers)]
    try:
        for ticket in tickets:
            _helpers.tickets.put(ticket)
        _helpers.cells[board.RECALLS] += 1
        job.work()
        for ticket in tickets:
            ticket.lock.acquire()
        if job.error is not None:
            raise job.error
        return [job.results[index] for index in range(count)]
    finally:
        # This stops the helpers if Ctrl-C came during the wait. It also lets go of the call's arrays,
        # since an idle helper still refers to its last job.
        job.task = None
        job.results = {}
        job.error = InterruptedError()


def for_ranges(task: Callable[[int, int], Returned], count: int, seconds: float, longest: int = 0) -> list[Returned]:
    """Call `task(start, stop)` on consecutive ranges that cover `count` items, at most `longest` at once."""
    pieces = min(max(pieces_for(seconds), -(-count // longest) if longest else 1), count)
    if pieces == 1:
        return [task(0, count)]
    return run_tasks(lambda piece: task(count * piece // pieces, count * (piece + 1) // pieces), pieces, seconds)


def kernel_threads(seconds: float) -> int:
    """Return how many threads are worth using for a kernel that would take one thread about this long."""
    seconds_per_thread = _KERNEL_THREAD_SECONDS if _state.recorder is None else _REPLAYED_THREAD_SECONDS
    if seconds < 2 * seconds_per_thread or _state.job or _state.is_serial:
        return 1
    return min(get_num_threads(), int(seconds / seconds_per_thread), board.MOST_THREADS)


def per_thread(size: int, dtype: Any, threads: int) -> PerThread:
    """Allocate a workspace of `size` elements for each thread."""
    size = -(-size // CACHE_LINE) * CACHE_LINE
    return PerThread(np.empty(threads * size + CACHE_LINE, dtype), size)


class Launch:
    """`launch(arguments)` is `kernel(*arguments, 0, count)`, which would take one thread about `seconds`.

    A plan keeps one, to do its arithmetic once. With a `per_thread` argument, pass the number of `threads` that
    it was made for. If the items are the rows of a CSR matrix, once or several times over, pass its `indptr`.
    """

    __slots__ = ("_count", "_seconds", "kernel")

    def __init__(self, kernel: RangeKernel, count: int, seconds: float) -> None:
        self.kernel = kernel
        self._count = count
        self._seconds = seconds

    def __call__(self, arguments: tuple[Any, ...], threads: int = 0, indptr: Any = None) -> None:
        kernel = self.kernel
        count = self._count
        seconds = self._seconds
        recorder = _state.recorder
        seconds_per_thread = _KERNEL_THREAD_SECONDS if recorder is None else _REPLAYED_THREAD_SECONDS
        if seconds < 2 * seconds_per_thread or count == 0:  # too short to share
            if recorder is not None:
                recorder(kernel, arguments, (0, count, 1, 1), seconds)
            elif kernel.enter(arguments, 0, count) is NotImplemented:
                kernel.enter_new(arguments, 0, count)
            return

        threads = min(threads or kernel_threads(seconds), count)
        smallest_chunk = int(count * _SMALLEST_CHUNK_SECONDS / seconds) + 1
        longest_range = max(int(count * threads * LONGEST_LAUNCH_SECONDS / seconds), threads)
        ranges = [(0, count)] if longest_range >= count else pairwise(_cuts(count, longest_range, indptr))
        for first, last in ranges:
            _stop_if_abandoned()
            if recorder is not None:
                wall_seconds = seconds * (last - first) / count / threads
                recorder(kernel, arguments, (first, last, threads, smallest_chunk), wall_seconds)
                continue
            work = (first, last, *sharing(threads, smallest_chunk))
            if kernel.enter(arguments, *work) is NotImplemented:  # it isn't compiled for these types yet
                kernel.enter_new(arguments, *work)


def _cuts(count: int, step: int, indptr: Any) -> Iterator[int]:
    """Yield the edges of ranges of at most `step` items.

    Given an `indptr`, a range also has at most as many entries as so many rows have on average, plus one row's.
    """
    first = 0
    while first < count:
        yield first
        size = step
        if indptr is not None:
            rows = len(indptr) - 1
            row = first % rows
            share = int(indptr[-1] - indptr[0]) * step // rows
            size = min(int(indptr.searchsorted(indptr[row] + share, "right")), rows) - row
        first += min(size, step)
    yield count


def sharing(threads: int, smallest: int) -> tuple[int, ...]:
    """Return the fields of `board.Sharing` for a borrowed team or for our helpers, or nothing to work alone."""
    if threads == 1:
        return ()
    pool = _helpers
    team = borrowed()
    if team is not None and team.parallel and team.thread_number and threads <= team.size:
        return pool.address, threads, smallest, team.parallel, team.thread_number, board.join.address
    return pool.address, 1 + pool.summon(threads - 1), smallest, 0, 0, 0


def run_kernel(
    kernel: RangeKernel, arguments: tuple[Any, ...], count: int, seconds: float, threads: int = 0, indptr: Any = None
) -> None:
    """Run a `Launch` once, for work whose size only the call knows."""
    Launch(kernel, count, seconds)(arguments, threads, indptr)
