"""Complex numbers as pairs of real arrays, and their algebraic functions."""

from __future__ import annotations

import math

from hlow.decompositions import floats
from hlow.decompositions.floats import cases, hypot, is_inf, is_nan, with_sign_of
from hlow.decompositions.planar import Planar
from hlow.ir import Node, Op
from hlow.ir.build import convert, select


class Pair(Planar[Node]):
    def __abs__(self) -> Node:
        return hypot(self.real, self.imag)

    def scaled(self, factor: Node | float) -> Pair:
        return Pair(self.real * factor, self.imag * factor)

    def filled(self, value: float) -> Pair:
        return Pair(self.real.filled(value), self.real.filled(0))

    def larger_part(self) -> Node:
        return abs(self.real).apply(Op.MAXIMUM, abs(self.imag))

    def is_inf(self) -> Node:
        return is_inf(self.real) | is_inf(self.imag)


def choose(which: Node, z: Pair, w: Pair) -> Pair:
    return Pair(select(which, z.real, w.real), select(which, z.imag, w.imag))


def compare(z: Pair, w: Pair, direction: str, type: str = "") -> Node:
    """Order by real part, then by imaginary part."""

    def test(x: Node, y: Node, direction: str) -> Node:
        return x.apply(Op.COMPARE, y, direction=direction, type=type)

    return select(test(z.real, w.real, "EQ"), test(z.imag, w.imag, direction), test(z.real, w.real, direction))


def maximum(z: Pair, w: Pair) -> Pair:
    return choose(compare(z, w, "LT"), w, z)


def minimum(z: Pair, w: Pair) -> Pair:
    return choose(compare(w, z, "LT"), w, z)


def safe_scale(z: Pair, power: float = 1) -> Node:
    """A power of 4 that keeps `z` clear of overflow in a sum and of the subnormals; raised to `power`."""
    info, size = z.real.dtype.finfo, z.larger_part()
    boost = 4.0 ** (info.nmant + 1)
    large, small = size > float(info.max) / 4, size < float(info.tiny / info.eps)
    return cases(large, 0.25**power, small, boost**power, size.filled(1))


def _direction_if_infinite(z: Pair) -> Pair:
    return choose(z.is_inf(), Pair(*(with_sign_of(x, convert(is_inf(x), x.dtype)) for x in z)), z)


def _limit_of_quotient(z: Pair, w: Pair) -> Pair:
    """C99's infinity or zero where `w` is zero or just one operand is infinite."""
    u, v = _direction_if_infinite(z), _direction_if_infinite(w)
    size = select(z.is_inf(), math.inf, z.real.filled(1))
    limit = (u * v.conjugate()).scaled(select(w.is_inf(), size * 0, size))
    return choose(w.larger_part().eq(0), z.scaled(with_sign_of(w.real, math.inf)), limit)


def divide(z: Pair, w: Pair) -> Pair:
    """Smith's method, on scaled operands."""
    unscale = safe_scale(w) * safe_scale(z, -1)
    z, w = z.scaled(safe_scale(z)), w.scaled(safe_scale(w))
    upright = abs(w.real) < abs(w.imag)
    (a, b), (c, d) = choose(upright, z.over_i(), z), choose(upright, w.over_i(), w)
    ratio = d / c
    denominator = c + d * ratio
    quotient = Pair((a + b * ratio) / denominator, (b - a * ratio) / denominator).scaled(unscale)
    return choose(is_nan(quotient.real) & is_nan(quotient.imag), _limit_of_quotient(z, w), quotient)


def sign(z: Pair) -> Pair:
    x, y = z.scaled(safe_scale(z))
    size = hypot(x, y)
    return choose(size.eq(0), z, Pair(x / size, y / size))


def sqrt(z: Pair) -> Pair:
    x, y = z
    scaled = z.scaled(safe_scale(z))
    larger = floats.sqrt(0.5 * (abs(scaled.real) + abs(scaled))) * safe_scale(z, -0.5)
    smaller = select(larger.eq(0), 0, abs(y) / (larger + larger))
    root = Pair(select(x < 0, smaller, larger), with_sign_of(y, select(x < 0, larger, smaller)))
    return choose(is_inf(y), Pair(abs(y), y), root)


def rsqrt(z: Pair) -> Pair:
    x, y = divide(z.filled(1), sqrt(z))
    return Pair(abs(x), -with_sign_of(z.imag, y))
