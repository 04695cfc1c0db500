"""The 16-bit floats: float16, and ml_dtypes's bfloat16, which we recognise without importing it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsenn_kernels.lang.floats import BFLOAT16_BITS, FLOAT16_BITS


def is_half(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize == 2 and (dtype.type is np.float16 or dtype.type.__name__ == "bfloat16")


def is_float(dtype: np.dtype[Any]) -> bool:
    """NumPy doesn't count bfloat16 among its floats."""
    return dtype.kind == "f" or is_half(dtype)


def for_kernel(x: NDArray[Any]) -> NDArray[Any]:
    """A half-precision array in native byte order, as the bits that `load_floats` reads. Any other is itself."""
    if not is_half(x.dtype):
        return x
    return x.view(FLOAT16_BITS if x.dtype.char == "e" else BFLOAT16_BITS)
