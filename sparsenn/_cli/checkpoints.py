"""Reads a tensor from a file of PyTorch's or of safetensors', through that library, which runs no code from it."""

import importlib
import importlib.util
import math
import pickle
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from .._runtime.memory import require_memory
from .console import UsageError

Choose = Callable[[Collection[str]], str]  # picks one of a file's names


def _library(name: str, path: Path) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UsageError(f"--input {path} needs {name}; install sparsenn's {name} extra, or {name} itself") from None


def _named(value: Any, kind: type, names: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each `kind` within nested containers, under a name such as "model.0.weight"."""
    if isinstance(value, kind):
        yield ".".join(names), value
    elif isinstance(value, Mapping | list | tuple):
        for name, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named(each, kind, (*names, str(name)))


def _values(tensor: Any, torch: Any) -> Any:
    require_memory(f"a tensor of shape {tuple(tensor.shape)}", 4 * tensor.numel())  # strides of 0 hide the size
    if tensor.is_quantized:
        return tensor.dequantize().numpy()
    is_narrow_float = tensor.is_floating_point() and tensor.dtype != torch.float64
    return (tensor.float() if is_narrow_float else tensor).contiguous().numpy(force=True)


def _as_array(tensor: Any, torch: Any, path: Path) -> Any:
    tensor = tensor.detach()
    if tensor.is_meta or tensor.is_nested:
        cause = "a meta tensor, which has no values" if tensor.is_meta else "a nested tensor, which has no one shape"
        raise UsageError(f"--input {path} holds {cause}")
    entries = None if tensor.layout == torch.strided else tensor.to_sparse_coo()
    try:
        values = _values(tensor if entries is None else entries._values(), torch)
    except (TypeError, NotImplementedError):
        raise UsageError(f"--input {path} holds {tensor.dtype}, which can't be converted; save it as float32") from None
    if entries is None:
        return values
    # Each entry may be a dense block: `values` is (entries, *block).
    block = values.shape[1:]
    outer = np.repeat(entries._indices().numpy(), math.prod(block), axis=1)
    inner = np.tile(np.indices(block).reshape(len(block), math.prod(block)), len(values))
    return scipy.sparse.coo_array((values.ravel(), (*outer, *inner)), tuple(tensor.shape))


def read_torch(path: Path, choose: Choose) -> Any:
    torch = _library("torch", path)
    # The warnings are of sparse layouts in beta, and of old storage types.
    with (
        path.open("rb") as file,
        warnings.catch_warnings(action="ignore"),
        torch.sparse.check_sparse_tensor_invariants(),
    ):
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise UsageError(
                f"--input {path} holds pickled objects besides tensors, which are never loaded; "
                "save a tensor or a model's state_dict(), with torch.save's default protocol"
            ) from None
        tensors = list(_named(saved, torch.Tensor))
        name = choose([name for name, _ in tensors])
        return _as_array(dict(tensors)[name], torch, path)


def read_safetensors(path: Path, choose: Choose) -> Any:
    safetensors = _library("safetensors", path)
    with safetensors.safe_open(path, "numpy") as file:
        name = choose(file.keys())
        dtype = file.get_slice(name).get_dtype()
        if dtype in ("F16", "F32", "F64", "BOOL") or dtype.startswith(("I", "U")):
            return file.get_tensor(name)
    if dtype == "BF16" and importlib.util.find_spec("torch") is None:  # this way reads the whole file
        stored = dict(safetensors.deserialize(path.read_bytes()))[name]
        high_halves = np.frombuffer(stored["data"], "<u2").reshape(stored["shape"])
        return (high_halves.astype(np.uint32) << 16).view(np.float32)
    torch = _library("torch", path)  # NumPy has no such type
    with safetensors.safe_open(path, "pt") as file:
        return _as_array(file.get_tensor(name), torch, path)
