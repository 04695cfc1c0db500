"""Layers that Hugging Face's `transformers` spells out in many small calls, and that PyTorch has as one function.

A class is known by the text of its own `forward`, which that library repeats under some 170 names. So a subclass, a
patch, and a release that changes the formula are all unknown, and run their own code.
"""

import ast
import hashlib
import inspect
import math
import sys
import textwrap
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from .._context import is_plain, is_unchanged
from .forwards import NEARLY_LARGE_ENOUGH, Forward
from .rules import GELU, RMS_NORM
from .verdicts import Rule
from .watch import Watch

Spelling = tuple[Rule, tuple[Any, ...], dict[str, Any]]  # a function's rule, and its arguments
Formula = Callable[[Any, Tensor], Spelling | None]  # None if the module's state makes it something else
_GELU_SCALE = math.sqrt(2 / math.pi)


def _gelu(module: Any, x: Tensor) -> Spelling | None:
    scale = getattr(module, "precomputed_constant", _GELU_SCALE)
    is_usual = type(scale) is float and scale == _GELU_SCALE
    return (GELU, (x,), {"approximate": "tanh"}) if is_usual else None


def _rms_norm(module: Any, x: Tensor) -> Spelling | None:
    weight, eps = module.weight, module.variance_epsilon
    is_usual = is_plain(weight) and weight.shape == x.shape[-1:] and type(eps) is float
    return (RMS_NORM, (x, x.shape[-1:], weight, eps), {}) if is_usual else None


# By `_digest`, with one class that has each. They are these functions in float32.
_KNOWN: dict[str, Formula] = {
    "240ee949f6d3f712": _gelu,  # NewGELUActivation
    "4f67f044f1a02e69": _gelu,  # FastGELUActivation
    "50fec35fbe3f520f": _gelu,  # AccurateGELUActivation
    "50b8139e32eaccc8": _rms_norm,  # LlamaRMSNorm
    "192b385f090ad22f": _rms_norm,  # AfmoeRMSNorm
    "a5f926e7d9814d78": _rms_norm,  # HeliumRMSNorm
    "7d0aec0d02d7f6bf": _rms_norm,  # T5LayerNorm
}


@cache
def _digest(code: CodeType) -> str:
    """Of a function's statements, whatever their comments and layout."""
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return ""
    if not isinstance(function, ast.FunctionDef):
        return ""
    statements = function.body[1:] if ast.get_docstring(function) else function.body
    return hashlib.sha256("\n".join(map(ast.unparse, statements)).encode()).hexdigest()[:16]


def known_formula(kind: type[nn.Module]) -> Formula | None:
    if not (kind.__module__.startswith("transformers.") and is_unchanged(kind)):
        return None
    code = kind.forward.__code__
    return _KNOWN.get(_digest(code)) if code.co_argcount == 2 else None


class FormulaForward(Forward):
    __slots__ = ("_formula",)

    def __init__(self, module: nn.Module, formula: Formula) -> None:
        super().__init__(module)
        self._formula = formula

    def _arguments(self) -> tuple[Any, ...]:
        return self.module, self._formula

    def _watched(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: int | None) -> Any:
        module, x, surroundings = self.module, args[0] if len(args) == 1 and not kwargs else None, self._surroundings()
        is_known = not surroundings.obstacle and known_formula(type(module)) is self._formula
        if not (is_known and is_plain(x) and x.dtype is torch.float32 and x.dim() > 0):
            return super()._watched(args, kwargs, key)
        if (spelling := self._formula(module, x)) is None:
            return super()._watched(args, kwargs, key)
        watch = Watch(sys._getframe(), surroundings, may_take=True)
        result = watch.attempt(*spelling)
        self._is_worth_watching[key] = watch.largest_call >= NEARLY_LARGE_ENOUGH
        return self.__wrapped__(x) if result is None else result
