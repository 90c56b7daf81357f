"""Powers and roots."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from hlow.codegen.integers import whole_power
from hlow.codegen.math import coefficients
from hlow.codegen.math.basics import FORMATS, as_exponent, flipped, fused, multiply_add, polynomial, sign_bit
from hlow.codegen.math.exponentials import exp
from hlow.codegen.math.logarithms import decomposed, extended_log, with_edges
from hlow.ir.dtypes import F32
from hlow.llvm.values import Value


def power(x: Value, y: Value) -> Value:
    """C's pow."""
    if y.constant is not None and math.isfinite(y.constant):
        return _constant_power(x, float(np.asarray(y.constant, y.dtype.numpy)))
    k = x.kernel
    x, y = k.unify(x, y)
    size = k.select(y.eq(0) | abs(x).eq(1), 1, _positive_power(abs(x), y, is_finest=True))
    is_whole, half = k.intrinsic("trunc", y).eq(y), y * 0.5
    is_odd = is_whole & k.intrinsic("trunc", half).ne(half)
    return k.select(_is_finite_negative(x) & ~is_whole, np.nan, k.select(is_odd, flipped(size, sign_bit(x)), size))


def rsqrt(x: Value) -> Value:
    return 1 / _sqrt(x)


def cbrt(x: Value) -> Value:
    k, form = x.kernel, FORMATS[x.dtype]
    mantissa, exponent = decomposed(abs(x))
    rounder = form.rounder + form.bias
    third = multiply_add(exponent, 1 / 3, rounder)
    rest = multiply_add(third - rounder, -3, exponent)
    w = mantissa * as_exponent(rest + rounder)
    root = polynomial(w, coefficients.CBRT)
    for _ in range(2 if x.dtype is F32 else 3):  # Newton's method
        square = root * root
        root += multiply_add(-square, root, w) / (square * 3)
    return k.select((abs(x) > 0) & (abs(x) < np.inf), flipped(root * as_exponent(third), sign_bit(x)), x)


def _constant_power(x: Value, y: float) -> Value:
    if y in _SHORTCUTS:
        return _SHORTCUTS[y](x)
    # An error in the mantissa's logarithm is magnified by y alone, however large the exponent.
    size = _positive_power(abs(x), x.kernel.constant(y, x.dtype), is_finest=abs(y) > 32)
    if y != math.floor(y):
        return x.kernel.select(_is_finite_negative(x), np.nan, size)
    return flipped(size, sign_bit(x)) if y % 2 else size


def _positive_power(x: Value, y: Value, *, is_finest: bool) -> Value:
    high, low = extended_log(x, is_finest=is_finest)
    product = with_edges(high, x) * y
    return exp(product, multiply_add(low, y, fused(high, y, -product)))


def _is_finite_negative(x: Value) -> Value:
    return (x < 0) & (x > -np.inf)


def _sqrt(x: Value) -> Value:
    return x.kernel.intrinsic("sqrt", x)


def _base_of_root(x: Value) -> Value:
    """Unlike sqrt, pow takes -0 for 0 and -inf for inf."""
    return x.kernel.select(x.eq(-np.inf), np.inf, x + 0)


def _times_root(x: Value) -> Value:
    return x * _sqrt(x)


# Each rounds few enough times to keep the bound, and none overflows or underflows before its result does.
_SHORTCUTS: dict[float, Callable[[Value], Value]] = {
    **{n: partial(whole_power, n=n) for n in range(5)},
    -1: lambda x: 1 / x,
    -2: lambda x: whole_power(1 / x, 2),
    0.5: lambda x: _sqrt(_base_of_root(x)),
    -0.5: lambda x: rsqrt(_base_of_root(x)),
    1.5: lambda x: _times_root(_base_of_root(x)),
    -1.5: lambda x: _times_root(1 / (x + 0)),
}
