"""Every forward op as a primitive of the `autograd` package, so that `autograd.grad` works through a whole model.

The functions have the names and the arguments of sparsenn's own. Sparse operands are constants.
"""

from typing import Any as _Any

try:
    from ._tools.primitives import differentiable as _differentiable
except ModuleNotFoundError as error:
    raise ImportError("sparsenn.autograd needs autograd; install sparsenn's autograd extra, or autograd") from error

from ._planning.spec import SPECS as _SPECS

__all__ = sorted(_SPECS)
globals().update({name: _differentiable(spec) for name, spec in _SPECS.items()})


def __getattr__(name: str) -> _Any:
    """Also tells type checkers that the names above exist."""
    raise AttributeError(f"sparsenn.autograd has the forward ops only, and no {name!r}")
