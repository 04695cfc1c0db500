"""A forward op together with its backward."""

from collections.abc import Callable
from typing import Any

from .._arguments import flag
from .._public import OPS
from .calls import bind, parameters_of


def _keep_output(op: Callable[..., Any], arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    y = op(**arguments)
    return y, {"y": y}


def _keep_lse(op: Callable[..., Any], arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    is_asked = flag(f"{op.__name__}: return_lse", arguments.get("return_lse", False))
    output, lse = op(**arguments | {"return_lse": True})
    return (output, lse) if is_asked else output, {"output": output, "lse": lse}


# Any other op needs only its own arguments. Pooling searches its windows again: that costs no more than
# finding indices in the forward pass would, and saves storing and checking them.
_KEEPERS = {
    "softmax": _keep_output,
    "sparse_softmax": _keep_output,
    "scaled_dot_product_attention": _keep_lse,
}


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
    gradient = OPS.get(f"{op.__name__.removeprefix('sparse_')}_backward")
    if gradient is None:
        raise TypeError(f"vjp: op must be a forward op, got {op.__name__}; there are no second derivatives")
    keeper = _KEEPERS.get(op.__name__)
    y, kept = keeper(op, arguments) if keeper else (op(**arguments), {})
    accepted = parameters_of(gradient)
    kept |= {name: value for name, value in arguments.items() if name in accepted and name not in ("out", "out_format")}

    def backward(dy: Any, **keywords: Any) -> Any:
        return gradient(dy, **kept | keywords)

    return y, backward
