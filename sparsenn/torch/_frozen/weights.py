"""A frozen model's weight: a tensor that has values, but holds them only packed once a product has used it."""

import sys
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._context import is_being_lowered, never_compiled
from .held import Held
from .session import current

ADVICE = "freeze the changed model again, or use sparsenn.torch.accelerate"
_NO_MEMORY = "a frozen model's weight has no memory to share; use weight.clone()"
_NO_WRITES = f"a frozen model's weight can't be written to; {ADVICE}"
_SAME_VALUES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


class FrozenWeight(Tensor):
    """A tensor whose values can be read, also through views, and that refuses writes.

    It has one of three forms. A model's own weight has `_held`. A view wraps a plain tensor, `_inner`. And Dynamo
    traces one whose `_inner` is an empty stand-in, since it sees a subclass only by its `wrapped` tensor.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _held: Held | None
    _inner: Tensor

    @classmethod
    def _wrapping(cls, inner: Tensor, held: Held | None, shape: Any, strides: Any) -> "FrozenWeight":
        weight = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=inner.dtype, device=inner.device)
        weight._inner, weight._held = inner, held
        # Otherwise code in C++ would be given a null pointer.
        torch._C._set_throw_on_mutable_data_ptr(weight)
        return weight

    @classmethod
    def of(cls, plain: Tensor, *, keeps_float32: bool = False) -> "FrozenWeight":
        held = Held(plain, keeps_float32=keeps_float32)
        return cls._wrapping(plain.new_empty(0), held, plain.shape, plain.stride())

    @property
    def wrapped(self) -> Tensor:
        return self._inner if self._held is None or current.is_captured else self._held.values()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["wrapped"], None

    @classmethod
    def __tensor_unflatten__(
        cls, tensors: dict[str, Tensor], context: None, shape: Any, strides: Any
    ) -> "FrozenWeight":
        return cls._wrapping(tensors["wrapped"], None, shape, strides)

    def _plain(self) -> Tensor:
        if self._held is not None:
            return self._held.values()
        if self._inner.shape == self.shape:
            return self._inner
        if is_being_lowered():
            raise RuntimeError("a frozen model's weights can't be compiled again within it")
        return self._inner.new_empty_strided(self.shape, self.stride())

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0] if args else None, kwargs or {}
        for at, parameter in enumerate(func._schema.arguments):
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                written = tree_leaves(args[at] if at < len(args) else kwargs.get(parameter.name))
                if any(isinstance(value, FrozenWeight) for value in written):
                    raise ValueError(_NO_WRITES)
        if func in _SAME_VALUES:
            return type(first)._wrapping(first._inner.detach(), first._held, first.shape, first.stride())  # type: ignore[union-attr]
        is_real = isinstance(first, FrozenWeight) and first._held is not None
        if is_real and func is torch.ops.aten.embedding.default and (rows := first._held.embedded(args[1])) is not None:  # type: ignore[union-attr]
            return rows
        args, kwargs = tree_map_only(FrozenWeight, FrozenWeight._plain, (args, kwargs))
        result = func(*args, **kwargs)
        # Views must refuse writes too, except within a graph that is known to make none.
        return (
            tree_map_only(Tensor, _View.of, result)
            if is_real and func.is_view and not current.views_may_be_plain
            else result
        )

    @never_compiled
    def _copy(self) -> Tensor:
        return self._plain().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return torch.nn.Parameter(self._copy(), False) if isinstance(self, torch.nn.Parameter) else self._copy()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"frozen {self._plain()!r}"

    def numpy(self, *, force: bool = False) -> Any:
        array = self._copy().numpy()
        array.flags.writeable = False
        return array

    def share_memory_(self) -> "FrozenWeight":
        """Do nothing: it never changes, so a forked process shares it already, and any other gets a copy."""
        return self

    def tolist(self) -> Any:
        return self._copy().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError(_NO_MEMORY)

    def _refuse_memory(self) -> NoReturn:
        raise ValueError(_NO_MEMORY)

    data_ptr = const_data_ptr = storage = _refuse_memory

    def untyped_storage(self) -> torch.UntypedStorage:
        """Refuse, since using a storage with no memory crashes. PyTorch's tracers get it: they only read its size."""
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if self._held is not None and not caller.startswith("torch."):
            self._refuse_memory()
        return super().untyped_storage()

    def _refuse_write(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(_NO_WRITES)

    apply_ = map_ = map2_ = _refuse_write  # these don't go through `__torch_dispatch__`

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise ValueError(f"a frozen model's weight can't be replaced; {ADVICE}")
        super().__setattr__(name, value)


class _View(FrozenWeight):
    """A view of a frozen weight. It is made anew on each call, and so is never packed."""


def _on_plain_weights(control_flow: Any, *args: Any) -> Any:
    return control_flow(*tree_map_only(FrozenWeight, FrozenWeight._plain, args))


for _flow in (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop):  # they don't ask `__torch_dispatch__`
    for _kind in (FrozenWeight, _View):
        _flow.py_impl(_kind)(partial(_on_plain_weights, _flow))
