"""A frozen model's weight: a tensor that has values, but holds them only packed once a product has used it."""

import itertools
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._ops.frozen.phases import PhasedWeight
from ..._ops.frozen.weights import PackedWeight
from ..._storage.operands import FLOAT32
from ..._storage.sparse import Shape
from .._context import is_being_lowered, never_compiled
from .session import current

ADVICE = "freeze the changed model again, or use sparsenn.torch.accelerate"
_NO_MEMORY = "a frozen model's weight has no memory to share; use weight.clone()"
_NO_WRITES = f"a frozen model's weight can't be written to; {ADVICE}"
_SAME_VALUES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
_numbers = itertools.count()


class _Held:
    """The values, plain or packed."""

    def __init__(self, plain: Tensor) -> None:
        self.plain: Tensor | None = plain
        self.number, self.is_read_plain = next(_numbers), False
        self._shape, self._strides = plain.shape, plain.stride()
        self.packings: dict[Any, tuple[PackedWeight | PhasedWeight, int, bool]] = {}  # its first row; is it flipped

    def values(self) -> Tensor:
        """If PyTorch's calls within the model read it, it stays plain as well, or each call would unpack it."""
        if (plain := self.plain) is None:
            packed, first, is_flipped = next(iter(self.packings.values()))
            rows = torch.from_numpy(packed.rows(first + np.arange(self._shape[1 if is_flipped else 0])))
            plain = torch.empty_strided(self._shape, self._strides, dtype=rows.dtype, device="cpu")
            plain.copy_(rows.flatten(1).t() if is_flipped else rows.view(self._shape))
            if current.session is not None:
                self.plain, self.is_read_plain = plain, True
        return plain

    def embedded(self, indices: Tensor) -> Tensor | None:
        """For a table that is tied to a linear layer. None if the plain way must do."""
        packed, first, is_flipped = next(iter(self.packings.values()), (None, 0, False))
        if self.plain is not None or packed is None or is_flipped or indices.dtype not in (torch.int32, torch.int64):
            return None
        numbers = indices.numpy().reshape(-1)
        if len(self._shape) != 2 or not numbers.size or numbers.min() < 0 or numbers.max() >= self._shape[0]:
            return None
        return torch.from_numpy(packed.rows(first + numbers)).view(*indices.shape, -1).clone()


class FrozenWeight(Tensor):
    """Reading it, or a view of it, gives its values. Writing raises.

    Dynamo sees a tensor subclass by its `wrapped` tensor. For our own capture that is an empty stand-in.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _held: _Held | None
    _inner: Tensor

    @classmethod
    def _wrapping(cls, inner: Tensor, held: _Held | None, shape: Any, strides: Any) -> "FrozenWeight":
        weight = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=inner.dtype, device=inner.device)
        weight._inner, weight._held = inner, held
        # Otherwise code in C++ would be given a null pointer.
        torch._C._set_throw_on_mutable_data_ptr(weight)
        return weight

    @classmethod
    def of(cls, plain: Tensor) -> "FrozenWeight":
        return cls._wrapping(plain.new_empty(0), _Held(plain), plain.shape, plain.stride())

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
        # A graph is known not to write to a view, and expects a plain one.
        return (
            tree_map_only(Tensor, _View.of, result)
            if is_real and func.is_view and not current.is_in_a_graph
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
    """It is made anew on each call, and so is never packed."""


def _on_plain_weights(control_flow: Any, *args: Any) -> Any:
    return control_flow(*tree_map_only(FrozenWeight, FrozenWeight._plain, args))


for _flow in (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop):  # they don't ask `__torch_dispatch__`
    for _kind in (FrozenWeight, _View):
        _flow.py_impl(_kind)(partial(_on_plain_weights, _flow))


def packed_together(
    weights: Sequence[FrozenWeight], is_flipped: bool, groups: int, spreading: Shape = ()
) -> PackedWeight | PhasedWeight:
    """Packs them as one, stacked along their outputs, unless that has been done. Then it lets the plain values go.

    `spreading` is the stride of a transposed convolution.
    """
    members = [weight._held for weight in weights if weight._held is not None]
    key = (*[held.number for held in members], is_flipped, groups, spreading)
    if key not in members[0].packings:
        were_read = [held.is_read_plain for held in members]
        arrays = [held.values().numpy().T if is_flipped else held.values().numpy() for held in members]
        whole = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        packing = (whole, whole.shape if whole.ndim > 2 else (*whole.shape, 1), groups, FLOAT32, True)
        packed = PhasedWeight.of(*packing, spreading) if spreading else PackedWeight.of(*packing)
        firsts = itertools.accumulate(map(len, arrays), initial=0)
        for held, first, was_read in reversed(list(zip(members, firsts, were_read, strict=False))):
            held.packings[key], held.is_read_plain = (packed, first, is_flipped), was_read
            held.plain = held.plain if was_read else None
    return members[0].packings[key][0]
