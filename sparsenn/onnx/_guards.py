"""The sizes for which a translation holds.

A run of nodes is translated for one example of its inputs, whose sizes are symbols. Wherever the translation
depends on a size, it follows the example and records a guard. Another feed may use it if it passes them all.
"""

from collections.abc import Iterable

from .._model.assumptions import Assumptions, _Assumption
from .._model.sizes import Expression, Shape, Size, evaluate, symbol, symbols_of

_GUARD = "a size and the one that it was translated for"


class Findings:
    """What an attempt at a translation learns about its inputs. The next attempt starts from that."""

    def __init__(self, *, is_made_up: bool = False) -> None:
        self.example: dict[str, int] = {}  # each symbol's value
        self.replacements: dict[str, str | int] = {}  # of symbols that must equal another, or a number
        self.specialised_inputs: set[str] = set()  # whose values decide a shape or a branch
        self.is_made_up = is_made_up  # no feed has come yet, so the example's sizes are guesses

    @property
    def count(self) -> int:
        """How many things have been learnt."""
        return len(self.replacements) + len(self.specialised_inputs)

    def resolved(self, name: str | int) -> str | int:
        while isinstance(name, str) and name in self.replacements:
            name = self.replacements[name]
        return name

    def symbol_for(self, name: str, value: int) -> Size:
        """Return what stands for an input's size, whose symbol and example are given."""
        self.example.setdefault(name, value)
        known = self.resolved(name)
        return symbol(known) if isinstance(known, str) else known

    def merge(self, first: str | int, second: str | int) -> None:
        """Note that two symbols or numbers are equal."""
        first = self.resolved(first)
        second = self.resolved(second)
        if isinstance(second, str) and second != first:
            self.replacements[second] = first
        elif isinstance(first, str) and second != first:
            self.replacements[first] = second


def _name_or_number(size: Size) -> str | int | None:
    return size.name if isinstance(size, Expression) else size


class Guards(Assumptions):
    """A graph's assumptions, each of which is checked on the example as it is made.

    `equal`, `at_most` and `at_least` state a requirement. Each `is_*` method is a branch: it answers for the example,
    and records that answer as a guard.
    """

    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self._findings = findings

    def _example(self, size: Size) -> int:
        return evaluate(size, self._findings.example)

    def _add(self, assumption: _Assumption, subject: str) -> None:
        assumption.check(subject, self._findings.example)
        super()._add(assumption, subject)

    def equal(self, left: Size, right: Size, subject: str) -> Size:
        if left == right:
            return left
        first = _name_or_number(left)
        second = _name_or_number(right)
        if self._findings.is_made_up:  # a guessed size gives way to the number that the model demands
            match first, second:
                case (str(name), int(value)) | (int(value), str(name)):
                    self._findings.example[name] = value
        if first is not None and second is not None:
            self._findings.merge(first, second)
        return super().equal(left, right, subject)

    def broadcast(self, shapes: Iterable[Shape]) -> Shape:
        """Return the broadcast shape.

        A graph broadcasts only a constant 1, so a symbol that is broadcast in the example is specialised to 1.
        """
        shapes = list(shapes)

        def is_broadcast(size: Size, axis: int) -> bool:
            if not isinstance(size, Expression) or self._example(size) != 1:
                return False
            return any(self._example(shape[axis]) != 1 for shape in shapes if len(shape) >= -axis)

        def specialised(shape: Shape) -> Shape:
            by_axis = enumerate(shape, -len(shape))  # counted from the end, where shapes are aligned
            return tuple([self.specialise(size) if is_broadcast(size, axis) else size for axis, size in by_axis])

        return super().broadcast(map(specialised, shapes))

    def specialise(self, size: Size) -> int:
        """Return a size's value in the example, and fix its symbols at theirs."""
        for name in symbols_of(size):
            self._findings.merge(name, self._findings.example[name])
        return self._example(size)

    def guard_value(self, size: Size) -> int:
        """Return a size's value in the example. Its symbols may take any values that give the same."""
        value = self._example(size)
        self.equal(size, value, _GUARD)
        return value

    def is_at_most(self, left: Size, right: Size) -> bool:
        holds = self._example(left) <= self._example(right)
        if holds:
            self.at_most(left, right, _GUARD)
        else:
            self.at_most(right + 1, left, _GUARD)
        return holds

    def is_less(self, left: Size, right: Size) -> bool:
        return not self.is_at_most(right, left)

    def is_equal(self, left: Size, right: Size) -> bool:
        holds = self._example(left) == self._example(right)
        if holds:
            self.equal(left, right, _GUARD)
        else:
            smaller, larger = sorted([left, right], key=self._example)
            self.at_most(smaller + 1, larger, _GUARD)
        return holds

    def minimum(self, left: Size, right: Size) -> Size:
        return left if self.is_at_most(left, right) else right

    def maximum(self, left: Size, right: Size) -> Size:
        return left if self.is_at_most(right, left) else right
