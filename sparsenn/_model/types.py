"""The type of a graph's values."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .sizes import Shape

Array = NDArray[Any]
DType = np.dtype[Any]

FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])  # NumPy has none, so it is held as its bits
BOOL = np.dtype(np.bool_)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
KERNEL_TYPES = (FLOAT32, FLOAT16, BFLOAT16, BOOL, INT32, INT64)  # what programs can move. They compute in float32


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        name = "bfloat16" if self.dtype == BFLOAT16 else self.dtype.name
        return f"{name}[{', '.join(map(str, self.shape))}]"
