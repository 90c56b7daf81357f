"""Logarithms. Each takes x = 2^e (1 + f), and the series of log(1 + f) = 2 atanh(s), where s = f / (2 + f)."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from hlow.codegen.math import coefficients
from hlow.codegen.math.basics import FORMATS, fast_two_sum, fused, multiply_add, pieces, polynomial, raw
from hlow.codegen.math.exponentials import LN2_PIECES
from hlow.llvm.values import Value


def log(x: Value) -> Value:
    mantissa, exponent = decomposed(x)
    return with_edges(multiply_add(exponent, math.log(2), _log1p_near_zero(mantissa - 1)), x)


def log1p(x: Value) -> Value:
    k, whole = x.kernel, x + 1
    mantissa_bits, bias = FORMATS[x.dtype]
    biased = _centred(whole) >> mantissa_bits
    # 1 + x has lost bits of x, so f = x / 2^e - (1 - 1 / 2^e). The last term may be subnormal, but not four times it.
    shift = (biased - bias) << mantissa_bits
    quadruple = (raw(k.constant(4, x.dtype)) - shift).bitcast(x.dtype)
    f = (raw(x) - shift).bitcast(x.dtype) - multiply_add(quadruple, -0.25, 1)
    minus_exponent = (2.0**mantissa_bits + bias) - _offset_float(biased, x)  # this way round, -0 survives
    return with_edges(multiply_add(minus_exponent, -math.log(2), _log1p_near_zero(f)), whole)


def extended_log(x: Value, *, is_finest: bool) -> tuple[Value, Value]:
    """The logarithm of a positive number as a sum of two floats: good to 5 more bits than one, or 11 if `is_finest`."""
    mantissa, exponent = decomposed(x)
    f, reciprocal = mantissa - 1, 1 / (mantissa + 1)
    s = f * reciprocal
    s_low = fused(-s, f, multiply_add(s, -2, f)) * reciprocal
    square = s * s
    cube, tail = square * s, polynomial(square, coefficients.LOG_TAIL)
    ln2, ln2_low = LN2_PIECES[x.dtype]
    high, low = fast_two_sum(exponent * ln2, s + s)
    low = multiply_add(s_low, multiply_add(square, 2, 2), multiply_add(exponent, ln2_low, low))
    if not is_finest:
        return fast_two_sum(high, multiply_add(cube, multiply_add(tail, square, 2 / 3), low))
    precision = FORMATS[x.dtype].mantissa_bits + 1
    third, third_low = pieces(Fraction(2, 3), precision, precision)
    cube_low = multiply_add(fused(s, s, -square), s, fused(square, s, -cube))
    term = cube * third
    term_low = multiply_add(cube_low, third, fused(cube, third, -term))
    high, lost = fast_two_sum(high, term)
    return fast_two_sum(high, multiply_add(cube, multiply_add(tail, square, third_low), low + (lost + term_low)))


def decomposed(x: Value) -> tuple[Value, Value]:
    """m and e such that a positive x is m 2^e, with m between the square roots of 1/2 and 2."""
    k = x.kernel
    mantissa_bits, bias = FORMATS[x.dtype]
    is_subnormal, scale = x < 2.0 ** (1 - bias), 2.0**mantissa_bits
    bits = _centred(k.select(is_subnormal, x * scale, x))
    mantissa = ((bits & ((1 << mantissa_bits) - 1)) + _bits_of_number(math.sqrt(0.5), x)).bitcast(x.dtype)
    offset = k.select(is_subnormal, k.constant(scale + bias + mantissa_bits, x.dtype), scale + bias)
    return mantissa, _offset_float(bits >> mantissa_bits, x) - offset


def with_edges(logarithm: Value, x: Value) -> Value:
    """The logarithm of any `x`, from one that is right where `x` is positive and finite."""
    k = x.kernel
    logarithm = k.max(logarithm, x - x.dtype.finfo.max)  # which wins only if it is infinite or NaN
    return k.select(x < 0, np.nan, k.select(x.eq(0), -np.inf, logarithm))


def _log1p_near_zero(f: Value) -> Value:
    # 2 s = f - s f, and starting from the exact f hides the quotient's rounding.
    s = f / (f + 2)
    return multiply_add(-s, multiply_add(-(s * s), polynomial(s * s, coefficients.LOG), f), f)


def _bits_of_number(number: float, like: Value) -> int:
    return int(np.asarray(number, like.dtype.numpy).view(f"u{like.dtype.itemsize}"))


def _centred(x: Value) -> Value:
    """Bits whose exponent is that of the power of two nearest to `x`."""
    return raw(x) + (_bits_of_number(1, x) - _bits_of_number(math.sqrt(0.5), x))


def _offset_float(whole: Value, like: Value) -> Value:
    """2^mantissa_bits plus a small whole number. AVX2 cannot convert 64-bit integers."""
    return (whole | _bits_of_number(2.0 ** FORMATS[like.dtype].mantissa_bits, like)).bitcast(like.dtype)
