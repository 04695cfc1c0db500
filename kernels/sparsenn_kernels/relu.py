"""ReLU. The dense kernels use explicit vectors because LLVM won't vectorise a loop that may run in place."""

from .csr import Csr
from .lang.memory import finish_streams, lanes_of, load, load_first, prefetch, store_first
from .lang.values import Pointer
from .lang.vector import maximum, select
from .runs import aligned_middle, store_aligned
from .runtime.kernel import kernel
from .runtime.launch import range_kernel

_AHEAD = 512


@range_kernel
def relu_dense_forward(x: Pointer, y: Pointer, streams: bool, first: int, last: int) -> None:
    start, stop = aligned_middle(y, first, last)
    for index in range(start, stop, lanes_of(x, 2)):
        prefetch(x + (index + _AHEAD))
        store_aligned(y + index, maximum(0, load(x + index, 2)), streams)
    for index, count in ((first, start - first), (stop, last - stop)):
        store_first(y + index, maximum(0, load_first(x + index, count, 0, 2)), count)
    if streams:
        finish_streams()


@range_kernel
def relu_dense_backward(dy: Pointer, x: Pointer, dx: Pointer, streams: bool, first: int, last: int) -> None:
    start, stop = aligned_middle(dx, first, last)
    for index in range(start, stop, lanes_of(x, 2)):
        prefetch(dy + (index + _AHEAD))
        prefetch(x + (index + _AHEAD))
        store_aligned(dx + index, select(load(x + index, 2) <= 0, 0, load(dy + index, 2)), streams)
    for index, count in ((first, start - first), (stop, last - stop)):
        gradient = select(load_first(x + index, count, 0, 2) <= 0, 0, load_first(dy + index, count, 0, 2))
        store_first(dx + index, gradient, count)
    if streams:
        finish_streams()


@kernel
def relu_csr_forward(x: Csr, y: Csr, first_row: int, last_row: int) -> int:
    count = 0
    for row in range(first_row, last_row):
        for entry in range(x.indptr[row], x.indptr[row + 1]):
            value = x.data[entry]
            y.indices[count], y.data[count] = x.indices[entry], value
            count += not value <= 0
        y.indptr[row + 1] = count
    return count


@kernel
def relu_csr_backward(dy: Csr, x: Pointer, dx: Csr, first_row: int, last_row: int) -> int:
    """`x` holds one value for each entry of `dy`."""
    count = 0
    for row in range(first_row, last_row):
        for entry in range(dy.indptr[row], dy.indptr[row + 1]):
            value = dy.data[entry]
            dx.indices[count], dx.data[count] = dy.indices[entry], value
            count += (value != 0) & (not x[entry] <= 0)
        dx.indptr[row + 1] = count
    return count
