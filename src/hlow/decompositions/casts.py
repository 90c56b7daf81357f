"""Ops that depend on how a number is held: bitcasts between widths, neighbouring floats, stochastic rounding."""

from __future__ import annotations

import math
from functools import reduce

from hlow.decompositions.floats import bits_of, cases, check_float, floor, is_finite, is_nan, with_sign_of
from hlow.ir import Node, Op, Shape, build
from hlow.ir.build import convert, reinterpret, select
from hlow.ir.dtypes import F16, F32, PRED, U8, U16, DType
from hlow.ir.library_calls import as_pairs, from_pairs
from hlow.ir.slices import take


def _six_bit_layout(dtype: DType) -> tuple[int, float]:
    """No integer has six bits, so such a float goes by way of an f16, scaled until their fields line up."""
    return F16.finfo.nmant - dtype.finfo.nmant, 2.0 ** (F16.finfo.minexp - dtype.finfo.minexp)


def to_bits(x: Node) -> Node:
    """The bits of a real element, at the low end of an unsigned integer."""
    if x.dtype is PRED:
        return convert(x, U8)
    if x.dtype.bits != 6:
        return bits_of(x)
    shift, scale = _six_bit_layout(x.dtype)
    bits = bits_of(convert(convert(x, F32) * scale, F16))
    return convert((bits >> 10 & 32) | (bits >> shift & 31), U8)


def from_bits(bits: Node, dtype: DType) -> Node:
    """The real element that the low bits of an unsigned integer spell."""
    if dtype is PRED:
        return (bits & 1).ne(0)
    if dtype.bits != 6:
        return reinterpret(convert(bits, DType.integer(dtype.bits, signed=False)), dtype)
    shift, scale = _six_bit_layout(dtype)
    bits = convert(bits, U16)
    return convert(convert(reinterpret((bits & 32) << 10 | (bits & 31) << shift, F16), F32) / scale, dtype)


def bitcast(x: Node, result: Shape) -> Node:
    """The same bits in another shape and type, little-endian, using only bitcasts between real types of one width."""
    if x.dtype.is_complex:
        return bitcast(as_pairs(x), result)
    if result.dtype.is_complex:
        return from_pairs(bitcast(x, Shape(result.dtype.real, (*result.dims, 2))))
    old, new = x.dtype.bits, result.dtype.bits
    if old == new:
        return build.reshape(reinterpret(x, result.dtype), result.dims)
    bits = to_bits(x)
    if old > new:
        dims, rank = (*x.dims, old // new), len(x.dims)
        bits = build.broadcast(bits, dims, range(rank)) >> build.iota(dims, rank, bits.dtype) * new
        return build.reshape(from_bits(bits, result.dtype), result.dims)
    wide = DType.integer(max(new, 8), signed=False)
    runs = build.reshape(bits, (*result.dims, new // old))
    fields = [convert(take(runs, -1, i), wide) << i * old for i in range(new // old)]
    return from_bits(reduce(lambda x, y: x | y, fields), result.dtype)


def _neighbour(magnitude: Node, up: Node) -> Node:
    """The float just above a number that is not negative, or just below."""
    dtype = magnitude.dtype
    if dtype.bits >= 16:
        bits = bits_of(magnitude)
        return reinterpret(select(up, bits + 1, bits - 1), dtype)
    # The narrowest floats differ in what their top codes mean, so these step by arithmetic.
    a, info = convert(magnitude, F32), dtype.finfo
    binade = reinterpret(select(up, bits_of(a), bits_of(a) - 1) & 0x7F80_0000, F32)
    step = (binade * float(info.eps)).apply(Op.MAXIMUM, float(info.smallest_subnormal))
    return convert(select(up, a + step, (a - step).apply(Op.MINIMUM, float(info.max))), dtype)


def next_after(x: Node, toward: Node) -> Node:
    check_float(x)
    wide = x.dtype.accumulator
    a, b = convert(x, wide), convert(toward, wide)
    outward = a.eq(0) | (a < b).eq(a > 0)
    stepped = with_sign_of(select(a.eq(0), b, a), convert(_neighbour(abs(x), outward), wide))
    return cases(is_nan(x), x, is_nan(toward) | a.eq(b), toward, convert(stepped, x.dtype))


def stochastic_convert(node: Node) -> Node:
    """Round away from zero where the random bits, read as a fraction of 1, are below the fraction to be dropped."""
    x, random = node.operands
    x, dtype = convert(x, x.dtype.accumulator), node.dtype.real
    if dtype.is_float and dtype.bits >= x.dtype.bits:
        return convert(x, node.dtype)
    a = abs(x)
    if dtype.is_float:
        nearest = convert(a.apply(Op.MINIMUM, float(dtype.finfo.max)), dtype)
        above = convert(nearest, x.dtype) > a
        other = _neighbour(nearest, ~above)
        low, high = convert(select(above, other, nearest), x.dtype), convert(select(above, nearest, other), x.dtype)
        in_range = a < float(dtype.finfo.max)
    else:
        low, in_range = floor(a), is_finite(a)
        high = low + 1
    threshold = convert((a - low) / (high - low) * math.ldexp(1, random.dtype.bits), random.dtype)
    return convert(select(in_range, with_sign_of(x, select(random < threshold, high, low)), x), node.dtype)
