"""What the math functions are built from: Horner's rule, split constants, error-free sums and sign bits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fractions import Fraction
from math import floor, log2
from typing import NamedTuple

from hlow.codegen.convert import bits_of
from hlow.ir.dtypes import F32, F64, DType
from hlow.llvm.values import Value

LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")
PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494")


class FloatFormat(NamedTuple):
    mantissa_bits: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this rounds a smallish number to a whole one, and leaves it in the sum's lowest bits."""
        return 1.5 * 2.0**self.mantissa_bits


FORMATS = {F32: FloatFormat(23, 127), F64: FloatFormat(52, 1023)}


def pieces(number: Fraction, *widths: int) -> list[float]:
    """Positive floats, of so many significant bits each, whose sum is close to a positive number."""
    parts = []
    for width in widths:
        unit = Fraction(2) ** (floor(log2(number)) + 1 - width)
        parts.append(float(number // unit * unit))
        number %= unit
    return parts


def multiply_add(x: Value, y: Value | float, z: Value | float) -> Value:
    return x.kernel.multiply_add(x, y, z)


def fused(x: Value, y: Value | float, z: Value | float) -> Value:
    """`x * y + z` where rounding twice would ruin the result. An x86 from before FMA pays with a call to libm."""
    return x.kernel.intrinsic("fma", x, y, z)


def polynomial(x: Value, table: Mapping[DType, Sequence[float]]) -> Value:
    """By Horner's rule."""
    *lower, highest = table[x.dtype]
    total = x.kernel.constant(highest, x.dtype)
    for coefficient in reversed(lower):
        total = multiply_add(total, x, coefficient)
    return total


def raw(x: Value) -> Value:
    return bits_of(x, signed=False)


def as_exponent(rounded: Value) -> Value:
    """The float whose biased exponent is the whole number that `FloatFormat.rounder` left in the lowest bits."""
    return (raw(rounded) << FORMATS[rounded.dtype].mantissa_bits).bitcast(rounded.dtype)


def sign_bit(x: Value) -> Value:
    return raw(x) & (1 << (x.dtype.bits - 1))


def flipped(x: Value, sign: Value) -> Value:
    """`x`, negated where a sign bit is set."""
    return (raw(x) ^ sign).bitcast(x.dtype)


def fast_two_sum(large: Value, small: Value) -> tuple[Value, Value]:
    """Dekker's: a rounded sum, and exactly what it lost. `large` is zero, or at least as large as `small`."""
    total = large + small
    return total, (large - total) + small
