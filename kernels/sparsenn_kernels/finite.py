"""Looks for NaN and `inf` in a contiguous array."""

from .lang.jit import helper
from .lang.memory import lanes_of, load, splat
from .lang.values import Pointer
from .lang.vector import multiply_add, sum_of
from .runs import load_upto
from .runtime.launch import range_kernel


@helper
def report_non_finite(x: Pointer, count: int, found: Pointer) -> None:
    """Set `found[0]` to 1 if any of `count` elements is NaN or `inf`, and leave it alone otherwise."""
    step = lanes_of(x, 8)
    whole = count & -step
    probe = splat(x, 0, 8)  # zero times a finite value is zero, and times any other is NaN
    for at in range(0, whole, step):
        probe = multiply_add(load(x + at, 8), 0, probe)
    total = sum_of(probe)
    for at in range(whole, count, lanes_of(x)):
        total += sum_of(load_upto(x + at, count - at) * 0)
    if total != 0:
        found[0] = 1


@range_kernel
def find_non_finite(x: Pointer, found: Pointer, first: int, last: int) -> None:
    report_non_finite(x + first, last - first, found)
