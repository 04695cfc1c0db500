"""A launch together with its threads' workspaces."""

from typing import Any

import numpy as np

from sparsenn_kernels.runtime.launch import RangeKernel

from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import Launch, kernel_threads, per_thread
from ..._storage.operands import DType

INT64 = np.dtype(np.int64)
Workspace = tuple[int, DType]  # the size and the type of an array that each thread gets


def with_tables(sizes: tuple[int, int], dtype: DType) -> tuple[Workspace, Workspace]:
    """Return the usual two workspaces of these sizes: one of `dtype`, and one of int64 tables."""
    elements, table_cells = sizes
    return (elements, dtype), (table_cells, INT64)


def workspace_bytes(jobs: int, *workspaces: Workspace) -> int:
    """Return the most that the workspaces take, over all the threads that so many jobs can use."""
    return min(jobs, get_num_threads()) * sum([size * dtype.itemsize for size, dtype in workspaces])


class Workers:
    """Runs a kernel whose last arguments are workspaces. Each call allocates them, since threads may share a plan."""

    def __init__(self, kernel: RangeKernel, jobs: int, seconds: float, *workspaces: Workspace) -> None:
        self._launch = Launch(kernel, jobs, seconds)
        self._jobs = jobs
        self._seconds = seconds
        self._workspaces = workspaces

    def __call__(self, *arguments: Any) -> None:
        threads = min(kernel_threads(self._seconds), self._jobs)
        workspaces = [per_thread(size, dtype, threads) for size, dtype in self._workspaces]
        self._launch((*arguments, *workspaces), threads)
