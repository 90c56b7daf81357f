"""Elementwise ops on real floats."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from hlow.interpreter.casts import dtype_of, made_odd, narrowed, two_sum, widened
from hlow.ir import DType, Op
from hlow.ir.trees import Array


def _maximum(x: Array, y: Array) -> Array:
    return np.where((x > y) | np.isnan(x) | ((x == y) & np.signbit(y)), x, y)


def _minimum(x: Array, y: Array) -> Array:
    return np.where((x < y) | np.isnan(x) | ((x == y) & np.signbit(x)), x, y)


def _sign(x: Array) -> Array:
    return np.where(abs(x) > 0, np.sign(x), x)


def _round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _logistic(x: Array) -> Array:
    small = np.exp(-abs(x))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small))


def _power(x: Array, y: Array) -> Array:
    # The sign is ours to settle: NumPy takes a square root for a scalar 0.5, and glibc's powl misreads -2**63 as odd.
    size = np.power(abs(x), y)
    is_complex = (x < 0) & np.isfinite(x) & (y != np.floor(y))
    return np.where(is_complex, np.nan, np.where(np.signbit(x) & (abs(np.fmod(y, 2)) == 1), -size, size))


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def fused_multiply_add(x: Array, y: Array, z: Array) -> Array:
    """x * y + z, rounded once."""
    dtype = dtype_of(x)
    if dtype is not DType.F64:
        return narrowed(made_odd(*two_sum(widened(x) * widened(y), widened(z))), dtype)
    x, y, z = np.broadcast_arrays(x, y, z)
    # Boldo and Melquiond's emulation, which holds while nothing overflows or underflows.
    product, lost = _two_product(x, y)
    high, low = two_sum(z, product)
    result = np.array(high + made_odd(*two_sum(low, lost)))
    moderate = np.logical_and.reduce([(abs(v) > 2.0**-400) & (abs(v) < 2.0**400) for v in (x, y, z)])
    result[~moderate] = list(map(_exact_multiply_add, *(v[~moderate].tolist() for v in (x, y, z))))
    return result


def _two_product(x: Array, y: Array) -> tuple[Array, Array]:
    (a, b), (c, d) = _halves(x), _halves(y)
    return x * y, ((a * c - x * y) + a * d + b * c) + b * d


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _exact_multiply_add(x: float, y: float, z: float) -> float:
    if not (x and y and math.isfinite(x) and math.isfinite(y)):
        return x * y + z
    if not math.isfinite(z):
        return z
    from fractions import Fraction  # slow to import, and seldom needed

    exact = Fraction(x) * Fraction(y) + Fraction(z)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


# Correctly rounded in any IEEE type, and still so when a result in f64 is rounded again to 24 bits or fewer.
EXACT_FUNCTIONS: dict[Op, Callable[..., Array]] = {
    Op.ADD: np.add,
    Op.SUBTRACT: np.subtract,
    Op.MULTIPLY: np.multiply,
    Op.DIVIDE: np.divide,
    Op.REMAINDER: np.fmod,
    Op.SQRT: np.sqrt,
    Op.MAXIMUM: _maximum,
    Op.MINIMUM: _minimum,
    Op.NEGATE: np.negative,
    Op.ABS: np.abs,
    Op.SIGN: _sign,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.ROUND_NEAREST_AFZ: _round_half_away,
    Op.ROUND_NEAREST_EVEN: np.rint,
    Op.REAL: np.real,
    Op.IMAG: np.imag,
}

# Computed in a wider type, so that their own error is lost in the final rounding.
FUNCTIONS: dict[Op, Callable[..., Array]] = {
    Op.RSQRT: lambda x: 1 / np.sqrt(x),
    Op.CBRT: np.cbrt,
    Op.POWER: _power,
    Op.EXPONENTIAL: np.exp,
    Op.EXPONENTIAL_MINUS_ONE: np.expm1,
    Op.LOG: np.log,
    Op.LOG_PLUS_ONE: np.log1p,
    Op.LOGISTIC: _logistic,
    Op.SINE: np.sin,
    Op.COSINE: np.cos,
    Op.TAN: np.tan,
    Op.TANH: np.tanh,
    Op.ATAN2: np.arctan2,
    Op.ERF: _erf,
    Op.ACOS: np.arccos,
    Op.ACOSH: np.arccosh,
    Op.ASIN: np.arcsin,
    Op.ASINH: np.arcsinh,
    Op.ATANH: np.arctanh,
    Op.COSH: np.cosh,
    Op.SINH: np.sinh,
}
