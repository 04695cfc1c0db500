"""Inspects the Python frames that Dynamo is about to capture."""

import os
import re
import sys
from collections.abc import Hashable, Iterator, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn

# Their branches on `is_compiling()` compute what the eager ones do. Other code may differ: PyTorch Geometric, for one,
# leaves out its hooks.
_TRUSTED_PACKAGES = ("torch", "transformers", "sparsenn")
_MAX_DEPTH = 4  # of containers within containers, which may also hold themselves


def leaves(value: Any, name: str = "", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """Yield what `value` holds in its sequences, mappings and attributes, each with the expression that reaches it."""
    if isinstance(value, Tensor | nn.Module | ModuleType) or callable(value) or depth == 0:
        yield name, value
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from leaves(item, f"{name}[{index}]", depth - 1)
    elif isinstance(value, Mapping):
        for key, item in list(value.items()):
            yield from leaves(item, f"{name}[{key!r}]", depth - 1)
    elif hasattr(value, "__dict__"):
        for key, item in list(vars(value).items()):
            yield from leaves(item, f"{name}.{key}", depth - 1)
    else:
        yield name, value


def dynamic_sources(frame_locals: Mapping[str, Any]) -> str:
    """Return the setting that makes a frame's input tensors symbolic in size from their first capture.

    An image's other axes than the batch stay static until they are seen to change. Most models only get one size, and
    capturing convolutions of symbolic size takes several times as long.
    """
    patterns = []
    for name, value in leaves(frame_locals, "L", _MAX_DEPTH + 1):
        if type(value) is Tensor:
            pattern = re.sub(r"\W", ".", name) + "$"  # the setting's own syntax uses commas and colons
            is_image = value.is_floating_point() and value.dim() >= 4
            patterns.append(f"{pattern}:0" if is_image else pattern)
    return ",".join(patterns)


def signature(frame_locals: Mapping[str, Any], *, exact: bool) -> tuple[Any, ...]:
    """Describe the kind of a frame's inputs. Only an exact signature tells sizes above 1 and integers apart."""
    parts = []
    for name in sorted(frame_locals):
        for _, value in leaves(frame_locals[name]):
            parts.append((name, type(value), _details(value, exact=exact)))
    return tuple(dict.fromkeys(parts))  # a list's length makes no difference


def _details(value: Any, *, exact: bool) -> Hashable:
    if isinstance(value, Tensor) and not value.is_nested:
        sizes = tuple(size if exact else min(size, 2) for size in value.shape)
        return value.dtype, value.layout, value.device, sizes
    if isinstance(value, bool) or (exact and isinstance(value, int | str)):
        return value
    return None


def is_trusted(filename: str) -> bool:
    """Return whether a source file is a library's that we know: PyTorch, ours, `transformers` or its `kernels`."""
    packages = [sys.modules[name] for name in _TRUSTED_PACKAGES if name in sys.modules]
    if hasattr(sys.modules.get("kernels"), "use_kernel_forward_from_hub"):  # a user's own package may have the name
        packages.append(sys.modules["kernels"])
    folders = [os.path.join(folder, "") for package in packages for folder in package.__path__]
    return filename.startswith(tuple(folders))
