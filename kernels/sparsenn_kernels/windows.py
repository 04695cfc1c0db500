"""How a window slides along one axis, for pools and convolutions."""

from typing import NamedTuple

from .lang.jit import inlined
from .lang.vector import maximum, minimum, quotient


class Slide(NamedTuple):
    """Tap `t` of window `w` lies at coordinate `w * stride - before + t * dilation`. Outside [0, size) is padding."""

    size: int
    windows: int
    kernel: int
    stride: int
    before: int  # padding
    dilation: int


UNIT_SLIDE = Slide(1, 1, 1, 1, 0, 1)  # stands for the axes that a 1-D or 2-D op lacks


@inlined
def real_taps(slide: Slide, window: int) -> tuple[int, int]:
    """The taps [first, last) of a window that aren't padding. If there are none, `first >= last`."""
    start = window * slide.stride - slide.before
    first, last = maximum(-start, 0), maximum(slide.size - start, 0)
    if slide.dilation > 1:
        first = quotient(first + slide.dilation - 1, slide.dilation)
        last = quotient(last + slide.dilation - 1, slide.dilation)
    return first, minimum(last, slide.kernel)


@inlined
def unravel(index: int, middle: int, inner: int) -> tuple[int, int, int]:
    line = quotient(index, inner)
    outer = 0 if line < middle else quotient(line, middle)
    return outer, line - outer * middle, index - line * inner
