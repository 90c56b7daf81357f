"""Sine, cosine, tangent and arctangent."""

from __future__ import annotations

from hlow.codegen.convert import bits_of
from hlow.codegen.math import coefficients
from hlow.codegen.math.basics import FORMATS, PI, flipped, multiply_add, pieces, polynomial, sign_bit
from hlow.codegen.math.range_reduction import reduced
from hlow.llvm.values import Value


def sin(x: Value) -> Value:
    return _sine(*reduced(x))


def cos(x: Value) -> Value:
    r, quadrant = reduced(x)
    return _sine(r, quadrant + 1)


def tan(x: Value) -> Value:
    k = x.kernel
    r, quadrant = reduced(x)
    r_cot_r = multiply_add(polynomial(r * r, coefficients.COT), r * r, 1)
    is_odd = _is_odd(quadrant)
    return k.select(is_odd, -r_cot_r, r) / k.select(is_odd, r, r_cot_r)


def atan2(y: Value, x: Value) -> Value:
    k = y.kernel
    y, x = k.unify(y, x)
    rise, run = abs(y), abs(x)
    is_steep, is_left = rise > run, bits_of(x) < 0
    t = k.select(is_steep, run, rise) / k.select(is_steep, rise, run)
    t = k.select(rise.eq(run), k.select(rise.eq(0), rise, 1), t)  # two zeros, or two infinities
    angle = multiply_add(t * t * t, polynomial(t * t, coefficients.ATAN), t)
    right_angles = k.select(is_steep, 1, k.select(is_left, k.constant(2, x.dtype), 0))
    angle = k.select(is_steep ^ is_left, -angle, angle)
    precision = FORMATS[x.dtype].mantissa_bits + 1
    for piece in reversed(pieces(PI / 2, precision, precision)):
        angle = multiply_add(right_angles, piece, angle)
    return flipped(angle, sign_bit(y))


def _sine(r: Value, quadrant: Value) -> Value:
    """sin(r + quadrant pi/2)."""
    square = r * r
    cube = multiply_add(square, r, 0)  # adding 0 here keeps the sign of sin(-0)
    sine = multiply_add(cube, polynomial(square, coefficients.SIN), r)
    cosine = multiply_add(square, polynomial(square, coefficients.COS), 1)
    return flipped(r.kernel.select(_is_odd(quadrant), cosine, sine), (quadrant >> 1) << (r.dtype.bits - 1))


def _is_odd(quadrant: Value) -> Value:
    return bits_of(quadrant << (quadrant.dtype.bits - 1)) < 0  # x86 selects by the top bit
