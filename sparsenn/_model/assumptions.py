"""What a graph takes for granted about its sizes.

A shape rule states what it needs here. Between integers that is checked at once. Between expressions it is assumed,
and checked for each new set of sizes before anything runs. So no kernel ever meets shapes that don't fit.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from .sizes import Bindings, Expression, Shape, Size, evaluate


class SizeError(ValueError):
    """A call's sizes don't fit the model."""


class _Assumption(NamedTuple):
    left: Size
    right: Size
    relation: Literal["equal", "at most", "at least"]

    def check(self, subject: str, bindings: Bindings) -> None:
        left = evaluate(self.left, bindings)
        right = evaluate(self.right, bindings)
        if self.relation == "equal" and left != right:
            raise SizeError(f"{subject} must be equal, got {left} and {right}")
        if (self.relation == "at most" and left > right) or (self.relation == "at least" and left < right):
            raise SizeError(f"{subject} must be {self.relation} {right}, got {left}")


class Assumptions:
    def __init__(self) -> None:
        self._subjects: dict[_Assumption, str] = {}

    def copy(self) -> "Assumptions":
        other = Assumptions()
        other._subjects = dict(self._subjects)
        return other

    def update(self, other: "Assumptions") -> None:
        self._subjects |= other._subjects

    def _add(self, assumption: _Assumption, subject: str) -> None:
        if isinstance(assumption.left, Expression) or isinstance(assumption.right, Expression):
            self._subjects.setdefault(assumption, subject)
        else:
            assumption.check(subject, {})

    def equal(self, left: Size, right: Size, subject: str) -> Size:
        """Require two sizes to be equal, and return the one that is better known."""
        if left != right:
            self._add(_Assumption(left, right, "equal"), subject)
        return right if isinstance(right, int) else left

    def at_most(self, size: Size, limit: Size, subject: str) -> None:
        if size != limit:
            self._add(_Assumption(size, limit, "at most"), subject)

    def at_least(self, size: Size, limit: Size, subject: str) -> None:
        if size != limit:
            self._add(_Assumption(size, limit, "at least"), subject)

    def equal_shapes(self, left: Shape, right: Shape, subject: str) -> Shape:
        if len(left) != len(right):
            raise SizeError(f"{subject} must have as many axes, got shapes {left} and {right}")
        return tuple(self.equal(*sizes, subject) for sizes in zip(left, right, strict=True))

    def broadcast(self, shapes: Iterable[Shape]) -> Shape:
        """Return the shape that these broadcast to. Only a literal 1 stretches: an expression is assumed not to."""
        result: list[Size] = []
        for shape in shapes:
            result[:0] = [1] * (len(shape) - len(result))
            for axis, size in enumerate(shape, len(result) - len(shape)):
                if result[axis] == 1:
                    result[axis] = size
                elif size != 1:
                    result[axis] = self.equal(result[axis], size, "sizes that are broadcast together")
        return tuple(result)

    def stretches_to(self, shape: Shape, target: Shape, subject: str) -> None:
        """Require that `shape` can be broadcast to `target`."""
        self.equal_shapes(self.broadcast([target, shape]), target, subject)

    def check(self, bindings: Bindings) -> None:
        """Raise `SizeError` unless the assumptions hold, of those whose symbols are all bound."""
        for assumption, subject in self._subjects.items():
            try:
                assumption.check(subject, bindings)
            except KeyError:  # a size that a later step will find
                continue
            except ZeroDivisionError:
                raise SizeError(f"{subject} can't be found for an empty input") from None
