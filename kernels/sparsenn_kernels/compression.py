"""A contiguous array to CSR in two passes: one marks and counts the nonzeros, so that the other knows their places."""

from .csr import Csr
from .lang.memory import prefetch
from .lang.values import Pointer
from .lang.vector import count_bits, minimum, quotient, trailing_zeros, without_lowest_bit
from .runs import unequal_bits
from .runtime.launch import range_kernel

CHUNK = 4096  # the positions in an item of either kernel
_AHEAD = 512


@range_kernel
def mark_nonzeros(x: Pointer, size: int, words: Pointer, counts: Pointer, first: int, last: int) -> None:
    """Sets a word of bits for each 64 positions, and `counts[chunk + 1]`."""
    for chunk in range(first, last):
        count = 0
        for start in range(chunk * CHUNK, minimum((chunk + 1) * CHUNK, size), 64):
            for line in range(0, 64, 16):
                prefetch(x + (start + line + _AHEAD))
            words[start >> 6] = word = unequal_bits(x + start, size - start, 0)
            count += count_bits(word)
        counts[chunk + 1] = count


@range_kernel
def store_marked(x: Pointer, words: Pointer, starts: Pointer, out: Csr, first: int, last: int) -> None:
    """`starts` holds each chunk's first entry. A range sets `indptr[row + 1]` for the rows that end in it."""
    begin, end = first * CHUNK, minimum(last * CHUNK, out.rows * out.columns)
    entry, row = starts[first], quotient(begin, out.columns)
    row_start = row * out.columns
    for start in range(begin, end, 64):
        word = words[start >> 6]
        while word:
            position = start + trailing_zeros(word)
            while position - row_start >= out.columns:
                out.indptr[row + 1] = entry
                row, row_start = row + 1, row_start + out.columns
            out.indices[entry], out.data[entry] = position - row_start, x[position]
            entry += 1
            word = without_lowest_bit(word)
    for ended in range(row, quotient(end, out.columns)):
        out.indptr[ended + 1] = entry
