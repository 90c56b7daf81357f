"""Inverse trigonometric and hyperbolic functions of real numbers."""

from __future__ import annotations

import math
from collections.abc import Callable

from hlow.decompositions import coefficients
from hlow.decompositions.floats import Piecewise, cases, exp, expm1, log1p, rounded, sqrt, widened, with_sign_of
from hlow.ir import Node, Op
from hlow.ir.build import select

LN2 = math.log(2)
_SHORT_LN2 = 355 / 512  # so few bits that subtracting it from an exponent is exact
_SHORT_LN2_EXCESS = 0.00021221695488736491  # exp(_SHORT_LN2) / 2 - 1
_NO_RECIPROCAL = 40.0  # beyond this, exp(-x) and 1 are both lost beside exp(x)


def _quarter_turn(x: Node) -> tuple[float, float]:
    """pi / 2 as a number of `x`'s type, and the rest of it."""
    high = rounded(math.pi / 2, x.dtype)
    return high, (math.pi / 2 - high) + math.cos(math.pi / 2)


def _arcsine_terms(x: Node) -> tuple[Node, Node, Node]:
    """Whether |x| <= 1/2, and two terms that sum to asin(x) if so, else to acos(|x|)."""
    central = abs(x) <= 0.5
    z = select(central, x * x, 0.5 - 0.5 * abs(x))
    head = select(central, x, 2 * sqrt(z))
    return central, head, head * z * Piecewise(coefficients.ASIN, z).polynomial(z)


@widened
def asin(x: Node) -> Node:
    (high, low), (central, head, tail) = _quarter_turn(x), _arcsine_terms(x)
    return select(central, head + tail, with_sign_of(x, (high - head) - (tail - low)))


@widened
def acos(x: Node) -> Node:
    (high, low), (central, head, tail) = _quarter_turn(x), _arcsine_terms(x)
    return cases(central, high - (head + (tail - low)), x > 0, head + tail, 2 * high - (head + (tail - 2 * low)))


def _log_of_sum(x: Node, sum_less_one: Node) -> Node:
    """log(x + sqrt(x² ± 1)), given that sum less 1, which may have overflowed where it is simply 2x."""
    huge = x > 4 / x.dtype.finfo.eps
    logarithm = log1p(select(huge, x, sum_less_one))
    return select(huge, logarithm + LN2, logarithm)


@widened
def asinh(x: Node) -> Node:
    a, square = abs(x), x * x
    return with_sign_of(x, _log_of_sum(a, a + square / (1 + sqrt(1 + square))))


@widened
def acosh(x: Node) -> Node:
    t = x - 1
    return select(x < 1, math.nan, _log_of_sum(x, t + sqrt(t * t + (t + t))))


@widened
def atanh(x: Node) -> Node:
    a = abs(x)
    ratio = select(a < 0.5, a + a * a / (1 - a), a / (1 - a))
    return with_sign_of(x, 0.5 * log1p(ratio + ratio))


def _hyperbolic(x: Node, exponential: Callable[[Node], Node], combine: Callable[[Node], Node]) -> Node:
    """`combine(exponential(|x|))`, or for large |x| exp(|x|) / 2, which is finite for longer than exp(|x|) is."""
    a = abs(x)
    large = a > _NO_RECIPROCAL
    e = exponential(select(large, a - _SHORT_LN2, a))
    return select(large, e + e * _SHORT_LN2_EXCESS, combine(e))


@widened
def cosh(x: Node) -> Node:
    return _hyperbolic(x, exp, lambda e: 0.5 * e + 0.5 / e)


@widened
def sinh(x: Node) -> Node:
    return with_sign_of(x, _hyperbolic(x, expm1, lambda e: 0.5 * (e + e / (e + 1))))


FUNCTIONS = {
    Op.ACOS: acos,
    Op.ACOSH: acosh,
    Op.ASIN: asin,
    Op.ASINH: asinh,
    Op.ATANH: atanh,
    Op.COSH: cosh,
    Op.SINH: sinh,
}
