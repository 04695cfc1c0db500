"""Groups equal integer keys, in sorted order and in time that follows their number."""

from .lang.jit import helper, inlined
from .lang.memory import int_scratch
from .lang.values import Pointer
from .lang.vector import count_bits
from .runs import fill

_WORDS_PER_KEY = 8  # a bit set sparser than this costs more to scan than the keys cost to sort
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS


def rank_workspace(keys: int, span: int) -> int:
    """The int64 elements that `rank` needs for at most `keys` keys below at most `span`."""
    return 2 * min(span // 64 + 1, _WORDS_PER_KEY * keys)


@helper
def _rank_by_bits(keys: Pointer, count: int, words: int, distinct: Pointer, work: Pointer) -> int:
    bits, before = work, work + words
    fill(bits, words, 0)
    for index in range(count):
        bits[keys[index] >> 6] |= 1 << (keys[index] & 63)
    total = 0
    for word in range(words):
        before[word] = total
        total += count_bits(bits[word])
    for index in range(count):
        key = keys[index]
        slot = before[key >> 6] + count_bits(bits[key >> 6] & ~(-1 << (key & 63)))
        keys[index], distinct[slot] = slot, key
    return total


@helper
def _rank_by_sorting(keys: Pointer, count: int, span: int, distinct: Pointer, work: Pointer) -> int:
    """A radix sort of (key, origin) pairs, lowest digit first."""
    pairs, spare, starts = work, work + 2 * count, int_scratch(_DIGITS)
    for index in range(count):
        pairs[2 * index], pairs[2 * index + 1] = keys[index], index
    for shift in range(0, 63, _DIGIT_BITS):
        if span >> shift == 0:
            break
        fill(starts, _DIGITS, 0)
        for index in range(count):
            starts[(pairs[2 * index] >> shift) & (_DIGITS - 1)] += 1
        total = 0
        for digit in range(_DIGITS):
            starts[digit], total = total, total + starts[digit]
        for index in range(count):
            digit = (pairs[2 * index] >> shift) & (_DIGITS - 1)
            place = starts[digit]
            spare[2 * place], spare[2 * place + 1] = pairs[2 * index], pairs[2 * index + 1]
            starts[digit] = place + 1
        pairs, spare = spare, pairs
    slot, previous = -1, -1
    for index in range(count):
        slot += pairs[2 * index] != previous
        previous = pairs[2 * index]
        keys[pairs[2 * index + 1]], distinct[slot] = slot, previous
    return slot + 1


@helper
def rank(keys: Pointer, count: int, span: int, distinct: Pointer, work: Pointer) -> int:
    """Lists the distinct keys, all below `span`, and replaces each key by its place in that list."""
    if count == 0:
        return 0
    words = (span >> 6) + 1
    if words <= _WORDS_PER_KEY * count:
        return _rank_by_bits(keys, count, words, distinct, work)
    return _rank_by_sorting(keys, count, span, distinct, work)


@inlined
def sum_by_key(
    keys: Pointer, values: Pointer, count: int, span: int, distinct: Pointer, sums: Pointer, work: Pointer
) -> int:
    """`rank`, which also adds up each distinct key's values, in their order and in the type of `sums`."""
    slots = rank(keys, count, span, distinct, work)
    fill(sums, slots, 0)
    for index in range(count):
        sums[keys[index]] += values[index]
    return slots
