"""Kernels whose last two parameters are a range, which several threads can work through at once."""

from collections.abc import Callable

from .kernel import EntryPoint
from .machine_code import PerThread

__all__ = ["PerThread", "RangeKernel", "range_kernel"]


class RangeKernel(EntryPoint):
    has_range = True


def range_kernel(function: Callable[..., None]) -> RangeKernel:
    """Make an entry point that does items [first, last). Its results must not depend on how a range is cut."""
    return RangeKernel(function)
