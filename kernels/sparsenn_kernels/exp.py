"""The exponential, for the non-positive arguments that softmax produces."""

import math
from typing import Any

import numpy as np

from .lang.staging import primitive
from .lang.vector import maximum, multiply_add, reinterpret

# 2**r = 1 + c1 r + c2 r**2 + ... on [-1/2, 1/2], by item size. The relative errors are 9e-8 (a minimax fit)
# and 2e-17 (interpolation at Chebyshev nodes).
_COEFFICIENTS = {
    4: (0.6931469775749001, 0.24022242036691538, 0.05550733751698303, 0.009671515847611226, 0.001326473602212861),
    8: (
        0.6931471805599453,
        0.24022650695910097,
        0.0555041086648216,
        0.009618129107606888,
        0.0013333558146416936,
        0.0001540353044173605,
        1.525273382983615e-05,
        1.321544258792168e-06,
        1.0178062445829852e-07,
        7.07258594927111e-09,
        4.454960601017211e-10,
    ),
}


@primitive
def exp(x: Any) -> Any:
    """e**x. Exactly 1 at 0, exactly 0 on underflow and at -inf, and NaN for NaN. It must not overflow."""
    info = np.finfo(x.dtype)
    bias = info.maxexp - 1
    x = maximum(-bias * math.log(2), x)  # from here down the exponent field is 0, and so is the result
    # Adding 1.5 * 2**mantissa rounds to an integer, and leaves the biased exponent in the lowest bits.
    rounder = 1.5 * 2.0**info.nmant + bias
    rounded = multiply_add(x, math.log2(math.e), rounder)
    fraction = multiply_add(x, math.log2(math.e), rounder - rounded)
    polynomial = _COEFFICIENTS[x.dtype.itemsize][-1]
    for coefficient in (*_COEFFICIENTS[x.dtype.itemsize][-2::-1], 1.0):
        polynomial = multiply_add(fraction, polynomial, coefficient)
    return polynomial * reinterpret(reinterpret(rounded, "i") << info.nmant, "f")
