"""Checks our answer against each peer's, then times all sides in turns."""

import itertools
import math
import os
import statistics
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import threadpoolctl
import torch

import sparsenn
import tables
from engines import ENGINES

TURN_SECONDS, BATCH_SECONDS = 0.012, 2e-4
ENOUGH = ((15, 0), (7, 0.6), (5, 2.5), (3, 6))  # a race ends once it has had so many rounds and so many seconds
ROTATED_COPIES, LONGEST_ROTATED_SECONDS = 4, 0.025
# A peer leaves the race if, after so many rounds, it has always taken so many times as long as another.
HOPELESS = ((1, 5), (2, 2), (3, 1.3))
LIMIT_ROUNDS = 3
MOST_FOREIGN_CORES = 0.3  # beside busy processes, a peer's threads can wait whole time slices for each other


def as_array(value):
    if isinstance(value, torch.Tensor):
        if value.layout == torch.sparse_coo:
            value = value.detach().coalesce()
            return sp.csr_array((value.values().numpy(), tuple(value.indices().numpy())), shape=value.shape)
        return value.detach().numpy()
    return value


def assert_agree(ours, theirs):
    ours, theirs = ((side if isinstance(side, tuple | list) else (side,)) for side in (ours, theirs))
    for mine, other in zip(ours, map(as_array, theirs), strict=True):
        mine = as_array(mine)
        other = other if sp.issparse(other) else other.reshape(mine.shape)
        error, scale = abs(mine - other).max(), abs(other).max()
        assert error <= (1e-4 if mine.dtype == np.float32 else 1e-10) * scale, (error, scale)  # NaN fails too


class Inexact(NamedTuple):
    """A peer that gives up accuracy for speed. It is timed with the others and shown in a note, but sets no floor."""

    call: Callable
    error: float  # relative, against float32
    our_error: float
    name: str = "ONNX Runtime's dynamic int8"

    def note(self, seconds, our_seconds):
        speed = tables.times(seconds / our_seconds)
        return (
            f"{self.name} takes {tables.duration(seconds)}, so sparsenn has {speed} its speed. "
            f"Its relative error is {100 * self.error:.3g}%, and ours {100 * self.our_error:.5f}%."
        )


@dataclass
class Sides:
    """Whole calls that do the same job. `check` replaces the comparison where masks are random.

    A peer whose name starts with "our " is sparsenn itself, and its row is left out of the wins and losses.
    """

    ours: Callable
    peers: dict[str, Callable]
    limit: Callable | None = None
    check: Callable | None = None
    note: str = ""
    inexact: Inexact | None = None

    def verify(self):
        if self.check:
            self.check()
            return
        ours = self.ours()
        for peer in self.peers.values():
            assert_agree(ours, peer())

    def calls(self):
        calls = {"ours": self.ours, **self.peers, "inexact": self.inexact and self.inexact.call, "limit": self.limit}
        return {name: call for name, call in calls.items() if call}


@dataclass(frozen=True)
class Row:
    name: str
    floor: float | None  # the least that the fastest peer's time over ours should be
    build: Callable[[], Sides]
    threads: int = 2
    headline: bool = False  # docs/benchmarks.md shows it even if it wins
    infers: bool = False  # a whole model's inference, which must race the engines


def row(name, floor, build, *args, threads=2, headline=False, infers=False, **kwargs):
    return Row(name, floor, partial(build, *args, **kwargs), threads, headline, infers)


@contextmanager
def on_threads(count):
    before = sparsenn.get_num_threads(), torch.get_num_threads()
    sparsenn.set_num_threads(count)
    torch.set_num_threads(count)
    with threadpoolctl.threadpool_limits(count, "blas"):
        yield
    sparsenn.set_num_threads(before[0])
    torch.set_num_threads(before[1])


def _running_threads():
    """Ours, where the system tells. One that spins while it waits for a core takes no time, but counts here."""
    states = []
    for path in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):  # it has ended
            states.append(path.read_text().rpartition(")")[2].split()[0])
    return states.count("R")


def wait_until_idle():
    """Peers' threads spin for a while after a call, and would slow the next side."""
    for _ in range(1000):
        before = time.process_time()
        time.sleep(0.005)  # longer than the tick at which the system counts a running thread's time
        if time.process_time() - before < 0.001 and _running_threads() <= 1:
            return
    raise RuntimeError("a library's threads never stop spinning, so no race is fair; is OMP_WAIT_POLICY set?")


def seconds_each(calls):
    start = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start) / len(calls)


class Runner:
    """Times one side. `copies` are the same call on different memory, and are run in rotation."""

    def __init__(self, *copies):
        self._copies, self._batch_size = itertools.cycle(copies), 1

    def take_turn(self, seconds=TURN_SECONDS):
        """The median time of a call. Short calls are timed in batches, so that the clock's own cost doesn't show."""
        samples, deadline = [], time.perf_counter() + seconds
        while not samples or time.perf_counter() < deadline or (len(samples) < 3 and min(samples) < 2 * seconds):
            samples.append(seconds_each(list(itertools.islice(self._copies, self._batch_size))))
            self._batch_size = math.ceil(BATCH_SECONDS / samples[-1])
        return statistics.median_low(samples)


def paired_ratio(numerators, denominators):
    """Noise comes in spells that outlast a round, so it mostly cancels within one."""
    return statistics.median(above / below for above, below in zip(numerators, denominators, strict=False))


def _still_racing(turns, rounds):
    """In running order, with our side next to the two fastest peers."""
    best = {name: min(times) for name, times in turns.items() if name not in ("ours", "inexact", "limit")}
    margin = min(times for least, times in HOPELESS if rounds >= least)
    peers = [name for name in sorted(best, key=best.get) if len(turns[name]) == rounds]
    peers = [name for name in peers if best[name] <= margin * best[peers[0]]]
    limit = ["limit"] if "limit" in turns and rounds < LIMIT_ROUNDS else []
    inexact = ["inexact"] if "inexact" in turns else []
    return [peers[0], "ours", *peers[1:], *inexact, *limit]


def take_rounds(runners, choose=lambda turns, rounds: list(turns)):
    """Each side's time in each round. `choose` names the sides of the next, and every other one runs backwards."""
    turns, names, start = {name: [] for name in runners}, list(runners), time.perf_counter()
    for rounds in itertools.count(1):
        for name in names:
            wait_until_idle()
            turns[name].append(runners[name].take_turn())
        if any(rounds >= least and time.perf_counter() - start >= seconds for least, seconds in ENOUGH):
            return turns
        names = choose(turns, rounds)[:: -1 if rounds % 2 else 1]


def race(benchmark, calls):
    """Each call's median time."""
    turns = benchmark.pedantic(partial(take_rounds, {name: Runner(call) for name, call in calls.items()}))
    return {name: statistics.median(times) for name, times in turns.items()}


def _foreign_seconds():
    """The processor time of all but this process and its finished children, where the system tells."""
    if not (counters := Path("/proc/stat")).exists():
        return 0.0
    everyones = sum(map(int, counters.read_text().split()[1:4])) / os.sysconf("SC_CLK_TCK")
    own = os.times()
    return everyones - time.process_time() - own.children_user - own.children_system


def checked_sides(row):
    sides = row.build()
    assert not row.infers or sides.peers.keys() >= ENGINES.keys(), "add the peers from engines.as_peers"
    sides.verify()
    return sides


def measure(row, rotates=True):
    """Checks a row and races it. Returns the record that is stored."""
    with on_threads(row.threads):
        copies = [sides := checked_sides(row)]
        if rotates and any(seconds_each([sides.ours]) < LONGEST_ROTATED_SECONDS for _ in range(2)):
            copies += [row.build() for _ in range(ROTATED_COPIES - 1)]
        runners = {name: Runner(*[copy.calls()[name] for copy in copies]) for name in sides.calls()}
        start, foreign = time.perf_counter(), _foreign_seconds()
        turns = take_rounds(runners, _still_racing)
        foreign_cores = (_foreign_seconds() - foreign) / (time.perf_counter() - start)
    seconds = {name: statistics.median(times) for name, times in turns.items()}
    note = sides.note
    if sides.inexact:
        note = f"{row.name}: {sides.inexact.note(seconds.pop('inexact'), seconds['ours'])} {note}".strip()
    record = {"seconds": seconds, "rounds": len(turns["ours"]), "inputs": len(copies)}
    remarks = {"note": note, "busy": foreign_cores > max(MOST_FOREIGN_CORES, os.cpu_count() - 2 * row.threads)}
    return record | {key: remark for key, remark in remarks.items() if remark}
