"""Elementary functions of float32 and float64 vectors, or of single numbers. NaN gives NaN in all of them.

Each is within five units in the last place. The polynomials interpolate at Chebyshev nodes, and are listed by
item size, lowest power first.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .staging import primitive
from .values import as_vector, call_intrinsic, unify
from .vector import maximum, minimum, multiply_add, reinterpret, select

# fmt: off
_EXP = {  # (e**r - 1 - r) / r**2, for |r| up to log(2) / 2
    4: (0.5, 0.16666576666119928, 0.04166655421298415, 0.008363232883682618, 0.0013926250831497611),
    8: (0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326084, 0.0013888888888883711,
        0.0001984126987500228, 2.480158732567746e-05, 2.755725517000089e-06, 2.755727347871858e-07,
        2.5105312729622103e-08, 2.09147553258932e-09),
}
_LOG = {  # (2 atanh(s) / s - 2) / s**2, in s**2, for |s| up to 0.1716
    4: (0.6666668506375033, 0.39988770673510876, 0.2958039828148471),
    8: (0.666666666666667, 0.3999999999989924, 0.2857142862609589, 0.2222221111514416, 0.18182890556695602,
        0.1533167403016786, 0.1461703754879165),
}
_ERF = {  # erf(x) / x - 1, in x**2, for |x| up to 1
    4: (0.12837916584835093, -0.37612626666720334, 0.11283594715160218, -0.026854212010626412,
        0.005189087423433974, -0.000801686428716587, 7.875875062685488e-05),
    8: (0.12837916709551256, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777,
        0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05,
        1.6447424703317362e-06, -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10),
}
_ERFC_PIVOT = {4: 2.0, 8: 4.0}
_SCALED_ERFC = {  # (x + pivot) e**(x**2) erfc(x), in (x - pivot) / (x + pivot), for x up to `erfc_reach`
    4: (1.0215827554372408, -0.6871608314952443, 0.27946917132123894, -0.03643751226615453, -0.021481664678367537,
        0.0064473375850931216, 0.0029800842483207503, -0.0007674106656745078, -0.00046885003990283325),
    8: (1.095995661000491, -0.9765487290808864, 0.7732087022652312, -0.5408538313128007, 0.3308515878783134,
        -0.17401093725244177, 0.07638151490204452, -0.02637005317568621, 0.00611205575389842,
        -0.00028096004828847605, -0.0004550534645094846, 0.00017681785329035966, -3.6314238931910024e-06,
        -1.887396165570362e-05, 4.683431327222623e-06, 1.4445805985487228e-06, -8.268845944455933e-07,
        -9.314264318554981e-08, 1.0506935915995339e-07, 7.461551723360206e-09, -6.606630030954918e-09),
}
# fmt: on
# log(2) in two parts. The first is so short that its product with any exponent is exact.
_LOG2_HIGH, _LOG2_LOW = 0.693359375, -2.1219444005469058e-4


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """The coefficients go from the lowest power up."""
    value: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = multiply_add(x, value, coefficient)
    return value


def _intrinsic(name: str, *arguments: Any) -> Any:
    first, *_ = values = unify(*arguments)
    return first.holding(call_intrinsic(f"llvm.{name}.{first.suffix}", first.ir.type, [value.ir for value in values]))


@primitive
def with_sign_of(magnitude: Any, sign: Any) -> Any:
    return _intrinsic("copysign", magnitude, sign)


@primitive
def sqrt(x: Any) -> Any:
    return _intrinsic("sqrt", x)


def _rounder(x: Any) -> float:
    """Adding this rounds to an integer n, and leaves the biased exponent of 2**n in the lowest bits."""
    info = np.finfo(x.dtype)
    return float(1.5 * 2.0**info.nmant + (info.maxexp - 1))


def _power_of_two(rounded: Any) -> Any:
    return reinterpret(reinterpret(rounded, "i") << np.finfo(rounded.dtype).nmant, "f")


def _split_exp(x: Any) -> tuple[Any, Any]:
    """n + `_rounder`, and the f with e**x = 2**n (1 + f)."""
    rounded = multiply_add(x, math.log2(math.e), _rounder(x))
    exponent = rounded - _rounder(x)
    rest = multiply_add(exponent, -_LOG2_LOW, multiply_add(exponent, -_LOG2_HIGH, x))
    return rounded, multiply_add(rest * rest, polynomial(rest, _EXP[x.dtype.itemsize]), rest)


@primitive
def exp(x: Any) -> Any:
    """e**x for any x, through the subnormal numbers to 0, and up to inf."""
    info = np.finfo(x.dtype)
    reach = (info.maxexp + info.nmant + 2) * math.log(2)
    rounded, fraction = _split_exp(minimum(reach, maximum(-reach, x)))
    # 2**n itself may be out of range, so it is applied in two halves.
    first = multiply_add(rounded - _rounder(x), 0.5, _rounder(x))
    second = (rounded - first) + _rounder(x)
    return ((fraction + 1) * _power_of_two(first)) * _power_of_two(second)


def _decay_parts(x: Any) -> tuple[Any, Any]:
    lowest = (1 - np.finfo(x.dtype).maxexp) * math.log(2)  # from here down the exponent field is 0
    rounded, fraction = _split_exp(maximum(lowest, x))
    return _power_of_two(rounded), fraction


@primitive
def decay(x: Any) -> Any:
    """A cheaper e**x, for x <= 0. It goes to 0 just below the smallest normal number."""
    power, fraction = _decay_parts(x)
    return multiply_add(power, fraction, power)


@primitive
def tanh(x: Any) -> Any:
    power, fraction = _decay_parts(abs(x) * -2.0)
    less_one = multiply_add(power, fraction, power - 1)  # e**(-2|x|) - 1, with no cancellation near 0
    return with_sign_of(less_one / (less_one + 2), x)


@primitive
def log(x: Any) -> Any:
    """-inf at 0, and NaN below."""
    info = np.finfo(x.dtype)
    is_subnormal = x < float(info.smallest_normal)
    bits = reinterpret(select(is_subnormal, x * 2.0**info.nmant, x), "i")
    # x = 2**n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)
    whole = (bits - int(np.array(math.sqrt(0.5), x.dtype).view(bits.dtype))) >> info.nmant
    fraction = reinterpret(bits - (whole << info.nmant), "f") - 1
    exponent = as_vector(as_vector(whole, np.dtype(np.int32), None), x.dtype, None)
    exponent = select(is_subnormal, exponent - info.nmant, exponent)
    # log(1 + f) = 2 atanh(s) for s = f / (2 + f), and 2 s = f - s f
    ratio = fraction / (fraction + 2)
    square = ratio * ratio
    correction = ratio * multiply_add(square, polynomial(square, _LOG[x.dtype.itemsize]), -fraction)
    value = multiply_add(exponent, _LOG2_HIGH, fraction + multiply_add(exponent, _LOG2_LOW, correction))
    special = select(x == 0, as_vector(-math.inf, x.dtype, x.lanes), select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), value, special)


def erfc_reach(like: Any) -> float:
    """Beyond this, erfc and e**(-x**2) are 0 in the type of `like`."""
    return 10.5 if like.dtype.itemsize == 4 else 28.0


@primitive
def scaled_erfc(x: Any) -> Any:
    """e**(x**2) erfc(x), for x from 0 to `erfc_reach`."""
    pivot = _ERFC_PIVOT[x.dtype.itemsize]
    inverse = 1 / (x + pivot)
    return polynomial((x - pivot) * inverse, _SCALED_ERFC[x.dtype.itemsize]) * inverse


@primitive
def erf(x: Any) -> Any:
    size = minimum(6.0, abs(x))  # where it has rounded to 1
    square = size * size
    near = multiply_add(size, polynomial(square, _ERF[x.dtype.itemsize]), size)
    far = 1 - decay(-square) * scaled_erfc(size)
    return with_sign_of(select(size < 1, near, far), x)
