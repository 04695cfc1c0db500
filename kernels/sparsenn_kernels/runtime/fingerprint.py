"""Digests of the source that a kernel is compiled from, so that an edit recompiles just what it can affect."""

import hashlib
import importlib.util
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

PACKAGE = Path(__file__).parent.parent
# Read at import, so that a digest describes the code that is running even if an upgrade follows.
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path.read_bytes()
    for path in PACKAGE.rglob("*.py")
}
# These only find and call a kernel's code. What shapes it is `machine_code`.
_DECORATORS = {f"{__package__}.kernel", f"{__package__}.launch"}
_RELATIVE_IMPORT = re.compile(r"^ *from (\.[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def _imports_of(module: str) -> frozenset[str]:
    found = set()
    for origin, names in _RELATIVE_IMPORT.findall(SOURCES[module].decode()):
        origin = importlib.util.resolve_name(origin, module.rpartition(".")[0])
        found |= {origin, *[f"{origin}.{name}" for name in re.findall(r"\w+", names)]}
    return frozenset(found & SOURCES.keys())


def of_modules(modules: Iterable[str]) -> str:
    return hashlib.sha256(b"\0".join(SOURCES[module] for module in sorted(modules))).hexdigest()


@cache
def _with_imports(module: str) -> str:
    if module not in SOURCES:  # a kernel from outside the package may use any of it
        return of_modules(SOURCES)
    reached: set[str] = set()
    pending = {module, f"{__package__}.machine_code"}
    while pending:
        reached |= pending
        pending = {imported for name in pending for imported in _imports_of(name)} - reached - _DECORATORS
    return of_modules(reached)


def _of_value(value: Any) -> Any:
    if isinstance(value, FunctionType):
        return of_function(value)
    if isinstance(value, dict):  # the choices of `by_type`
        value = tuple(value.items())
    return tuple(map(_of_value, value)) if isinstance(value, tuple) else repr(value)


def of_function(function: Callable[..., Any]) -> tuple[Any, ...]:
    """It covers what the function closes over, since all the kernels from one factory have one name."""
    enclosed = [_of_value(cell.cell_contents) for cell in function.__closure__ or ()]
    place = (function.__module__, function.__qualname__, function.__code__.co_firstlineno)
    return place, _with_imports(function.__module__), *enclosed
