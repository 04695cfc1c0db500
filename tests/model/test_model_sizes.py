import operator

import pytest

from sparsenn._model.assumptions import Assumptions, SizeError
from sparsenn._model.sizes import evaluate, maximum, minimum, symbol

a, b = symbol("a"), symbol("b")


def test_equal_sizes_have_one_form():
    assert a * 64 * b == b * a * 64
    assert (a * b * 384) // (b * a) == 384
    assert (a * (b + 1) * 8) // (a * b + a) == 8
    assert ((a - 1) // 2 + 1 - 1) // 2 + 1 == (a + 3) // 4
    assert (6 * a) % 3 == 0
    assert minimum(a + 1, a) == a
    assert 2 * (a // 2) != a


def test_expressions_have_the_value_that_integers_give(rng):
    functions = [(operator.add,) * 2, (operator.sub,) * 2, (operator.mul,) * 2, (minimum, min), (maximum, max)]
    functions += [(operator.floordiv,) * 2] * 3 + [(operator.mod,) * 2]
    for _ in range(200):
        bindings = {"a": int(rng.integers(40)), "b": int(rng.integers(1, 40))}
        pool = [(a, bindings["a"]), (b, bindings["b"]), *[(number, number) for number in (-3, 1, 2, 4, 6)]]
        for _ in range(8):
            symbolic, plain = functions[rng.integers(len(functions))]
            (left, left_value), (right, right_value) = (pool[at] for at in rng.integers(len(pool), size=2))
            if right_value:
                pool.append((symbolic(left, right), plain(left_value, right_value)))
        assert [evaluate(size, bindings) for size, _ in pool] == [value for _, value in pool]


def test_integers_are_checked_at_once_and_expressions_for_each_call():
    assume = Assumptions()
    with pytest.raises(SizeError, match="got 2 and 3"):
        assume.broadcast([(2,), (3,)])
    assert assume.broadcast([(a, 1), (b, 5), ()]) == (a, 5)
    assume.check({"a": 4, "b": 4})
    with pytest.raises(SizeError, match="got 4 and 1"):
        assume.check({"a": 4, "b": 1})
