"""Sparse tensors in a frozen model. Dynamo captures no code that holds one, so a mode takes their products."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _context
from .._accelerate import sparse
from .._accelerate.verdicts import attempt
from .._accelerate.watch import whole_keywords
from .session import current
from .weights import FrozenWeight

_by_inputs: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()  # weights in Fortran order, by what holds them


def is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout != torch.strided and not value.is_nested


def holds_sparse_tensor(module: nn.Module) -> bool:
    """Return whether a module, and not only one of its children, has a sparse parameter, buffer or attribute."""
    return any(map(is_sparse, (*module._parameters.values(), *module._buffers.values(), *vars(module).values())))


def _plain(tensor: Any) -> Any:
    return tensor._plain() if isinstance(tensor, FrozenWeight) else tensor


def _wide_weight(weight: FrozenWeight) -> Tensor:
    """Return a linear layer's weight with each input's column contiguous, as a sparse input reads it."""
    if (ordered := _by_inputs.get(weight._held)) is None:
        ordered = _by_inputs[weight._held] = weight._plain().t().contiguous().t()
    return ordered


def _take(function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    product = sparse.read_product(function, args, kwargs)
    right = product.right
    if type(right) is FrozenWeight and not product.is_flipped and right.dim() == 2:
        right = _wide_weight(right)
    product = product._replace(x=_plain(product.x), right=_plain(right), bias=_plain(product.bias))
    sparse.require_takeable(product)
    y = sparse.multiply(product)
    current.has_run_a_step = True
    return y


class SparseProducts(TorchFunctionMode):
    """Takes each product that has a sparse operand, and passes every other call on."""

    @_context.never_compiled_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_ours = func in sparse.FUNCTIONS and sparse.has_sparse_operand(args, kwargs) and not _context.is_recorded()
        result = attempt("linear", _take, func, args, kwargs) if is_ours else None
        return func(*args, **whole_keywords(func, args, kwargs)) if result is None else result


@contextmanager
def sparse_products_set_aside() -> Iterator[None]:
    """Turn the mode off, if it is on, for a part that decides for itself."""
    if not _context.function_modes() or type(_context.top_function_mode()) is not SparseProducts:
        yield
        return
    mode = _context.pop_function_mode()
    try:
        yield
    finally:
        _context.push_function_mode(mode)
