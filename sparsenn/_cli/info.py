"""`sparsenn info`: what a bug report or a benchmark should quote."""

import platform
import warnings
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from sparsenn_kernels.lang import target
from sparsenn_kernels.runtime import cache

from .. import __version__
from .._planning.costs import costs_in_use
from .._runtime.memory import format_bytes, get_memory_limit
from .._runtime.thread_count import get_num_threads


def cpu_name() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.split(":", 1)[1].strip() for line in lines if line.startswith("model name"))
    return f"{name} ({target.cpu()[1]})"


def run() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the costs' source says the same
        costs = costs_in_use().source
    facts = {
        "sparsenn": __version__,
        "Python": platform.python_version(),
        **{name: version(name) for name in ("NumPy", "SciPy", "Numba", "llvmlite")},
        "CPU": cpu_name(),
        "vector width": f"{8 * target.vector_bytes()} bits ({target.vector_bytes() // 4} float32 lanes)",
        "threads": get_num_threads(),
        "memory limit": format_bytes(get_memory_limit()),
        "cache folder": cache.writable_folder() or "none is writable, so each process compiles",
        "costs": costs,
    }
    for name, value in facts.items():
        print(f"{name + ':':<14}{value}")
