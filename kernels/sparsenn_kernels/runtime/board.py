"""How threads share one kernel call without the GIL.

The caller posts a job on the board: a function, its arguments, and a share of its range for each seat.
Helpers that are watching take a seat. Everyone works through their own share and then through the others',
so from call to call a thread finds the same data in its own cache, and a late helper costs nothing. The
caller then closes the seats, and waits only for helpers that took one. A helper watches for a moment after
each job, yielding its core all the while, because waking a sleeping thread takes longer than many whole ops.
"""

import ctypes
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..lang.atomics import atomic_add, atomic_read, atomic_replace, atomic_swap, call_address
from ..lang.jit import helper
from ..lang.values import Pointer
from ..lang.vector import count_bits, low_bits, maximum, minimum, quotient, trailing_zeros
from .kernel import kernel

MOST_THREADS = 63  # the open seats are the bits of one word
# Cells that different threads write lie on different cache lines.
_APART = 16
_YIELD, _OWNER, RECALLS, WATCHING, _SEATS, _LEFT, _JOB, _SHARES = range(0, 8 * _APART, _APART)
_FUNCTION, _FRAME, _SMALLEST, _THREADS, _FAILED = range(_JOB, _JOB + 5)
_IDLE_YIELDS = 300  # at most about a quarter of a millisecond


def new_board() -> NDArray[np.int64]:
    board = np.zeros(_SHARES + MOST_THREADS * _APART, np.int64)
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    board[_YIELD] = ctypes.cast(give_way, ctypes.c_void_p).value or 0
    return board


@helper
def _work(board: Pointer, seat: int) -> None:
    """Chunks shrink as a share runs out, so that the threads finish together."""
    threads = board[_THREADS]
    for turn in range(seat, seat + threads):
        share = board + (_SHARES + _APART * (turn if turn < threads else turn - threads))  # next, stop
        while True:
            first = atomic_read(share)
            if first >= share[1]:
                break
            last = minimum(first + maximum((share[1] - first) >> 2, board[_SMALLEST]), share[1])
            if not atomic_replace(share, first, last):
                continue
            if call_address(board[_FUNCTION], board[_FRAME], seat, first, last):
                board[_FAILED] = 1


@kernel
def watch(board: Pointer, recalls: int, seat: int) -> int:
    """Helps until no job comes for a while, or the count of recalls changes. Keeps to `seat` where it can."""
    atomic_add(board + WATCHING, 1)
    idle = 0
    while idle < _IDLE_YIELDS and atomic_read(board + RECALLS) == recalls:
        seats = atomic_read(board + _SEATS)
        if seats == 0:
            call_address(board[_YIELD])
            idle += 1
            continue
        seat = seat if (seats >> seat) & 1 else trailing_zeros(seats)
        if atomic_replace(board + _SEATS, seats, seats ^ (1 << seat)):
            _work(board, seat)
            atomic_add(board + _LEFT, 1)
            idle = 0
    atomic_add(board + WATCHING, -1)
    return seat


@helper
def share_out(board: Pointer, function: int, frame: int, helpers: int, smallest: int, first: int, last: int) -> Any:
    """Runs `function(frame, seat, first, last)` over a range. Returns nonzero if any chunk failed."""
    if helpers == 0 or not atomic_replace(board + _OWNER, 0, 1):  # another caller has the helpers
        return call_address(function, frame, 0, first, last)
    threads = helpers + 1
    board[_FUNCTION], board[_FRAME], board[_SMALLEST], board[_THREADS] = function, frame, smallest, threads
    board[_LEFT], board[_FAILED] = 0, 0
    for seat in range(threads):
        share = board + (_SHARES + _APART * seat)
        share[0] = first + quotient((last - first) * seat, threads)
        share[1] = first + quotient((last - first) * (seat + 1), threads)
    atomic_swap(board + _SEATS, low_bits(threads) - 1)
    _work(board, 0)
    seated = helpers - count_bits(atomic_swap(board + _SEATS, 0))
    while atomic_read(board + _LEFT) < seated:
        call_address(board[_YIELD])
    failed = board[_FAILED]
    atomic_swap(board + _OWNER, 0)
    return failed
