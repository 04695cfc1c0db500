"""A launch together with its threads' workspaces."""

from typing import Any

import numpy as np

from sparsenn_kernels.runtime.launch import RangeKernel

from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import Launch, kernel_threads, per_thread
from ..._storage.operands import DType

INT64 = np.dtype(np.int64)
Workspace = tuple[int, DType]  # the elements of one workspace


def with_tables(sizes: tuple[int, int], dtype: DType) -> tuple[Workspace, Workspace]:
    return (sizes[0], dtype), (sizes[1], INT64)


def workspace_bytes(jobs: int, *workspaces: Workspace) -> int:
    return min(jobs, get_num_threads()) * sum([size * dtype.itemsize for size, dtype in workspaces])


class Workers:
    """The kernel takes the workspaces last. They are made for each call, since callers may share a plan."""

    def __init__(self, kernel: RangeKernel, jobs: int, seconds: float, *workspaces: Workspace) -> None:
        self._launch, self._jobs, self._seconds, self._workspaces = (
            Launch(kernel, jobs, seconds),
            jobs,
            seconds,
            workspaces,
        )

    def __call__(self, *arguments: Any) -> None:
        threads = min(kernel_threads(self._seconds), self._jobs)
        self._launch((*arguments, *[per_thread(size, dtype, threads) for size, dtype in self._workspaces]), threads)
