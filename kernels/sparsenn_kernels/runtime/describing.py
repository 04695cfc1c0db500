"""A compiled key for the plan cache. Building one from Python's tuples takes as long as a small op does."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..lang.jit import inlined
from ..lang.memory import address_of, int_scratch, words_at
from ..lang.values import Pointer
from . import cpython as py
from .code import CFunction

# The record: after the built-in function's definition, the addresses of these objects.
_KNOWN = (None, np.ndarray, tuple, int, float, bool)
_NONE, _ARRAY, _TUPLE, _INT, _FLOAT, _BOOL = range(py.DEFINITION_WORDS, py.DEFINITION_WORDS + len(_KNOWN))
_MOST_WORDS = 256
_MOST_PENDING = 64


@inlined
def _add_array(record: Pointer, words: Pointer, count: int, value: int) -> Any:
    """Describe an array. Like its siblings, return the new count of words, or 0 if that can't be done."""
    if value == record[_NONE] and count < _MOST_WORDS:
        words[count] = -1
        return count + 1
    fields = words_at(value)
    if fields[py.CLASS] != record[_ARRAY] or count + 2 + 2 * py.rank(value) > _MOST_WORDS:
        return 0
    words[count] = py.rank(value)
    words[count + 1] = py.dtype_word(value)
    for axis in range(words[count]):
        at = count + 2 + 2 * axis
        words[at] = words_at(fields[py.SHAPE])[axis]
        words[at + 1] = words_at(fields[py.STRIDES])[axis]
    return count + 2 + 2 * py.rank(value)


@inlined
def _add_options(record: Pointer, words: Pointer, count: int, options: int) -> int:
    """Describe each option by its class and value. True, 1 and 1.0 are equal, but not equally valid."""
    pending = int_scratch(_MOST_PENDING)
    waiting = 1
    overflow = int_scratch(1)
    pending[0] = options
    overflow[0] = 0
    while waiting:
        waiting -= 1
        value = pending[waiting]
        kind = words_at(value)[py.CLASS]
        if kind == record[_TUPLE]:
            word = py.tuple_size(value)
            if waiting + word > _MOST_PENDING:
                return 0
            for index in range(word):
                pending[waiting + index] = py.tuple_item(value, index)
            waiting += word
        elif kind == record[_INT]:
            word = py.as_signed_or_flag(value, address_of(overflow))
        elif kind == record[_FLOAT]:
            word = py.as_float(value)
        elif kind == record[_BOOL] or value == record[_NONE]:
            word = value
        else:
            return 0
        if overflow[0] or count + 2 > _MOST_WORDS:
            return 0
        words[count] = kind
        words[count + 1] = word
        count += 2
    return count


@CFunction
def describe_call(record_object: int, given_address: int, given_count: int) -> Any:
    record = words_at(words_at(record_object)[py.DATA])
    given = words_at(given_address)
    words = int_scratch(_MOST_WORDS)
    operands = given[0]
    count = 0
    if words_at(operands)[py.CLASS] == record[_TUPLE]:
        count = _add_array(record, words, 0, given[1])
        for index in range(py.tuple_size(operands)):
            count = _add_array(record, words, count, py.tuple_item(operands, index)) if count else 0
    count = _add_options(record, words, count, given[2]) if count else 0
    if count:
        return py.new_bytes(address_of(words), 8 * count)
    py.hold(record[_NONE])
    return record[_NONE]


class Describer:
    """`describe(operands, out, options)` gives bytes that hold the arrays' layouts and the options' values.

    It gives None unless all arrays are plain or None, and all options are numbers, None, or tuples of those.
    """

    def __init__(self) -> None:
        self.describe: Callable[[Any, Any, Any], bytes | None] = self._load

    def _load(self, operands: Any, out: Any, options: Any) -> Any:
        record = np.array([0] * py.DEFINITION_WORDS + [id(each) for each in _KNOWN], np.int64)
        self.describe = py.builtin(describe_call.address, record)
        return self.describe(operands, out, options)
