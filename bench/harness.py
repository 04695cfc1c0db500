"""Checks our answer against each peer's, then times all sides in turns."""

import statistics
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse as sp
import threadpoolctl
import torch

import sparsenn

ROUNDS = 5
TURN_SECONDS = 0.06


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


@dataclass
class Sides:
    """Whole calls that do the same job. `check` replaces the comparison where masks are random."""

    ours: Callable
    peers: dict[str, Callable]
    limit: Callable | None = None
    check: Callable | None = None
    note: str = ""

    def verify(self):
        if self.check:
            self.check()
            return
        for peer in self.peers.values():
            assert_agree(self.ours(), peer())


@dataclass(frozen=True)
class Row:
    name: str
    floor: float  # the least that the fastest peer's time over ours should be
    build: Callable[[], Sides]
    threads: int = 2
    headline: bool = False


def row(name, floor, build, *args, threads=2, headline=False, **kwargs):
    return Row(name, floor, partial(build, *args, **kwargs), threads, headline)


@contextmanager
def on_threads(count):
    before = sparsenn.get_num_threads(), torch.get_num_threads()
    sparsenn.set_num_threads(count)
    torch.set_num_threads(count)
    with threadpoolctl.threadpool_limits(count, "blas"):
        yield
    sparsenn.set_num_threads(before[0])
    torch.set_num_threads(before[1])


def wait_until_idle():
    """Peers' threads spin for a while after a call, and would slow the next side."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


def take_turn(call):
    """The median of a short run of calls."""
    wait_until_idle()
    samples, deadline = [], time.perf_counter() + TURN_SECONDS
    while not samples or time.perf_counter() < deadline or (len(samples) < 3 and samples[0] < 0.15):
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median_low(samples)


def race(benchmark, calls):
    """Each call's median over ROUNDS turns. pytest-benchmark drives the rounds, and stores the medians."""
    turns = {name: [] for name in calls}

    def run_round():
        for name, call in calls.items():
            turns[name].append(take_turn(call))

    benchmark.pedantic(run_round, rounds=ROUNDS)
    seconds = {name: statistics.median(samples) for name, samples in turns.items()}
    benchmark.extra_info["seconds"] = seconds
    return seconds
