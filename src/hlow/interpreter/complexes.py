"""Elementwise ops on complex numbers. NumPy's own follow C99; these are the ones that it lacks or cuts corners on."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hlow.interpreter import floats
from hlow.ir import Op
from hlow.ir.trees import Array


def pair(real: Array, imaginary: Array) -> Array:
    """Not `real + 1j * imaginary`, which turns an infinity into NaN and loses a zero's sign."""
    z = np.empty(np.broadcast(real, imaginary).shape, np.result_type(real, np.complex64))
    z.real, z.imag = real, imaginary
    return z


def compare(holds: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    """By real parts first."""
    return np.where(x.real == y.real, holds(x.imag, y.imag), holds(x.real, y.real))


def _maximum(x: Array, y: Array) -> Array:
    return np.where(compare(np.less, x, y), y, x)


def _minimum(x: Array, y: Array) -> Array:
    return np.where(compare(np.less, y, x), y, x)


def _multiply(x: Array, y: Array) -> Array:
    return pair(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


def _scaled(z: Array, factor: Array | float) -> Array:
    return pair(z.real * factor, z.imag * factor)


def _direction(z: Array) -> Array:
    """Of an infinite number: 1 for each infinite part and 0 for any other, with their signs."""
    return pair(np.copysign(np.isinf(z.real), z.real), np.copysign(np.isinf(z.imag), z.imag))


def _divide(x: Array, y: Array) -> Array:
    quotient = x / y
    # C99's Annex G recovers the infinities and zeros that the formula turns into NaN.
    is_lost = np.isnan(quotient.real) & np.isnan(quotient.imag)
    cases = [y == 0, is_lost & np.isinf(x) & np.isfinite(y), is_lost & np.isfinite(x) & np.isinf(y)]
    recovered = [
        _scaled(x, np.copysign(np.inf, y.real)),
        _scaled(_multiply(_direction(x), np.conj(y)), np.inf),
        _scaled(_multiply(x, np.conj(_direction(y))), 0.0),
    ]
    return np.select(cases, recovered, quotient)


def _sign(z: Array) -> Array:
    unit = pair(z.real / abs(z), z.imag / abs(z))
    return np.where(np.isnan(z), complex(np.nan, np.nan), np.where(z == 0, z, unit))


def _rsqrt(z: Array) -> Array:
    root = np.sqrt(z)
    inverse = pair(root.real / abs(z), -root.imag / abs(z))
    return np.select([z == 0, np.isinf(z)], [complex(np.inf, np.nan), 0], inverse)


def _cbrt(z: Array) -> Array:
    size, angle = np.cbrt(abs(z)), np.angle(z) / 3
    return pair(size * np.cos(angle), np.where(angle == 0, angle, size * np.sin(angle)))


def _expm1(z: Array) -> Array:
    x, y, far = z.real, z.imag, np.exp(z)
    near = np.expm1(x) * np.cos(y) - 2 * np.sin(y / 2) ** 2
    return pair(np.where(abs(x) < 1, near, far.real - 1), far.imag)


def _log1p(z: Array) -> Array:
    x, y, far = z.real, z.imag, np.log(pair(1 + z.real, z.imag))
    return pair(np.where(abs(z) < 0.5, np.log1p(x * (2 + x) + y * y) / 2, far.real), far.imag)


def _logistic(z: Array) -> Array:
    is_left = z.real < 0
    small = np.exp(np.where(is_left, z, -z))
    return _divide(np.where(is_left, small, 1), 1 + small)


def _power(x: Array, y: Array) -> Array:
    return np.where((y == 0) | (x == 1), 1, np.power(x, y))


def _atan2(y: Array, x: Array) -> Array:
    turn = np.log(_divide(pair(x.real - y.imag, x.imag + y.real), np.sqrt(x * x + y * y)))
    return pair(turn.imag, -turn.real)


FUNCTIONS: dict[Op, Callable[..., Array]] = {
    **floats.EXACT_FUNCTIONS,
    **floats.FUNCTIONS,
    Op.MULTIPLY: _multiply,
    Op.DIVIDE: _divide,
    Op.MAXIMUM: _maximum,
    Op.MINIMUM: _minimum,
    Op.SIGN: _sign,
    Op.RSQRT: _rsqrt,
    Op.CBRT: _cbrt,
    Op.POWER: _power,
    Op.EXPONENTIAL_MINUS_ONE: _expm1,
    Op.LOG_PLUS_ONE: _log1p,
    Op.LOGISTIC: _logistic,
    Op.ATAN2: _atan2,
}
