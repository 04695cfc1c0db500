"""The kernels of an op that treats each element alone, made from its formula."""

from typing import Any

from ..csr import Csr, Stretch, row_within, rows_through
from ..lang.memory import finish_streams
from ..lang.staging import primitive
from ..lang.values import Pointer
from ..runtime.kernel import Kernel
from ..runtime.launch import RangeKernel, range_kernel
from .along import named
from .row import Formula, Row

AHEAD_BYTES = 2048


def dense_map(name: str, formula: Formula, kind: type[Row] = Row) -> RangeKernel:
    """The kernel `(y, inputs, streams)` that sets `y = formula(*inputs)`. `y` may be one of the inputs."""

    @primitive
    def write(y: Pointer, inputs: tuple[Pointer, ...], streams: Any, first: Any, last: Any) -> None:
        row = kind(y, 0, first, last - first, AHEAD_BYTES // y.dtype.itemsize, streams)
        row.write(y, formula, *inputs, prefetches=True)

    def by_cells(y: Pointer, inputs: tuple[Pointer, ...], streams: bool, first: int, last: int) -> None:
        write(y, inputs, streams, first, last)
        if streams:
            finish_streams()

    return range_kernel(named(name, by_cells))


def entry_map(name: str, formula: Formula) -> Kernel[int]:
    """The kernel `(pattern, y, inputs, stretch)` that stores the nonzeros of `formula(*inputs)`.

    Each input has a value for each entry of `pattern`. It takes them one at a time, which suits a cheap formula.
    """

    @primitive
    def value_at(inputs: tuple[Pointer, ...], entry: Any) -> Any:
        return formula(*[source[entry] for source in inputs])

    def by_entries(pattern: Csr, y: Csr, inputs: tuple[Pointer, ...], stretch: Stretch) -> int:
        count = 0
        for row in range(stretch.first_row, rows_through(pattern, stretch)):
            start, stop = row_within(pattern, row, stretch)
            for entry in range(start, stop):
                value = value_at(inputs, entry)
                y.indices[count], y.data[count] = pattern.indices[entry], value
                count += value != 0
            if row < stretch.last_row:
                y.indptr[row + 1] = count
        return count

    return Kernel(named(name, by_entries))


drop_zeros = entry_map("drop_zeros", lambda value: value)
