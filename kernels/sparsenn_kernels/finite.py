"""Looks for NaN and `inf` in a contiguous array."""

from .lang.jit import inlined
from .lang.memory import lanes_of, load, load_first, splat
from .lang.values import Pointer, Vector
from .lang.vector import multiply_add, to_bits
from .runtime.launch import range_kernel


@inlined
def has_nan(values: Vector) -> bool:
    found: bool = to_bits(values != values) != 0
    return found


@range_kernel
def find_non_finite(x: Pointer, found: Pointer, first: int, last: int) -> None:
    """Set `found[0]` to 1 if any of the elements [first, last) is NaN or `inf`, and leave it alone otherwise."""
    step = lanes_of(x, 4)
    whole = last - (last - first) % step
    probe = splat(x, 0, 4)  # zero times a finite value is zero, and times any other is NaN
    for at in range(first, whole, step):
        probe = multiply_add(load(x + at, 4), 0, probe)
    probe = multiply_add(load_first(x + whole, last - whole, 0, 4), 0, probe)
    if has_nan(probe):
        found[0] = 1
