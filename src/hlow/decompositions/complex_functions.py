"""Transcendental functions of complex numbers, with C99's branch cuts and infinities."""

from __future__ import annotations

import math
from collections.abc import Callable

from hlow.decompositions import elementary, floats
from hlow.decompositions.complex_arithmetic import Pair, choose, divide, safe_scale, sqrt
from hlow.decompositions.elementary import LN2
from hlow.decompositions.floats import cases, hypot, is_finite, is_inf, is_nan, with_sign_of
from hlow.ir import Node, Op
from hlow.ir.build import convert, reinterpret, select
from hlow.ir.dtypes import F64


def _times(x: Node, y: Node) -> Node:
    """A product in which a zero wins over an infinity or a NaN."""
    return select(x.eq(0) | y.eq(0), reinterpret(floats.sign_bit(x) ^ floats.sign_bit(y), x.dtype), x * y)


def _exp_in_factors(x: Node) -> tuple[Node, Node, Node]:
    """exp(x) as three factors, the last two 1 unless it overflows: a tiny sine may yet bring it back in range."""
    step = math.floor(math.log(x.dtype.finfo.max))
    once, twice, one = x > step, x > 2 * step, x.filled(1)
    rest = floats.exp(cases(twice, x - 2 * step, once, x - step, x))
    return rest, select(once, math.exp(step), one), select(twice, math.exp(step), one)


def _rotated(z: Pair, along: Node, across: Node, before: Node, after: Node) -> Pair:
    """(along cos y, across sin y), times the two other factors."""
    x, y = z
    real, imag = _times(floats.cos(y) * before, along) * after, _times(floats.sin(y) * before, across) * after
    return Pair(select(is_inf(x) & ~is_finite(y), along, real), imag)


def exp(z: Pair) -> Pair:
    size, *factors = _exp_in_factors(z.real)
    # Only exp(-inf) is truly zero; one that has merely underflowed must not hide a NaN.
    size = select(is_finite(z.real) & ~is_finite(z.imag), math.nan, size)
    return _rotated(z, size, size, *factors)


def expm1(z: Pair) -> Pair:
    (x, y), (real, imag) = z, exp(z)
    half = floats.sin(0.5 * y)
    return Pair(select(abs(x) < 1, floats.expm1(x) * floats.cos(y) - 2 * half * half, real - 1), imag)


def logistic(z: Pair) -> Pair:
    left, one = z.real < 0, z.filled(1)
    small = exp(choose(left, z, -z))
    return divide(choose(left, small, one), one + small)


def _sinh_and_cosh(x: Node) -> tuple[Node, Node, Node, Node]:
    """sinh(x) and cosh(x), and two factors that each is still to be multiplied by."""
    rest, before, after = _exp_in_factors(abs(x))
    large = before > 1
    odd = select(large, with_sign_of(x, 0.5 * rest), elementary.sinh(x))
    return odd, select(large, 0.5 * rest, 0.5 * rest + 0.5 / rest), before, after


def sinh(z: Pair) -> Pair:
    odd, even, *factors = _sinh_and_cosh(z.real)
    return _rotated(z, odd, even, *factors)


def cosh(z: Pair) -> Pair:
    odd, even, *factors = _sinh_and_cosh(z.real)
    return _rotated(z, even, odd, *factors)


def tanh(z: Pair) -> Pair:
    """(sinh x cosh x + i sin y cos y) / (sinh² x + cos² y), in which nothing cancels."""
    x, y = z
    s, sine, cosine = elementary.sinh(x), floats.sin(y), floats.cos(y)
    denominator, large = s * s + cosine * cosine, abs(x) > 20
    real = select(large, 1, _times(s, floats.sqrt(s * s + 1) / denominator))
    imag = select(large, sine * cosine / s / s, sine * cosine / denominator)
    real = select(is_finite(x) & x.ne(0) & ~is_finite(y), math.nan, with_sign_of(x, real))
    return Pair(real, cases(y.eq(0), y, is_inf(x) & ~is_finite(y), with_sign_of(y, 0), imag))


def _log(w: Pair, z: Pair, linear: Node) -> Pair:
    """log(w), given that |w|² - 1 is exactly linear + |z|². Near the unit circle that sum cancels."""
    (xx, xx_lost), (yy, yy_lost) = floats.two_square(z.real), floats.two_square(z.imag)
    partial, first_lost = floats.two_sum(linear, xx.apply(Op.MAXIMUM, yy))
    total, second_lost = floats.two_sum(partial, xx.apply(Op.MINIMUM, yy))
    lost, third_lost = floats.two_sum(xx_lost, yy_lost)
    excess = ((total + first_lost) + lost) + (second_lost + third_lost)
    scale, size = safe_scale(w), w.larger_part()
    log_scale = cases(scale < 1, -2 * LN2, scale > 1, 2 * LN2 * (size.dtype.finfo.nmant + 1), size.filled(0))
    far = floats.log(abs(w.scaled(scale))) - log_scale
    return Pair(select((size > 0.5) & (size < 4), 0.5 * floats.log1p(excess), far), w.imag.apply(Op.ATAN2, w.real))


def log(z: Pair) -> Pair:
    return _log(z, z, z.real.filled(-1))


def log1p(z: Pair) -> Pair:
    return _log(Pair(1 + z.real, z.imag), z, z.real + z.real)


def power(z: Pair, w: Pair) -> Pair:
    """exp(w log z). The exponential magnifies the product's rounding, so c64 works in c128."""
    (a, b), (c, d) = log(Pair(*(convert(x, F64) for x in z))), (convert(x, F64) for x in w)
    result = exp(Pair(_times(a, c) - _times(b, d), _times(a, d) + _times(b, c)))
    return Pair(*(convert(x, z.real.dtype) for x in result))


def cbrt(z: Pair) -> Pair:
    root_of_scale = select(z.larger_part() > 1, 0.5, z.real.filled(2.0**20))
    size = abs(z.scaled(root_of_scale * root_of_scale * root_of_scale)).apply(Op.CBRT) / root_of_scale
    angle = z.imag.apply(Op.ATAN2, z.real) / 3
    return Pair(select(is_inf(size), size, size * floats.cos(angle)), _times(size, floats.sin(angle)))


def atan2(y: Pair, x: Pair) -> Pair:
    """-i log((x + iy) / sqrt(x² + y²)), with both scaled so that the squares stay in range."""
    size = x.larger_part().apply(Op.MAXIMUM, y.larger_part())
    x, y = (Pair(z.real / size, z.imag / size) for z in (x, y))
    return log(divide(x + y.times_i(), sqrt(x * x + y * y))).over_i()


def _is_huge(z: Pair) -> Node:
    """Whether 1 is lost beside either part."""
    limit = 4 / float(z.real.dtype.finfo.eps)
    return (abs(z.real) > limit) | (abs(z.imag) > limit)


def arcsine_parts(z: Pair) -> tuple[Node, Node]:
    """`adjacent`, with Re asin(z) = atan2(x, adjacent); and |Im asin(z)|.

    After Hull, Fairgrieve and Tang (1997). With m the mean distance from z to 1 and -1, these are sqrt(m² - x²) and
    acosh(m); m - x and m - 1 are each spelt as a sum of positive terms.
    """
    huge = _is_huge(z)
    x, y = (select(huge, 0.5 * abs(part), abs(part)) for part in z)
    far, near = hypot(x + 1, y), hypot(x - 1, y)
    mean = 0.5 * (far + near)
    far_sum, near_sum = far + (x + 1), near + abs(x - 1)
    thick = y * y / far_sum + near_sum  # twice the larger of m - x and m - 1
    thin = 1 / far_sum + 1 / near_sum  # twice the smaller, over y², which may underflow

    def root(is_thin: Node, total: Node) -> Node:
        return select(is_thin, y, 1) * floats.sqrt(select(is_thin, thin, thick) * (0.5 * total))

    adjacent = cases(x.eq(0) & is_nan(y), 1, huge, abs(z.imag), root(x > 1, mean + x))
    excess = 0.5 * select(x < 1, y * y * thin, thick) + root(x < 1, mean + 1)
    logarithm = floats.log1p(select(huge, far, excess))
    return adjacent, select(huge, logarithm + 2 * LN2, logarithm)


def asin(z: Pair) -> Pair:
    adjacent, size = arcsine_parts(z)
    return Pair(z.real.apply(Op.ATAN2, adjacent), with_sign_of(z.imag, size))


def acos(z: Pair) -> Pair:
    adjacent, size = arcsine_parts(z)
    return Pair(adjacent.apply(Op.ATAN2, z.real), -with_sign_of(z.imag, size))


def acosh(z: Pair) -> Pair:
    angle, size = acos(z)
    return Pair(abs(size), with_sign_of(z.imag, angle))


def atanh(z: Pair) -> Pair:
    x, y = abs(z.real), abs(z.imag)
    huge, by_pole = _is_huge(z), x.eq(1) & (y < x.dtype.finfo.eps**2)  # where y² may underflow
    logarithm = floats.log1p(select(by_pole, math.sqrt(2) / floats.sqrt(y), 4 * x / ((1 - x) * (1 - x) + y * y)))
    half_size = hypot(0.5 * x, 0.5 * y)
    reciprocal = select(is_inf(half_size), 0, 0.25 * x / half_size / half_size)
    real = cases(x.eq(0), x, huge, reciprocal, by_pole, logarithm, 0.25 * logarithm)
    angle = 0.5 * (y + y).apply(Op.ATAN2, (1 - x) * (1 + x) - y * y)
    imag = select(huge & (half_size > 0) & ~is_nan(y), math.pi / 2, angle)
    return Pair(with_sign_of(z.real, real), with_sign_of(z.imag, imag))


def _turned(function: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    """-i f(iz): what sin is to sinh, and asinh to asin."""
    return lambda z: function(z.times_i()).over_i()


FUNCTIONS: dict[Op, Callable[..., Pair]] = {
    Op.ACOS: acos,
    Op.ACOSH: acosh,
    Op.ASIN: asin,
    Op.ASINH: _turned(asin),
    Op.ATAN2: atan2,
    Op.ATANH: atanh,
    Op.CBRT: cbrt,
    Op.COSH: cosh,
    Op.COSINE: lambda z: cosh(z.times_i()),
    Op.EXPONENTIAL: exp,
    Op.EXPONENTIAL_MINUS_ONE: expm1,
    Op.LOG: log,
    Op.LOG_PLUS_ONE: log1p,
    Op.LOGISTIC: logistic,
    Op.POWER: power,
    Op.SINE: _turned(sinh),
    Op.SINH: sinh,
    Op.TAN: _turned(tanh),
    Op.TANH: tanh,
}
