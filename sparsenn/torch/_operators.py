"""The calls as a pair of custom operators, which compilers and tracers can keep in their graphs.

Eager calls don't use them: they cost tens of microseconds, and take no sparse tensors. An operator's arguments
can't be a dict, so a call travels as its `repr`. Its integers travel beside that, so that they may be symbolic.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from . import _calls, _context
from ._calls import Call, Like
from ._tensors import Storage

_INTEGER = "<integer>"  # stands for the next of the integers
_parse = lru_cache(maxsize=256)(ast.literal_eval)


def encode(call: Call) -> str:
    return repr(tuple(call))


def _filled(value: Any, integers: Iterator[int]) -> Any:
    """Put the integers back into an option: the inverse of `_literal`."""
    if isinstance(value, tuple):
        return tuple(_filled(item, integers) for item in value)
    return next(integers) if value == _INTEGER else value


def _decode(text: str, integers: Sequence[int] | None) -> Call:
    call = Call(*_parse(text))
    unused = iter(integers or ())
    return call._replace(options={name: _filled(value, unused) for name, value in call.options.items()})


def _new_like(tensor: Tensor, shape: Sequence[int], dtype: torch.dtype, order: _calls.Order | None) -> Tensor:
    """Return an empty tensor, laid out as the op's result is. `shape` has the axes in the op's order."""
    empty = tensor.new_empty(shape, dtype=dtype)
    return empty if order is None else empty.permute(_calls.inverse(order))


def _with_exact_strides(tensor: Tensor, order: _calls.Order | None) -> Tensor:
    """Return the tensor with the strides that the shape functions promise, for which a graph is compiled."""
    if order is None:
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute(_calls.inverse(order)).detach()


@torch.library.custom_op("sparsenn::forward", mutates_args=())
def _forward(text: str, tensors: list[Tensor], integers: list[int] | None = None) -> list[Tensor]:
    call = _decode(text, integers)
    if _context.is_in_forward_mode():  # PyTorch would drop the tangents without a word
        raise RuntimeError(f"sparsenn.torch.{call.op} has no forward-mode derivative in a graph; call it eagerly")
    return _calls.forward(call, tensors, for_backward=True)


@_forward.register_fake
def _forward_shapes(text: str, tensors: list[Tensor], integers: list[int] | None = None) -> list[Tensor]:
    call = _decode(text, integers)
    arguments = _calls.defaults_of(call.spec.forward) | call.options | dict(zip(call.names, tensors, strict=True))
    if call.order is not None:
        arguments[call.names[0]] = tensors[0].permute(call.order)
    shape = call.spec.shape(arguments)
    extra = call.spec.extra
    outputs = [_new_like(tensors[0], shape, call.output_type(tensors), call.order)]
    if extra and call.returns_extra(for_backward=True):
        dtype = getattr(torch, np.dtype(extra.dtype).name)
        outputs.append(_new_like(tensors[0], extra.shape(shape), dtype, call.order))
    return outputs


def _orders(call: Call, wanted: Sequence[bool]) -> list[_calls.Order | None]:
    """Return the order of each wanted gradient's axes. Only the first tensor's can have one."""
    return [None if at else call.order for at, is_wanted in enumerate(wanted) if is_wanted]


@torch.library.custom_op("sparsenn::backward", mutates_args=())
def _backward(
    text: str, integers: list[int], dy: Tensor, names: str, saved: list[Tensor], likes: list[Tensor], wanted: list[bool]
) -> list[Tensor]:
    """Run the backward op. `names` are those of `saved`. `likes` have the inputs' shapes and types, and no memory."""
    call = _decode(text, integers)
    kept = dict(zip(names.split(), saved, strict=True))
    inputs = [Like(tuple(like.shape), Storage(like.dtype)) for like in likes]
    gradients = _calls.backward(call, dy, kept, inputs, wanted)
    return [_with_exact_strides(*pair) for pair in zip(gradients, _orders(call, wanted), strict=True)]


@_backward.register_fake
def _backward_shapes(
    text: str, integers: list[int], dy: Tensor, names: str, saved: list[Tensor], likes: list[Tensor], wanted: list[bool]
) -> list[Tensor]:
    inputs = [like for like, is_wanted in zip(likes, wanted, strict=True) if is_wanted]
    return [
        _new_like(like, like.shape if order is None else like.permute(order).shape, like.dtype, order)
        for like, order in zip(inputs, _orders(_decode(text, integers), wanted), strict=True)
    ]


def backward(
    text: str,
    integers: list[int],
    dy: Tensor,
    saved: Mapping[str, Tensor],
    likes: Sequence[Like],
    wanted: Sequence[bool],
) -> list[Tensor]:
    """Run the backward operator of the call that `text` and `integers` encode."""
    hollow = [dy.new_zeros((), dtype=like.storage.dtype).expand(like.shape) for like in likes]
    gradients: list[Tensor] = _backward(text, integers, dy, " ".join(saved), list(saved.values()), hollow, list(wanted))
    return gradients


def _save(ctx: Any, inputs: tuple[str, list[Tensor], list[int] | None], output: list[Tensor]) -> None:
    ctx.text, tensors, ctx.integers = inputs
    ctx.wanted = [tensor.requires_grad for tensor in tensors]
    ctx.likes = [Like(tuple(tensor.shape), Storage(tensor.dtype)) for tensor in tensors]
    saved = _calls.to_save(_decode(ctx.text, ctx.integers), tensors, output, ctx.wanted)
    ctx.names = tuple(saved)
    ctx.save_for_backward(*saved.values())


def _differentiate(ctx: Any, upstream: list[Tensor]) -> tuple[Any, ...]:
    saved = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    gradients = iter(backward(ctx.text, list(ctx.integers or ()), upstream[0], saved, ctx.likes, ctx.wanted))
    found = (None, [next(gradients) if is_wanted else None for is_wanted in ctx.wanted])
    return (*found, None) if ctx.integers else found


_forward.register_autograd(_differentiate, setup_context=_save)


def _literal(value: Any, integers: list[int]) -> Any:
    """Return an option with its integers moved to the list, and any other symbolic number made constant."""
    if isinstance(value, (tuple, list)):
        return tuple([_literal(item, integers) for item in value])
    if isinstance(value, (np.ndarray, np.generic, Tensor)):
        tensor = torch.as_tensor(value)
        return _literal(list(tensor) if tensor.dim() else tensor.item(), integers)
    if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
        integers.append(value)  # type: ignore[arg-type]
        return _INTEGER
    return guard_scalar(value) if isinstance(value, (bool, float, torch.SymFloat, torch.SymBool)) else value


def run(call: Call, tensors: list[Tensor]) -> list[Tensor]:
    """Run a call as the forward operator."""
    names = list(call.names)
    tensors = list(tensors)
    options = {}
    integers: list[int] = []
    for name, value in call.options.items():
        # The compiler holds a NumPy scalar as a tensor, whose value it may not know. No shape depends on a float.
        if isinstance(value, (np.ndarray, np.generic, Tensor)) and torch.as_tensor(value).is_floating_point():
            names.append(name)
            tensors.append(torch.as_tensor(value).detach())
        elif name == "seed" and isinstance(value, int) and value >= 2**63:  # too large for an operator's integers
            options[name] = guard_scalar(value)
        else:
            options[name] = _literal(value, integers)
    text = repr((call.op, tuple(names), options, call.order, call.backward_options))
    outputs: list[Tensor] = _forward(text, tensors, integers or None)
    return outputs
