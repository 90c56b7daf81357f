"""exp and its kin. Each is a Cody-Waite range reduction, x = n log(2) + r, and a minimax polynomial in r."""

from __future__ import annotations

import math

from hlow.codegen.convert import bits_of
from hlow.codegen.math import coefficients
from hlow.codegen.math.basics import FORMATS, LN2, as_exponent, flipped, multiply_add, pieces, polynomial, raw, sign_bit
from hlow.ir.dtypes import F32, F64
from hlow.llvm.values import Value

# Any exponent times the first piece is exact.
LN2_PIECES = {F32: pieces(LN2, 15, 24), F64: pieces(LN2, 41, 53)}


def exp(x: Value, low: Value | None = None, *, is_nonpositive: bool = False) -> Value:
    """exp(x + low), where `low` holds bits beyond the last of `x`."""
    k = x.kernel
    mantissa_bits, bias = FORMATS[x.dtype]
    # 2^n is applied as two factors, since it may be out of range. At the lower limit one of them is exactly zero,
    # which spares the common exp(-inf) a slow underflow.
    headroom = mantissa_bits + 1
    inside = k.max(-(bias + headroom) * math.log(2), x)
    last = k.constant(2.0**-headroom, x.dtype)
    if not is_nonpositive:
        inside = k.min((bias + 2) * math.log(2), inside)
        last = k.select(bits_of(x) < 0, last, 2.0**headroom)
    r, n = _reduced(inside, 2 * bias)
    if low is not None:
        r += k.select(inside.eq(x), low, 0)
    first = (raw(as_exponent(n)) - raw(last)).bitcast(x.dtype)
    return multiply_add(multiply_add(polynomial(r, coefficients.EXP), r, 1), r, 1) * first * last


def expm1(x: Value) -> Value:
    k = x.kernel
    mantissa_bits, bias = FORMATS[x.dtype]
    inside = k.min((bias + 1.25) * math.log(2), k.max(-mantissa_bits, x))
    half = _scaled_expm1(inside, -1)  # 2^n itself may overflow when the result does not
    return k.select(abs(x) < 2.0 ** -(mantissa_bits + 2), x, half + half)


def logistic(x: Value) -> Value:
    small = exp(-abs(x), is_nonpositive=True)
    return x.kernel.select(bits_of(x) < 0, small, 1) / (small + 1)


def tanh(x: Value) -> Value:
    size = x.kernel.min(FORMATS[x.dtype].mantissa_bits / 2, abs(x))
    grown = _scaled_expm1(size + size)
    return flipped(grown / (grown + 2), sign_bit(x))


def erf(x: Value) -> Value:
    size = x.kernel.min(4 if x.dtype is F32 else 6, abs(x))
    log_erfc = -multiply_add(polynomial(size, coefficients.ERF), size, size)
    return x.kernel.intrinsic("copysign", _scaled_expm1(log_erfc), x)


def _reduced(x: Value, offset: int) -> tuple[Value, Value]:
    """r, and a float that has n + offset in its lowest bits."""
    rounder = FORMATS[x.dtype].rounder + offset
    rounded = multiply_add(x, 1 / math.log(2), rounder)
    for piece in LN2_PIECES[x.dtype]:
        x = multiply_add(rounded - rounder, -piece, x)
    return x, rounded


def _scaled_expm1(x: Value, exponent: int = 0) -> Value:
    """(exp(x) - 1) * 2^exponent, where exp(x) * 2^exponent is a normal number."""
    r, n = _reduced(x, FORMATS[x.dtype].bias + exponent)
    scale = as_exponent(n)
    return multiply_add(multiply_add(r * r, polynomial(r, coefficients.EXP), r), scale, scale - 2.0**exponent)
