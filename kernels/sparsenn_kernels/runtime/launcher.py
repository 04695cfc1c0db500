"""The one compiled function through which Python calls every kernel.

Each kernel has a record, which leads to a chain of its variants: one for each set of argument types seen so
far. The launcher finds the variant that fits the arguments, fills its frame, and calls it without the GIL.
"""

from typing import Any

from ..lang.jit import inlined
from ..lang.memory import address_of, int_scratch, words_at
from ..lang.target import CHECK_BOUNDS
from ..lang.values import Pointer
from . import cpython as py
from .board import Sharing, share_out
from .code import CFunction
from .layout import (
    ACTION,
    ARRAY,
    CONSTANT,
    EXPECTED,
    FIELD,
    FLOAT,
    ITEMSIZE,
    MOST_STEPS,
    PARENT,
    PYTHON_CLASS,
    STEP_WORDS,
    TRUTH,
    TUPLE,
    UNSIGNED,
)

# A record: after the built-in function's definition, the first variant's address, and four Python objects.
VARIANTS, NONE, NOT_IMPLEMENTED, ERROR_CLASS, ERROR_MESSAGE, RECORD_WORDS = range(
    py.DEFINITION_WORDS, py.DEFINITION_WORDS + 6
)
# A variant: these five words, then its steps, then a letter for each result.
_NEXT, _ENTRY, _STEP_COUNT, _RESULT_COUNT, _RETURNS_TUPLE, _STEPS = range(6)

_FRAME_WORDS = MOST_STEPS * (3 if CHECK_BOUNDS else 1)
_FITS, _DIFFERS, _RAISED = range(3)
_FLOAT_RESULT, _TRUTH_RESULT, _UNSIGNED_RESULT = b"fbu"
_MINUS_ONE_AS_FLOAT = -0x4010000000000000


@inlined
def _number(action: int, value: int) -> Any:
    if action == FLOAT:
        return py.as_float(value)
    if action == TRUTH:
        return py.is_true(value)
    if action == UNSIGNED:
        return py.as_unsigned(value)
    integer = py.to_int(value)
    if integer == 0:
        return -1
    word = py.as_signed(integer)
    py.let_go(integer)
    return word


@inlined
def _fill_frame(frame: Pointer, variant: Pointer, arguments: int) -> int:
    found = int_scratch(MOST_STEPS)
    for index in range(variant[_STEP_COUNT]):
        step = variant + (_STEPS + index * STEP_WORDS)
        value = found[index] = py.tuple_item(found[step[PARENT]], step[FIELD]) if index else arguments
        if step[PYTHON_CLASS] != 0 and step[PYTHON_CLASS] != words_at(value)[py.CLASS]:
            return _DIFFERS
        if step[ACTION] == TUPLE:
            if py.tuple_size(value) != step[EXPECTED]:
                return _DIFFERS
            continue
        if step[ACTION] == ARRAY:
            if py.dtype_tag(value) != step[EXPECTED]:
                return _DIFFERS
            frame[0] = words_at(value)[py.DATA]
            if CHECK_BOUNDS:
                frame[1], frame[2] = py.byte_bounds(value, step[ITEMSIZE])
                frame += 2
        else:
            word = frame[0] = _number(step[ACTION], value)
            may_be_error = (word == -1) | (word == _MINUS_ONE_AS_FLOAT)
            if may_be_error and py.pending_error():
                return _RAISED
            if step[ACTION] == CONSTANT and word != step[EXPECTED]:
                return _DIFFERS
        frame += 1
    return _FITS


@inlined
def _python_number(letter: int, word: int) -> Any:
    if letter == _FLOAT_RESULT:
        return py.from_float(word)
    if letter == _TRUTH_RESULT:
        return py.from_truth(word)
    return py.from_unsigned(word) if letter == _UNSIGNED_RESULT else py.from_signed(word)


@inlined
def _results(frame: Pointer, variant: Pointer) -> Any:
    letters = variant + (_STEPS + variant[_STEP_COUNT] * STEP_WORDS)
    if not variant[_RETURNS_TUPLE]:
        return _python_number(letters[0], frame[0])
    results = py.new_tuple(variant[_RESULT_COUNT])
    for index in range(variant[_RESULT_COUNT] if results else 0):
        number = _python_number(letters[index], frame[index])
        if number == 0:  # out of memory
            py.let_go(results)
            return 0
        py.set_tuple_item(results, index, number)
    return results


@CFunction
def call_kernel(record_object: int, given_address: int, given_count: int) -> Any:
    """Serve Python's `call(arguments[, first, last[, *sharing]])`. Return NotImplemented if no variant fits."""
    record = words_at(words_at(record_object)[py.DATA])
    given = words_at(given_address)
    frame = int_scratch(_FRAME_WORDS)
    address = record[VARIANTS]
    while address:
        outcome = _fill_frame(frame, words_at(address), given[0])
        if outcome == _RAISED:
            return 0
        if outcome == _FITS:
            break
        address = words_at(address)[_NEXT]
    if address == 0:
        py.hold(record[NOT_IMPLEMENTED])
        return record[NOT_IMPLEMENTED]

    variant = words_at(address)
    numbers = int_scratch(9)
    for index in range(1, 9):
        number = numbers[index] = py.as_signed(given[index]) if index < given_count else 0
        if number == -1 and py.pending_error():
            return 0
    sharing = Sharing(words_at(numbers[3]), numbers[4], numbers[5], numbers[6], numbers[7], numbers[8])
    thread_state = py.release_gil()
    failed = share_out(sharing, variant[_ENTRY], address_of(frame), numbers[1], numbers[2])
    py.take_gil(thread_state)

    if failed:
        py.set_error(record[ERROR_CLASS], record[ERROR_MESSAGE])
        return 0
    if variant[_RESULT_COUNT] or variant[_RETURNS_TUPLE]:
        return _results(frame, variant)
    py.hold(record[NONE])
    return record[NONE]


def variant_words(following: int, entry: int, steps: list[Any], returns: str) -> list[int]:
    letters = returns.removeprefix("(").encode()
    header = [following, entry, len(steps), len(letters), returns.startswith("(")]
    return [*header, *[word for step in steps for word in step], *letters]
