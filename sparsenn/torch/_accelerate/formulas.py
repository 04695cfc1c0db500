"""Layers that Hugging Face's `transformers` spells out in many small calls, and that PyTorch has as one function.

A class's name only makes it a suspect. It is taken for the function once the two agree on a test input.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .forwards import NEARLY_LARGE_ENOUGH, Forward
from .rules import RULES
from .watch import Watch, why_not

Formula = Callable[[Any, Tensor], tuple[Any, tuple[Any, ...], dict[str, Any]]]  # a function and its arguments


def _gelu(module: Any, x: Tensor) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    return functional.gelu, (x,), {"approximate": "tanh"}


def _rms_norm(module: Any, x: Tensor) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    return functional.rms_norm, (x, x.shape[-1:], module.weight, module.variance_epsilon), {}


def suspected_formula(module: nn.Module) -> Formula | None:
    kind, state = type(module), [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    if not (getattr(kind.forward, "__module__", None) or "").startswith("transformers.") or list(module.children()):
        return None
    if not state and "GELU" in kind.__name__:
        return _gelu
    weight = module.get_parameter("weight") if state == ["weight"] and list(module.parameters()) else None
    is_scaled_by_a_row = weight is not None and weight.dim() == 1 and len(weight) > 1
    return _rms_norm if is_scaled_by_a_row and hasattr(module, "variance_epsilon") else None


def _test_input(width: int) -> Tensor:
    """Rows on scales from where `eps` decides to where a function might be clipped, and not centred on 0."""
    row = torch.linspace(-3, 4, width, dtype=torch.float32, device="cpu")
    return torch.stack([row * scale for scale in (1e-4, 1e-2, 0.3, 1, 100)])


class FormulaForward(Forward):
    __slots__ = ("_agrees", "_formula")

    def __init__(self, module: nn.Module, formula: Formula) -> None:
        super().__init__(module)
        self._formula = formula
        self._agrees: bool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self._formula)

    def _watched(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: int | None, is_worth_it: bool | None) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        if type(x) is not Tensor or x.dtype is not torch.float32 or x.is_nested or x.dim() == 0:
            return super()._watched(args, kwargs, key, is_worth_it)
        function, arguments, options = self._formula(self.module, x)
        size = RULES[function].size(*arguments, **options)
        if size < NEARLY_LARGE_ENOUGH or self._agrees is False:
            return super()._watched(args, kwargs, key, is_worth_it)
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        if size < 1 or why_not(tensors) or not self._is_formula(self._formula, x.shape[-1]):
            return self._stock(args, kwargs)
        with Watch(sys._getframe(), may_take=True):
            return function(*arguments, **options)

    def _is_formula(self, formula: Formula, width: int) -> bool:
        if self._agrees is None:
            with torch.no_grad():
                function, arguments, options = formula(self.module, x := _test_input(width))
                try:
                    expected, found = function(*arguments, **options), self._stock((x.clone(),), {})
                except (RuntimeError, ValueError, IndexError):  # it wants another shape than the test input's
                    expected = found = None
            self._agrees = type(found) is Tensor and found.shape == x.shape and found.dtype is x.dtype
            self._agrees = self._agrees and torch.allclose(found, expected, rtol=1e-5, atol=1e-6)
        return self._agrees
