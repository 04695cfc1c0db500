"""Finds the pairs of a map that isn't submanifold: each input names the output sites that read it."""

from typing import Any, NamedTuple

from ..lang.jit import inlined
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient
from ..runtime.launch import range_kernel
from ..windows import Slide
from .search import CHUNK


class Window(NamedTuple):
    depth: Slide
    height: Slide
    width: Slide


class Readers(NamedTuple):
    """The pairs, tap by tap."""

    edges: Any  # (taps, chunks): each one's count, or with `pairs`, where it starts
    sources: Any
    sites: Any  # (4, pairs): the outputs' coordinates
    pairs: int  # 0 to count them


@inlined
def _list_windows(slide: Slide, cell: int, found: Pointer) -> int:
    """Those that read a cell, as (window, tap). Returns how many."""
    count, step = 0, quotient(slide.dilation, slide.stride)
    window, rest = quotient(cell + slide.before, slide.stride), slide.dilation - step * slide.stride
    remainder = cell + slide.before - window * slide.stride
    for tap in range(slide.kernel):
        found[2 * count], found[2 * count + 1] = window, tap
        count += (remainder == 0) & (window >= 0) & (window < slide.windows)
        borrows = remainder < rest
        window, remainder = window - step - borrows, remainder - rest + borrows * slide.stride
    return count


@range_kernel
def find_readers(
    inputs: Pointer, number: int, window: Window, readers: Readers, work: Any, first: int, last: int
) -> None:
    """The range is of chunks of the sorted `inputs`, (4, number). `work` has a cell a tap, and 2 a tap of an axis."""
    (depth, height, width), pairs = window, readers.pairs
    taps, chunks = depth.kernel * height.kernel * width.kernel, quotient(number + CHUNK - 1, CHUNK)
    places, layers = work, work + taps
    lines, columns = layers + 2 * depth.kernel, layers + 2 * (depth.kernel + height.kernel)
    for chunk in range(first, last):
        for tap in range(taps):
            places[tap] = readers.edges[tap * chunks + chunk]
        for rank in range(chunk * CHUNK, minimum((chunk + 1) * CHUNK, number)):
            deep = _list_windows(depth, inputs[number + rank], layers)
            high = _list_windows(height, inputs[2 * number + rank], lines)
            wide = _list_windows(width, inputs[3 * number + rank], columns)
            for layer in range(0, 2 * deep, 2):
                for line in range(0, 2 * high, 2):
                    own = places + (layers[layer + 1] * height.kernel + lines[line + 1]) * width.kernel
                    for column in range(0, 2 * wide, 2):
                        place = own[columns[column + 1]]
                        own[columns[column + 1]] = place + 1
                        if pairs:
                            site, readers.sources[place] = readers.sites + place, rank
                            site[0], site[pairs] = inputs[rank], layers[layer]
                            site[2 * pairs], site[3 * pairs] = lines[line], columns[column]
        for tap in range(0 if pairs else taps):
            readers.edges[tap * chunks + chunk] = places[tap]
