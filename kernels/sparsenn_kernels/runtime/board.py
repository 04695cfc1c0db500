"""How threads share one kernel call without the GIL.

The caller posts a job on the board: a function, its arguments, and a share of its range for each seat.
Helpers that are watching take a seat. Everyone works through their own share and then through the others',
so from call to call a thread finds the same data in its own cache, and a late helper costs nothing. The
caller then closes the seats, and waits only for helpers that took one. A helper watches for a moment after
each job, yielding its core all the while, because waking a sleeping thread takes longer than many whole ops.

A caller may bring an OpenMP team instead, whose threads then take the seats: they would be spinning anyway.
"""

import ctypes
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..lang.atomics import atomic_add, atomic_read, atomic_replace, atomic_swap, call_address
from ..lang.jit import helper
from ..lang.memory import address_of, int_scratch, words_at
from ..lang.values import Pointer
from ..lang.vector import count_bits, low_bits, maximum, minimum, quotient, trailing_zeros
from . import float_mode
from .code import CFunction

MOST_THREADS = 63  # the open seats are the bits of one word
# Cells that different threads write lie on different cache lines.
_APART = 16
_SYSTEM, _OWNER, RECALLS, WATCHING, _SEATS, _LEFT, _JOB, _MODE, _SHARES = range(0, 9 * _APART, _APART)
_YIELD, _GET_MODE, _SET_MODE = range(_SYSTEM, _SYSTEM + 3)
_FUNCTION, _FRAME, _SMALLEST, _THREADS, _FAILED, _THREAD_NUMBER = range(_JOB, _JOB + 6)
_MODE_WORDS = float_mode.WORDS
_IDLE_YIELDS = 300  # at most about a quarter of a millisecond


def new_board() -> NDArray[np.int64]:
    board = np.zeros(_SHARES + MOST_THREADS * _APART, np.int64)
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    for cell, function in ((_YIELD, give_way), (_GET_MODE, float_mode.read), (_SET_MODE, float_mode.write)):
        board[cell] = ctypes.cast(function, ctypes.c_void_p).value or 0
    return board


@helper
def _work(board: Pointer, seat: int) -> None:
    """Claim and run chunks until none is left. They shrink as a share runs out, so the threads finish together."""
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


@helper
def _help(board: Pointer, seat: int) -> None:
    """Work in the caller's floating-point mode, or a result would depend on which thread computed it."""
    own_mode = address_of(int_scratch(_MODE_WORDS))
    call_address(board[_GET_MODE], own_mode)
    call_address(board[_SET_MODE], address_of(board + _MODE))
    _work(board, seat)
    call_address(board[_SET_MODE], own_mode)


@CFunction
def watch(board_address: int, recalls: int, seat: int) -> int:
    """Help until no job comes for a while, or the count of recalls changes. Keep to `seat` if it is free."""
    board = words_at(board_address)
    atomic_add(board + WATCHING, 1)
    idle = 0
    while idle < _IDLE_YIELDS and atomic_read(board + RECALLS) == recalls:
        seats = atomic_read(board + _SEATS)
        if seats == 0:
            call_address(board[_YIELD])
            # Waiting for others to finish a job doesn't count: in a replay, nothing would wake us for the next.
            idle += atomic_read(board + _OWNER) == 0
            continue
        seat = seat if (seats >> seat) & 1 else trailing_zeros(seats)
        if atomic_replace(board + _SEATS, seats, seats ^ (1 << seat)):
            _help(board, seat)
            atomic_add(board + _LEFT, 1)
            idle = 0
    atomic_add(board + WATCHING, -1)
    return seat


@CFunction
def join(board_address: int) -> int:
    """Help as a thread of an OpenMP team. Its number is its seat, so it finds the data that it last worked on."""
    board = words_at(board_address)
    seat = call_address(board[_THREAD_NUMBER])
    if seat < board[_THREADS]:
        _help(board, seat)
    return 0


class Sharing(NamedTuple):
    board: Any
    threads: int
    smallest: int  # chunk
    # For a team, the addresses of GOMP_parallel, omp_get_thread_num and `join`. Otherwise zeros.
    parallel: int
    thread_number: int
    join: int


@helper
def _work_with_helpers(board: Pointer, threads: int) -> None:
    board[_LEFT] = 0
    atomic_swap(board + _SEATS, low_bits(threads) - 1)
    _work(board, 0)
    seated = threads - 1 - count_bits(atomic_swap(board + _SEATS, 0))
    while atomic_read(board + _LEFT) < seated:
        call_address(board[_YIELD])


@helper
def share_out(sharing: Sharing, function: int, frame: int, first: int, last: int) -> Any:
    """Run `function(frame, seat, first, last)` over a range. Return nonzero if any chunk failed."""
    board = sharing.board
    threads = sharing.threads
    if threads < 2 or not atomic_replace(board + _OWNER, 0, 1):  # another caller has the board
        return call_address(function, frame, 0, first, last)
    board[_FUNCTION] = function
    board[_FRAME] = frame
    board[_SMALLEST] = sharing.smallest
    board[_THREADS] = threads
    board[_FAILED] = 0
    board[_THREAD_NUMBER] = sharing.thread_number
    call_address(board[_GET_MODE], address_of(board + _MODE))
    for seat in range(threads):
        share = board + (_SHARES + _APART * seat)
        share[0] = first + quotient((last - first) * seat, threads)
        share[1] = first + quotient((last - first) * (seat + 1), threads)
    if sharing.parallel:
        # A size of 0 is the team's usual one. For any other, OpenMP would end or start threads.
        call_address(sharing.parallel, sharing.join, address_of(board), 0, 0)
    else:
        _work_with_helpers(board, threads)
    failed = board[_FAILED]
    atomic_swap(board + _OWNER, 0)
    return failed
