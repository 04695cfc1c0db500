"""An array in memory that some library owns, as a running model sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .types import Array, DType
from .views import Sizes, span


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
        size = array.itemsize or 1
        if not array.flags.aligned or any(stride < 0 or stride % size for stride in array.strides):
            array = array.copy()
        strides = tuple([stride // size for stride in array.strides])
        return cls(array.__array_interface__["data"][0], array.dtype, array.shape, strides, array)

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


Allocate = Callable[[DType, Sizes, Sizes], TensorRef]  # from a type, a shape and strides without gaps


def allocate_array(dtype: DType, shape: Sizes, strides: Sizes) -> TensorRef:
    array = np.empty(shape, dtype)
    byte_strides = tuple([stride * dtype.itemsize for stride in strides])
    if array.size and array.strides != byte_strides:
        array = np.ndarray(shape, dtype, np.empty(span(shape, strides), dtype), strides=byte_strides)
    return TensorRef(array.__array_interface__["data"][0], dtype, shape, strides, array)
