"""Running sums of contiguous `(outer, length, inner)` along its middle axis."""

from ..lang.jit import inlined
from ..lang.memory import cast, lanes_of, splat
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient
from ..runs import load_upto, store_upto
from ..runtime.launch import range_kernel
from .reduce import TERMS_PER_RUN


@inlined
def _sum_row(y: Pointer, x: Pointer, length: int) -> None:
    total = cast(x, 0)
    for start in range(0, length, TERMS_PER_RUN):
        partial = cast(x, 0)
        for at in range(start, minimum(start + TERMS_PER_RUN, length)):
            partial = partial + x[at]
            y[at] = total + partial
        total = total + partial


@inlined
def _sum_columns(y: Pointer, x: Pointer, length: int, inner: int, width: int) -> None:
    total = splat(x, 0)
    for start in range(0, length, TERMS_PER_RUN):
        partial = splat(x, 0)
        for row in range(start, minimum(start + TERMS_PER_RUN, length)):
            partial = partial + load_upto(x + row * inner, width)
            store_upto(y + row * inner, total + partial, width)
        total = total + partial


@range_kernel
def cumsum_axis(y: Pointer, x: Pointer, length: int, inner: int, first: int, last: int) -> None:
    """The range is of (outer, vectors along inner)."""
    vectors = quotient(inner + lanes_of(x) - 1, lanes_of(x))
    for number in range(first, last):
        slab = quotient(number, vectors)
        column = (number - slab * vectors) * lanes_of(x)
        place = slab * length * inner + column
        if inner == 1:
            _sum_row(y + place, x + place, length)
        else:
            _sum_columns(y + place, x + place, length, inner, inner - column)
