"""An array in memory that some library owns, as a running model sees it."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from sparsenn_kernels.runtime.cpython import DATA

from .sizes import Bindings
from .types import Array, DType
from .views import Sizes, span

_word_at = ctypes.c_size_t.from_address


def address_of(array: Array) -> int:
    """Return where an array's first element lies. NumPy's own ways to tell take ten times as long."""
    return _word_at(id(array) + 8 * DATA).value


@lru_cache(maxsize=1024)
def _element_strides(strides: Sizes, itemsize: int) -> Sizes | None:
    """Return strides in elements, or None if one is negative or not whole."""
    size = itemsize or 1
    if any(stride < 0 or stride % size for stride in strides):
        return None
    return tuple([stride // size for stride in strides])


@dataclass(slots=True)
class TensorRef:
    address: int
    dtype: DType
    shape: Sizes
    strides: Sizes  # in elements, and never negative
    owner: Any  # which keeps the memory alive

    @classmethod
    def of(cls, array: Array) -> "TensorRef":
        """Refer to an array, or to a copy if kernels couldn't read it where it is."""
        strides = _element_strides(array.strides, array.itemsize)
        if strides is None or not array.flags.aligned:
            return cls.of(array.copy())
        return cls(address_of(array), array.dtype, array.shape, strides, array)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "data": (self.address, False),
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "shape": self.shape,
            "strides": tuple([stride * self.dtype.itemsize for stride in self.strides]),
        }

    def array(self) -> Array:
        """Return a NumPy array of the same memory."""
        if type(self.owner) is np.ndarray:
            return self.owner
        return np.empty(self.shape, self.dtype) if 0 in self.shape else np.asarray(self)


def layouts_key(inputs: Sequence[TensorRef], sizes: Bindings) -> Hashable:
    """Return what a plan depends on: the inputs' types, shapes and strides, and the other sizes."""
    return *[(x.dtype, x.shape, x.strides) for x in inputs], *sizes.items()


Allocate = Callable[[DType, Sizes, Sizes], TensorRef]  # from a type, a shape and strides without gaps


def allocate_array(dtype: DType, shape: Sizes, strides: Sizes) -> TensorRef:
    array = np.empty(shape, dtype)
    if _element_strides(array.strides, array.itemsize) != strides and array.size:
        byte_strides = [stride * dtype.itemsize for stride in strides]
        array = np.ndarray(shape, dtype, np.empty(span(shape, strides), dtype), strides=byte_strides)
    return TensorRef(address_of(array), dtype, shape, strides, array)
