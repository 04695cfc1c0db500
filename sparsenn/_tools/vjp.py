"""A forward op together with its backward."""

from collections.abc import Callable
from typing import Any

from .._planning.calls import bind, keeping
from .._planning.spec import SPECS


def vjp(op: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, Callable[..., Any]]:
    """Run a forward op, and return `(y, backward)`.

    `backward(dy, **keywords)` returns what the op's backward does, with the seed, `lse` and the rest carried
    over. The inputs and `y` are not copied, so don't change them in between.

    >>> import numpy as np, sparsenn
    >>> y, backward = sparsenn.vjp(sparsenn.dropout, np.ones(1000), 0.5)
    >>> np.array_equal(backward(np.ones(1000)), y)
    True
    """
    arguments = bind("vjp", op, args, kwargs)
    spec = SPECS.get(op.__name__)
    if spec is None:
        raise TypeError(f"vjp: op must be a forward op, got {op.__name__}; there are no second derivatives")
    y, kept = keeping(spec, arguments)

    def backward(dy: Any, **keywords: Any) -> Any:
        return spec.backward(dy, **(kept | keywords if keywords else kept))

    return y, backward
