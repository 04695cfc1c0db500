"""ReLU."""

from typing import Any

from .drivers.elementwise import dense_map, entry_map
from .drivers.row import IntegerRow
from .lang.vector import maximum, select, unpredictable


def _relu(x: Any) -> Any:
    return maximum(0, x)


def _gradient(dy: Any, x: Any) -> Any:
    return select(x <= 0, 0, dy)


relu_dense_forward = dense_map("relu_dense_forward", _relu)
relu_dense_integers = dense_map("relu_dense_integers", _relu, IntegerRow)
relu_dense_backward = dense_map("relu_dense_backward", _gradient)
relu_csr_forward = entry_map("relu_csr_forward", _relu)
relu_csr_backward = entry_map("relu_csr_backward", lambda dy, x: unpredictable(x <= 0, 0, dy))
