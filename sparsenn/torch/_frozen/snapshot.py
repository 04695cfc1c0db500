"""Copies a model so that nothing in the copy leads back to the original.

`copy.deepcopy` alone doesn't. It shares functions, whose closures, defaults and globals may name the original's
modules, and it lets a module decide for itself what is copied.
"""

import builtins
import copy
import dis
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)
Memo = dict[int, Any]  # as `deepcopy` takes it: the copy of each object, by the object's id
Attributes = Callable[[nn.Module], dict[str, Any] | None]

_COPY_METHODS = ("__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__")
_COMPILED_CALL = "_compiled_call_impl"  # which `Module` leaves out of its copies too
_CALLABLES = (FunctionType, MethodType, BuiltinMethodType, weakref.ref)  # `deepcopy` doesn't look into these
_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, type, ModuleType)
_NEVER_OWNED = (*_IMMUTABLE, *_CALLABLES, tuple, frozenset)


def _global_names(code: CodeType, *operations: str) -> set[str]:
    names = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname in operations}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _global_names(constant, *operations)
    return names


def _tensors_and_modules_in_globals(function: FunctionType) -> dict[str, Any]:
    """Return those that the function reads."""
    found = {}
    for name in _global_names(function.__code__, "LOAD_GLOBAL"):
        if isinstance(value := function.__globals__.get(name), Tensor | nn.Module):
            found[name] = value
    return found


def _cell_contents(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # its variable has no value yet
        return []


def _items(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | set | frozenset | deque):
        return list(value)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    return []


def _references(value: Any) -> list[Any]:
    """Return the objects that a function, a method or a container names."""
    if isinstance(value, FunctionType):
        captured = [item for cell in value.__closure__ or () for item in _cell_contents(cell)]
        defaults = [value.__defaults__, value.__kwdefaults__]
        return [*captured, *defaults, *_tensors_and_modules_in_globals(value).values(), *vars(value).values()]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, weakref.ref):
        return [value()]
    return _items(value)


def _reachable(start: Any, neighbours: Callable[[Any], list[Any]]) -> Iterator[Any]:
    seen = {id(start)}
    pending = [start]
    while pending:
        value = pending.pop()
        yield value
        for neighbour in neighbours(value):
            if id(neighbour) not in seen:
                seen.add(id(neighbour))
                pending.append(neighbour)


def _needs_its_own_copier(module: nn.Module) -> bool:
    """Return whether PyTorch copies a module in a special way, as it does scripted, quantised and recurrent ones."""
    for kind in type(module).__mro__:
        is_pytorchs = kind is not nn.Module and kind.__module__.startswith("torch.")
        if vars(kind).get("__slots__") or (is_pytorchs and any(name in vars(kind) for name in _COPY_METHODS)):
            return True
    return False


class _Globals(dict[str, Any]):
    """A function's globals, with some of them replaced."""

    def __init__(self, others: dict[str, Any]) -> None:
        super().__init__(__builtins__=others.get("__builtins__", builtins))
        self._others = others

    def __missing__(self, name: str) -> Any:
        return self._others[name]


class _Copier:
    """Makes one copy. The memo first gets an empty twin of each module and function, so that cycles close."""

    def __init__(self, model: nn.Module, memo: Memo, attributes_of: Attributes) -> None:
        self._memo = memo
        self._attributes_of = attributes_of
        self._cells: dict[int, CellType] = {}  # the twins of closures' cells, which functions may share
        self._unfilled: list[FunctionType] = []
        self._objects = list(_reachable(model, self._contents))
        self._owned = {id(value) for value in self._objects if not isinstance(value, _NEVER_OWNED)}

    def copy(self, model: Model) -> Model:
        modules = [value for value in self._objects if isinstance(value, nn.Module) and self._attributes(value)]
        for module in modules:
            self._memo[id(module)] = object.__new__(type(module))
        for value in self._objects:
            if isinstance(value, Tensor) and value.grad_fn is not None:  # which `deepcopy` refuses
                self._memo.setdefault(id(value), value.detach().clone())
        for kind in _CALLABLES:
            for value in self._objects:
                if isinstance(value, kind) and self._leads_to_the_model(value):
                    self._memo[id(value)] = self._rebound(value)
        while self._unfilled:
            self._fill(self._unfilled.pop())
        for module in modules:
            copies = {name: self._copy_attribute(value) for name, value in self._attributes(module).items()}
            twin: nn.Module = self._memo[id(module)]
            vars(twin).update(copies)
        return copy.deepcopy(model, self._memo)

    def _attributes(self, module: nn.Module) -> dict[str, Any]:
        """Return the attributes to copy one by one, or none if the module copies itself."""
        attributes = self._attributes_of(module)
        if attributes is None:
            attributes = {} if _needs_its_own_copier(module) else dict(vars(module))
        attributes.pop(_COMPILED_CALL, None)
        return attributes

    def _contents(self, value: Any) -> list[Any]:
        """Return the objects that the copy goes on to from `value`."""
        if isinstance(value, MethodType):
            return [value.__self__]
        if isinstance(value, (*_IMMUTABLE, *_CALLABLES, Tensor)):
            return []
        if isinstance(value, nn.Module):
            attributes = self._attributes(value) or vars(value)
            return [item for name, item in attributes.items() if name != _COMPILED_CALL]
        return [*getattr(value, "__dict__", {}).values(), *_items(value)]

    def _copy_attribute(self, value: Any) -> Any:
        """Copy a module's attribute. One that can't be copied, such as a lock, is shared unless it holds tensors."""
        known = len(self._memo)
        try:
            return copy.deepcopy(value, self._memo)
        except TypeError:
            if any(isinstance(item, Tensor | nn.Module) for item in _reachable(value, self._contents)):
                raise
            while len(self._memo) > known:  # forget the half-made copies
                self._memo.popitem()
            return value

    def _leads_to_the_model(self, value: Any) -> bool:
        return any(id(item) in self._owned for item in _reachable(value, _references))

    def _rebound(self, value: Any) -> Any:
        """Return what stands for `value` in the copy. Anything outside the model, such as a list of logs, is shared."""
        if id(value) in self._memo or id(value) in self._owned:
            return copy.deepcopy(value, self._memo)
        if not self._leads_to_the_model(value):
            return value
        if isinstance(value, FunctionType):
            return self._empty_twin(value)
        if isinstance(value, MethodType):
            return MethodType(self._rebound(value.__func__), self._rebound(value.__self__))
        if isinstance(value, BuiltinMethodType):
            return getattr(self._rebound(value.__self__), value.__name__)
        if isinstance(value, weakref.ref):
            return weakref.ref(self._rebound(value()))
        for item in _items(value):  # of a container, which `deepcopy` then rebuilds around them
            self._memo[id(item)] = self._rebound(item)
        return copy.deepcopy(value, self._memo)

    def _empty_twin(self, function: FunctionType) -> FunctionType:
        cells = []
        for cell in function.__closure__ or ():
            is_replaced = any(map(self._leads_to_the_model, _cell_contents(cell)))
            cells.append(self._cells.setdefault(id(cell), CellType()) if is_replaced else cell)
        names = function.__globals__
        if self._owned_globals(function):
            if _global_names(function.__code__, "STORE_GLOBAL", "DELETE_GLOBAL"):
                raise ValueError(
                    f"freeze: {function.__qualname__} reaches the model through a global, and assigns to a global, "
                    "so it can't be copied; have it use its module argument instead"
                )
            names = _Globals(names)
        twin = FunctionType(function.__code__, names, function.__name__, closure=tuple(cells))
        self._memo[id(function)] = twin
        self._unfilled.append(function)
        return twin

    def _owned_globals(self, function: FunctionType) -> dict[str, Any]:
        candidates = _tensors_and_modules_in_globals(function)
        return {name: value for name, value in candidates.items() if id(value) in self._owned}

    def _fill(self, function: FunctionType) -> None:
        twin = self._memo[id(function)]
        for cell in function.__closure__ or ():
            if id(cell) in self._cells:
                self._cells[id(cell)].cell_contents = self._rebound(cell.cell_contents)
        for name, value in self._owned_globals(function).items():
            twin.__globals__[name] = self._rebound(value)
        for name in ("__defaults__", "__kwdefaults__", "__module__", "__qualname__", "__doc__", "__annotations__"):
            setattr(twin, name, self._rebound(getattr(function, name)))
        for name, value in vars(function).items():
            setattr(twin, name, self._rebound(value))


def snapshot(model: Model, replacements: Memo, attributes_of: Attributes = lambda module: None) -> Model:
    """Return a deep copy of `model`, with the objects whose ids are in `replacements` replaced.

    `attributes_of` may give the attributes that a module's copy is to have in place of its own.
    """
    return _Copier(model, dict(replacements), attributes_of).copy(model)
