"""The error, gamma and Bessel families. `tools/fit_special_functions.py` says what each polynomial stands for."""

from __future__ import annotations

import math

from hlow.decompositions import coefficients, floats
from hlow.decompositions.floats import Piecewise, cases, is_inf, nearest_integer, widened, with_sign_of
from hlow.ir import Node, Op
from hlow.ir.build import select
from hlow.ir.dtypes import F32, F64

# How many terms of zeta are summed, and how many Euler-Maclaurin corrections stand in for the rest.
_ZETA_TERMS = {F32: (5, 6), F64: (9, 12)}
_MOST_EXACT_FACTORIAL = {F32: 13, F64: 22}


@widened
def erfc(x: Node) -> Node:
    """Both polynomials are computed: that is two short chains, where choosing coefficients would be one long one."""
    near, far = coefficients.ERFC[x.dtype]
    a = abs(x).apply(Op.MINIMUM, far.limit)
    square, lost = floats.two_square(a)
    t = (a - 2) / (a + 3)
    first, *rest = far.coefficients
    small = t * floats.split_horner(t, rest)
    # The exponential magnifies the square's rounding by x², so it is put back: exp(-lost) is 1 - lost.
    tail = (small - (first + small) * lost + first) / a * floats.exp(-square)
    middle = (1 - x) - x * floats.split_horner(square - near.centre, near.coefficients)
    return select(a < near.limit, middle, select(x < 0, 2 - tail, tail))


@widened
def erf_inv(x: Node) -> Node:
    w = -floats.log((1 - x) * (1 + x))
    return x * select(abs(x).eq(1), math.inf, Piecewise(coefficients.ERF_INV, w).polynomial(w, floats.sqrt(w)))


@widened
def bessel_i1e(x: Node) -> Node:
    a = abs(x)
    pieces = Piecewise(coefficients.BESSEL_I1E, a)
    p = pieces.polynomial(a, a, 1 / a)
    return with_sign_of(x, pieces.choose(a * p, p, p / floats.sqrt(a)))


def _is_pole(x: Node) -> Node:
    """Whether the gamma function has a pole at `x`."""
    return (x <= 0) & x.eq(floats.floor(x))


@widened
def lgamma(x: Node) -> Node:
    """Polynomials about the zeros at 1 and 2, reached by Γ(x + 1) = xΓ(x); further out, Stirling's series."""
    a = abs(x)
    pieces = Piecewise(coefficients.LGAMMA, a)
    tiny, reciprocal = a < 0.5, 1 / a
    t = cases(tiny, x, pieces.below[0], a - 1, a - floats.floor(a + 0.5).apply(Op.MAXIMUM, 2))
    p = pieces.polynomial(t, t, reciprocal * reciprocal)
    product = select(tiny, a, 1)
    for k in range(2, int(pieces.pieces[1].limit)):
        product = select(a - t > k, product * (t + k), product)
    logarithm = floats.log(select(pieces.below[1], product, a))
    stirling = (a - 0.5) * (logarithm - 1) + (reciprocal * p + (math.log(2 * math.pi) - 1) / 2)
    direct = select(pieces.below[1], t * p + select(tiny, -logarithm, logarithm), stirling)
    reflected = -floats.log(a * floats.sin(math.pi * abs(x - nearest_integer(x))) / math.pi) - direct
    return cases(_is_pole(x), math.inf, x <= -0.5, reflected, direct)


def _pi_cot_pi(x: Node) -> Node:
    """π cot(πx), from the distance to the nearest pole or zero, which is exact."""
    r = x - nearest_integer(x)
    by_pole = abs(r) < 0.25
    t = floats.tan(math.pi * select(by_pole, r, with_sign_of(r, 0.5) - r))
    return select(by_pole, math.pi / t, math.pi * t)


@widened
def digamma(x: Node) -> Node:
    """A polynomial about the zero in [1, 2], reached by ψ(x + 1) = ψ(x) + 1/x; further out, an asymptotic series."""
    a = abs(x)
    pieces = Piecewise(coefficients.DIGAMMA, a)
    t, reciprocal = a - floats.floor(a), 1 / a
    p = pieces.polynomial(t, reciprocal * reciprocal)
    zero, rest = coefficients.DIGAMMA_ZERO
    high = floats.rounded(zero, x.dtype)
    near = ((t - high) - (zero - high + rest)) * p
    for k in range(int(pieces.pieces[0].limit) - 2, 0, -1):
        near = select(a >= k + 1, near + 1 / (t + k), near)
    # ψ(a), or ψ(a + 1) for a below 1.
    value = pieces.choose(near, floats.log(a) - reciprocal * (0.5 + reciprocal * p))
    reflected = select(a < 1, value, value + reciprocal) - _pi_cot_pi(x)
    return cases(_is_pole(x), math.nan, x < 0, reflected, a < 1, value - reciprocal, value)


def _is_odd(n: Node) -> Node:
    return (0.5 * n).ne(floats.floor(0.5 * n))


def _zeta_of_positive(s: Node, q: Node, unit: Node) -> Node:
    """The sum of ((q + k) / unit)^-s, by the Euler-Maclaurin formula."""
    summed, corrections = _ZETA_TERMS[s.dtype]
    a, lost = floats.two_sum(q, q.filled(summed))
    series = s.filled(coefficients.BERNOULLI[corrections - 1])
    inverse_square = 1 / (a * a)
    for k in range(corrections - 1, 0, -1):
        series = coefficients.BERNOULLI[k - 1] + series * ((s + (2 * k - 1)) * (s + 2 * k) * inverse_square)
    # Not a^-s, which underflows before the result does.
    power = (a / unit).apply(Op.POWER, 1 - s)
    correction = select(power.eq(0) | is_inf(a), 0, power * ((0.5 - lost + series * s / a) / a * unit))
    middle = sum((((q + k) / unit).apply(Op.POWER, -s) for k in range(summed - 1, 0, -1)), correction)
    # The first term is the largest for small q, and the integral for large q.
    first, integral = (q / unit).apply(Op.POWER, -s), power / (s - 1) * unit
    total = (middle + first.apply(Op.MINIMUM, integral)) + first.apply(Op.MAXIMUM, integral)
    return select(is_inf(first), first, total)


@widened
def zeta(s: Node, q: Node) -> Node:
    """Hurwitz's zeta: the sum of (q + k)^-s over k = 0, 1, ..."""
    return _scaled_zeta(s, q, s.filled(1))


def _scaled_zeta(s: Node, q: Node, unit: Node) -> Node:
    """Hurwitz's zeta times unit^s."""
    negative, odd, fraction = q <= 0, _is_odd(s), q - floats.floor(q)
    right = _zeta_of_positive(s, select(negative, fraction, q), unit)
    # The terms with q + k below zero, mirrored, are a difference of two such sums. Any of the three may overflow.
    left, beyond = _zeta_of_positive(s, q.apply(Op.CEIL) - q, unit), _zeta_of_positive(s, 1 - q, unit)
    overflow = select(odd & (fraction > 0.5), -math.inf, s.filled(math.inf))
    whole = cases(
        *(_is_pole(q), select(odd, math.nan, s.filled(math.inf))),
        *(odd & fraction.eq(0.5), beyond),  # the rest cancels
        *(is_inf(right) | is_inf(left), overflow),
        *(odd, (right - left) + beyond),
        right + (left - beyond),
    )
    undefined = (s < 1) | (negative & s.ne(floats.floor(s)))
    return cases(s.eq(1), math.inf, undefined, math.nan, negative, whole, right)


@widened
def polygamma(n: Node, x: Node) -> Node:
    """n! zeta(n + 1, x), but for its sign. Either factor may be out of range alone, so n! goes inside the sum."""
    s, log_factorial = n + 1, lgamma(n + 1)
    root = floats.exp(log_factorial / s)  # of n!
    # While n! is exact, a power of two near that root does as well, and dividing by it rounds nothing.
    is_small, power_of_two = n <= _MOST_EXACT_FACTORIAL[n.dtype], cases(root < 2, 1, root < 4, 2, n.filled(4))
    rest = select(is_small, nearest_integer(floats.exp(log_factorial)) / power_of_two.apply(Op.POWER, s), 1)
    magnitude = rest * _scaled_zeta(s, x, select(is_small, power_of_two, root))
    undefined = (n < 0) | n.ne(floats.floor(n)) | is_inf(n)
    return cases(undefined, math.nan, n.eq(0), digamma(x), _is_odd(n), magnitude, -magnitude)
