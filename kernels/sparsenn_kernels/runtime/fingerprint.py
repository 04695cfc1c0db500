"""Digests of the source that a kernel is compiled from, so that an edit recompiles just what it can affect."""

import hashlib
import importlib.util
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

PACKAGE = Path(__file__).parent.parent
# Read at import, so that a digest describes the code that is running even if an upgrade follows.
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path.read_bytes()
    for path in PACKAGE.rglob("*.py")
}
# These only find and call a kernel's code. What shapes it is `machine_code`.
_LOADERS = {f"{__package__}.kernel", f"{__package__}.launch", f"{__package__}.code"}
_DIGEST_CHARACTERS = 12
_RELATIVE_IMPORT = re.compile(r"^ *from (\.[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def _imports_of(module: str) -> frozenset[str]:
    found = set()
    for origin, names in _RELATIVE_IMPORT.findall(SOURCES[module].decode()):
        origin = importlib.util.resolve_name(origin, module.rpartition(".")[0])
        found |= {origin, *[f"{origin}.{name}" for name in re.findall(r"\w+", names)]}
    return frozenset(found & SOURCES.keys())


def _of_modules(modules: Iterable[str]) -> str:
    text = b"\0".join(SOURCES[module] for module in sorted(modules))
    return hashlib.sha256(text).hexdigest()[:_DIGEST_CHARACTERS]


@cache
def _with_imports(module: str) -> str:
    """Return the digest of a module and of everything that it imports from this package."""
    if module not in SOURCES:  # a kernel from outside the package may use any of it
        return _of_modules(SOURCES)
    reached: set[str] = set()
    pending = {module, f"{__package__}.machine_code"}
    while pending:
        reached |= pending
        pending = {imported for name in pending for imported in _imports_of(name)} - reached - _LOADERS
    return _of_modules(reached)


def current_digests() -> set[str]:
    """Return every digest that `of_function` can report for these sources."""
    return {_of_modules(SOURCES), *map(_with_imports, SOURCES)}


class Fingerprint(NamedTuple):
    identity: tuple[Any, ...]  # where the function is defined, and what it closes over
    digests: list[str]  # of its module, and of the modules of the functions that it closes over


def of_function(function: Callable[..., Any]) -> Fingerprint:
    """Describe a function and what it closes over, since all the kernels from one factory have one name."""
    digests = set()

    def describe(value: Any) -> Any:
        if isinstance(value, FunctionType):
            digests.add(_with_imports(value.__module__))
            enclosed = [describe(cell.cell_contents) for cell in value.__closure__ or ()]
            return value.__module__, value.__qualname__, value.__code__.co_firstlineno, *enclosed
        if isinstance(value, dict):  # the choices of `by_type`
            value = tuple(value.items())
        return tuple(map(describe, value)) if isinstance(value, tuple) else repr(value)

    identity = describe(function)
    return Fingerprint(identity, sorted(digests))
