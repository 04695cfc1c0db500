"""The calls as a pair of custom operators, which `torch.compile` can keep in its graph.

Eager calls don't use them: they cost tens of microseconds, and take no sparse tensors. An operator's
arguments can't be a dict, so a call's options travel as their `repr`.
"""

import ast
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .._ops.attention.heads import Layout
from .._ops.pool.geometry import Window
from . import _calls
from ._calls import ATTENTION, Call
from ._tensors import to_gradient


@lru_cache(maxsize=256)
def _decode(text: str) -> Call:
    return Call(*ast.literal_eval(text))


@torch.library.custom_op("sparsenn::forward", mutates_args=())
def _forward(text: str, tensors: list[Tensor]) -> list[Tensor]:
    return _calls.forward(_decode(text), tensors)


def _output_shape(call: Call, tensors: list[Tensor]) -> tuple[int, ...]:
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if call.op == ATTENTION:
        if shapes[0][:-2] == shapes[1][:-2] == shapes[2][:-2]:  # keeps dynamic sizes symbolic
            return (*shapes[0][:-1], shapes[2][-1])
        query, key, value = (tuple(map(int, shape)) for shape in shapes[:3])
        return Layout(query, key, value, call.options["enable_gqa"]).output_shape
    if call.op.startswith("max_pool"):
        window = Window(int(call.op[-2]), *[call.options[name] for name in Window._fields[1:]])
        return window.over(tuple(map(int, shapes[0]))).result_shape
    return (*shapes[0][:-1], shapes[1][0]) if call.op == "linear" else shapes[0]


@_forward.register_fake
def _forward_shapes(text: str, tensors: list[Tensor]) -> list[Tensor]:
    call = _decode(text)
    y = tensors[0].new_empty(_output_shape(call, tensors), dtype=call.output_type(tensors))
    if call.op == ATTENTION:
        return [y, y.new_empty(y.shape[:-1], dtype=torch.float64)]
    return [y, y.new_empty(y.shape, dtype=torch.int64)] if call.options.get("return_indices") else [y]


@torch.library.custom_op("sparsenn::backward", mutates_args=())
def _backward(
    text: str, dy: Tensor, names: str, saved: list[Tensor], wanted: list[bool], likes: list[Tensor]
) -> list[Tensor]:
    arrays = _calls.backward(_decode(text), dy, dict(zip(names.split(), saved, strict=True)), wanted)
    kept = [array for array, is_wanted in zip(arrays, wanted, strict=False) if is_wanted]
    return [
        to_gradient(array, like.shape, like.dtype, torch.strided).contiguous()
        for array, like in zip(kept, likes, strict=True)
    ]


@_backward.register_fake
def _backward_shapes(
    text: str, dy: Tensor, names: str, saved: list[Tensor], wanted: list[bool], likes: list[Tensor]
) -> list[Tensor]:
    return [like.new_empty(like.shape) for like in likes]


def _save(ctx: Any, inputs: tuple[str, list[Tensor]], output: list[Tensor]) -> None:
    ctx.text, tensors = inputs
    saved = _decode(ctx.text).to_save(tensors, output)
    ctx.names, ctx.wanted = " ".join(saved), [tensor.requires_grad for tensor in tensors]
    ctx.kinds = [(tensor.shape, tensor.dtype) for tensor in tensors if tensor.requires_grad]
    ctx.save_for_backward(*saved.values())


def _differentiate(ctx: Any, upstream: list[Tensor]) -> tuple[None, list[Tensor | None]]:
    likes = [upstream[0].new_empty((), dtype=dtype).expand(shape) for shape, dtype in ctx.kinds]
    gradients = iter(_backward(ctx.text, upstream[0], ctx.names, list(ctx.saved_tensors), ctx.wanted, likes))
    return None, [next(gradients) if is_wanted else None for is_wanted in ctx.wanted]


_forward.register_autograd(_differentiate, setup_context=_save)


def _literal(value: Any) -> Any:
    """Pins down a number that the compiler is treating as a variable."""
    if isinstance(value, tuple | list):
        return tuple([_literal(item) for item in value])
    return guard_scalar(value) if isinstance(value, int | float) else value


def run(call: Call, tensors: list[Tensor]) -> list[Tensor]:
    options = {name: _literal(value) for name, value in call.options.items()}
    outputs: list[Tensor] = _forward(repr((call.op, call.names, options)), tensors)
    return outputs
