"""Decompositions of exp2 and log2, which StableHLO has and HLO lacks."""

from __future__ import annotations

import math

import numpy as np

from hlow.ir import DType, Node, Op, build, make


def exp2(x: Node) -> Node:
    return make(Op.POWER, x.filled(2), x)


def log2(x: Node) -> Node:
    """With x = m * 2^e and m near 1, this is e + log(m) / log(2): exact at every power of two."""
    if x.dtype.is_complex:
        z = make(Op.LOG, x)
        return make(Op.COMPLEX, *(make(part, z) * math.log2(math.e) for part in (Op.REAL, Op.IMAG)))
    if x.dtype.is_narrow_float:
        return build.convert(log2(build.convert(x, DType.F32)), x.dtype)
    digits, integer = x.dtype.finfo.nmant, DType.integer(x.dtype.bits, signed=True)
    is_subnormal, is_ordinary = x < x.dtype.finfo.smallest_normal, (x > 0) & (x < math.inf)
    bits = build.reinterpret(build.select(is_subnormal, x * 2.0**digits, x), integer)
    lowest_mantissa = np.array(math.sqrt(0.5), x.dtype.numpy).view(integer.numpy)
    exponent = (bits - lowest_mantissa).apply(Op.SHIFT_RIGHT_ARITHMETIC, digits)
    mantissa = build.reinterpret(bits - (exponent << digits), x.dtype)
    whole = build.convert(build.select(is_subnormal, exponent - digits, exponent), x.dtype)
    # Where the log is infinite or NaN, `whole` changes nothing.
    return whole + make(Op.LOG, build.select(is_ordinary, mantissa, x)) * math.log2(math.e)
