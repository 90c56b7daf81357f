"""Conversions between element types, each rounding once."""

from __future__ import annotations

from functools import cache

import numpy as np

from hlow.ir import DType, Shape
from hlow.ir.trees import Array

_WIDE = {"p": np.int64, "s": np.int64, "u": np.uint64, "f": np.float64, "c": np.complex128}
_element_type = cache(DType.of)


def dtype_of(x: Array) -> DType:
    return _element_type(x.dtype)


def widened(x: Array) -> Array:
    """The same numbers in the widest type of their kind."""
    return x.astype(_WIDE[dtype_of(x).kind], copy=False)


def narrowed(x: Array, dtype: DType) -> Array:
    """Numbers of `dtype`'s kind, brought to it from a wider type: integers wrap and floats round."""
    if dtype.is_narrow_float:
        x = _f32_rounded_to_odd(x)  # ml_dtypes would round to the nearest f32 first
    if dtype is DType.F8E8M0FNU:  # before 0.7, ml_dtypes rounds up whatever is above this type's least number
        x = np.where((x > 0) & (x < 1.5 * 2.0**-127), np.float32(2.0**-127), x)
    return np.asarray(x).astype(dtype.numpy, copy=False)


def made_odd(rounded: Array, error: Array) -> Array:
    """`rounded + error`, rounded to odd: then a later rounding to two or more bits fewer is that of the exact sum."""
    is_even = raw_bits(rounded) & 1 == 0
    toward = np.copysign(np.inf, error).astype(rounded.dtype)
    return np.where(is_even & (abs(error) > 0), np.nextafter(rounded, toward), rounded)


def _f32_rounded_to_odd(x: Array) -> Array:
    nearest = np.asarray(x).astype(np.float32)
    return made_odd(nearest, x - nearest)


def convert(x: Array, dtype: DType) -> Array:
    source = dtype_of(x)
    if source is dtype:
        return x
    if dtype is DType.PRED:
        return np.asarray(widened(x).real != 0)
    if dtype.is_complex:
        return x.astype(dtype.numpy) if source.is_complex else convert(x, dtype.real).astype(dtype.numpy)
    wide = widened(x).real
    if dtype.is_integer:
        return _saturated(wide, dtype) if source.kind in "fc" else narrowed(wide, dtype)
    if source.kind in "fc" or dtype is DType.F64:
        return narrowed(wide, dtype)
    low = wide & 0xFFFFFFFF  # each half of a 64-bit integer is exact in f64
    return narrowed(made_odd(*two_sum((wide - low).astype(np.float64), low.astype(np.float64))), dtype)


def two_sum(x: Array, y: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what the rounding lost."""
    total = x + y
    y_part = total - x
    return total, (x - (total - y_part)) + (y - y_part)


def _saturated(x: Array, dtype: DType) -> Array:
    too_large = x >= float(dtype.max + 1)  # `max` itself may not be a float
    inside: Array = np.where(too_large | np.isnan(x), 0, np.maximum(x, dtype.min)).astype(_WIDE[dtype.kind])
    return narrowed(np.where(too_large, dtype.max, inside), dtype)


def raw_bits(x: Array) -> Array:
    return np.asarray(x).view(f"u{x.dtype.itemsize}")


def bitcast_convert(x: Array, result: Shape) -> Array:
    source, dtype = dtype_of(x), result.dtype
    if source.bits == dtype.bits:
        return (x if dtype.bits >= 8 else np.asarray(raw_bits(x) & ((1 << dtype.bits) - 1))).view(dtype.numpy)
    # Bit by bit, lowest first, since an element of under 8 bits has a byte to itself.
    octets = np.ascontiguousarray(x).view(np.uint8).reshape(x.size, source.itemsize)
    bits = np.unpackbits(octets, axis=1, count=source.bits, bitorder="little").reshape(result.size, dtype.bits)
    return np.packbits(bits, axis=1, bitorder="little").view(dtype.numpy).reshape(result.dims)


def _with_ieee_layout(x: Array) -> Array:
    """Floats of 8 bits and fewer spell NaN, infinity and zero in several ways, so they go by way of f32."""
    return x if dtype_of(x).bits >= 16 else x.astype(np.float32)


def total_order_key(x: Array) -> Array:
    """Integers that order as `x` does, with -NaN < -inf < -0 < 0 < inf < NaN."""
    if not dtype_of(x).is_float:
        return widened(x)
    x = _with_ieee_layout(x)
    bits = x.view(f"i{x.itemsize}")
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    carrier = _with_ieee_layout(x)
    info, bits = dtype_of(carrier).finfo, raw_bits(carrier)
    if (dropped := info.nmant - mantissa_bits) > 0:
        bits = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped << dropped
    rounded = widened(np.asarray(bits).view(carrier.dtype))
    if exponent_bits < dtype_of(x).finfo.nexp:
        bias = (1 << (exponent_bits - 1)) - 1
        size = np.where(abs(rounded) < 2.0 ** (1 - bias), 0, abs(rounded))  # the narrower format has no subnormals
        rounded = np.copysign(np.where(size >= 2.0 ** (bias + 1), np.inf, size), rounded)
    return np.where(np.isnan(carrier), x, narrowed(rounded, dtype_of(x)))
