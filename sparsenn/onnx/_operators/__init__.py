"""ONNX's operators, from opset 11 on, in the model runtime's ops. Each module registers its translators."""

import numpy as np
from onnx import TensorProto

from .._nodes import FileNode
from .._tensors import numpy_type
from . import elementwise, indexing, layout, products, reductions, resizing, windows  # noqa: F401
from .call import TRANSLATORS

__all__ = ["TRANSLATORS", "has_translation", "is_number_type"]

_COMPUTED = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL}
_NUMBERS = {np.dtype(code) for code in "?bBhHiIqQefd"}


def is_number_type(dtype: np.dtype[np.generic]) -> bool:
    """Return whether it is one of NumPy's own real types."""
    return dtype in _NUMBERS


def has_translation(node: FileNode) -> bool:
    """Return whether a translator takes a node's operator, attributes and types."""
    translator = TRANSLATORS.get(node.operator)
    if translator is None or translator.unless(node):
        return False
    types = {node.element_type(name) for name in (*node.inputs, *node.outputs) if name}
    if translator.takes_any_number:
        return all(each and is_number_type(numpy_type(each)) for each in types)
    return types <= _COMPUTED
