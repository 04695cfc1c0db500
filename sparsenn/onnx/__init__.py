"""A stand-in for ONNX Runtime on the CPU, which skips zeros: `import sparsenn.onnx as ort`."""

from importlib.util import find_spec as _find_spec

if _find_spec("onnx") is None:
    raise ModuleNotFoundError("sparsenn.onnx needs the onnx package: pip install 'sparsenn[onnx]'", name="onnx")

from ._options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
)
from ._session import InferenceSession

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "get_device",
]
