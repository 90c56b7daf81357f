"""HLO's convert between real types: one rounding to nearest even, with no branch and no library call.

A narrow float is held as its bits and computed on as f32. Overflow and NaN go where ml_dtypes sends them.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from hlow.ir.dtypes import BF16, F16, F32, F64, PRED, S32, U16, U32, DType
from hlow.ir.records import NamedTuple
from hlow.llvm.values import Value, type_text

_E8M0 = DType.F8E8M0FNU  # a bare exponent: no sign, no zero and no subnormals


def convert(x: Value, dtype: DType) -> Value:
    if x.dtype is dtype:
        return x
    x = widen(x)
    if dtype is PRED:
        return x.ne(0)
    if dtype.is_narrow_float:
        return narrow(_f32_rounded_to_odd(x, dtype), dtype)
    if x.dtype.is_float and dtype.is_integer:
        return _saturated(x, dtype)
    return (x.cast(S32) if dtype.is_float and x.dtype.bits < 32 else x).cast(dtype)


def bits_of(x: Value, *, signed: bool = True) -> Value:
    """A float's bits, as an integer."""
    return x.bitcast(DType.integer(8 * x.dtype.itemsize, signed=signed))


def widen(x: Value) -> Value:
    """A narrow float as f32; any other value as it is."""
    k, dtype = x.kernel, x.dtype
    if not dtype.is_narrow_float:
        return x
    if x.constant is not None:
        return k.constant(np.asarray(x.constant, dtype.numpy).astype(np.float32)[()], F32, x.lanes)
    if (known := k.known.get(_widening(x))) is not None and known.scope.is_open:
        return known
    if dtype is BF16:
        return (x.bitcast(U16).cast(U32) << 16).bitcast(F32)
    if dtype is F16 and k.target.converts_f16:
        if x.lanes == 1 and k.target.is_x86:  # LLVM would insert it into a used register, and so chain the trips
            return widen(x.splat(4)).lane(0)
        half = _native(x, "half")
        as_half = k.pure(dtype, x.lanes, f"bitcast {x} to {half}", x)
        return k.pure(F32, x.lanes, f"fpext {half} {as_half.name} to {type_text(F32, x.lanes)}", as_half)
    code = bits_of(x, signed=False).cast(S32)
    if dtype is _E8M0:
        return k.select(code.eq(0xFF), np.nan, k.max(code << 23, 1 << 22).bitcast(F32))
    return _decoded(code, _format(dtype))


def narrow(x: Value, dtype: DType, *, is_exact: bool = False, has_short_nans: bool = False) -> Value:
    """An f32 rounded to a narrow float.

    `is_exact` promises that it needs no rounding, and `has_short_nans` that any NaN came from a narrow operand or
    from a CPU's own arithmetic, so that its low bits are zero and cannot carry.
    """
    k = x.kernel
    if dtype is BF16 and not k.target.triple.startswith("nvptx"):
        x = x if is_exact else _rounded_to_bf16(x, has_short_nans and not k.target.is_gpu)
        result, is_exact = (x.bitcast(U32) >> 16).cast(U16).bitcast(BF16), True
    elif dtype is BF16 or (dtype is F16 and k.target.converts_f16):
        native = _native(x, "half" if dtype is F16 else "bfloat")
        rounded = k.pure(dtype, x.lanes, f"fptrunc {x} to {native}", x)
        result = k.pure(dtype, x.lanes, f"bitcast {native} {rounded.name} to {rounded.type}", rounded)
    else:
        code = _nearest_exponent(x) if dtype is _E8M0 else _encoded(x, _format(dtype))
        result = code.cast(DType.integer(8 * dtype.itemsize, signed=False)).bitcast(dtype)
    if is_exact:  # so a chain of ops stays in f32 registers, and the packing in between is dead code
        k.known[_widening(result)] = x
    return result


def reduce_precision(x: Value, *, exponent_bits: int, mantissa_bits: int) -> Value:
    k = x.kernel
    carrier = x if x.dtype.bits >= 16 else widen(x)  # smaller floats spell NaN and infinity in several ways
    dropped = carrier.dtype.finfo.nmant - mantissa_bits
    rounded = carrier
    if dropped > 0:
        rounded = (_plus_half(bits_of(carrier), dropped) & -(1 << dropped)).bitcast(carrier.dtype)
    rounded = widen(rounded)
    if exponent_bits < x.dtype.finfo.nexp:
        bias, size = (1 << (exponent_bits - 1)) - 1, abs(rounded)
        size = k.select(size >= 2.0 ** (bias + 1), np.inf, k.select(size < 2.0 ** (1 - bias), 0, size))
        rounded = k.intrinsic("copysign", size, rounded)
    return k.select(widen(x).ne(widen(x)), x, convert(rounded, x.dtype))


def _widening(x: Value) -> str:
    return f"widen {x.dtype} {x.name}"


def _native(x: Value, scalar: str) -> str:
    return scalar if x.lanes == 1 else f"<{x.lanes} x {scalar}>"


def _plus_half(bits: Value, dropped: int) -> Value:
    """Bits that are rounded to nearest even once the lowest `dropped` are cut off."""
    return bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)


def _rounded_to_bf16(x: Value, has_short_nans: bool) -> Value:
    bits = x.bitcast(U32)
    rounded = _plus_half(bits, 16)
    if not has_short_nans:
        rounded = x.kernel.select(x.ne(x), bits | 0x0040_0000, rounded)
    return (rounded & 0xFFFF_0000).bitcast(F32)


def _f32_rounded_to_odd(x: Value, goal: DType) -> Value:
    """An f32 that rounds to `goal` as `x` itself would: where bits are lost, its last bit is set."""
    k = x.kernel
    if not x.dtype.is_float:
        if x.dtype.bits < 32 or float(goal.finfo.max) < 2**23:  # exact in f32, or else sure to overflow
            return convert(x, F32)
        if x.dtype.bits == 64:  # the 11 bits that an f64 may lack become a sticky bit, just above them
            is_long = x >= 2**53
            if x.dtype.is_signed:
                is_long |= x <= -(2**53)
            x = k.select(is_long, (x | ((x & 0x7FF) + 0x7FF)) & ~0x7FF, x)
        x = x.cast(F64)
    if x.dtype is F32:
        return x
    nearest = x.cast(F32)
    size, rounded_size = abs(x), abs(nearest.cast(F64))
    grew, shrank = rounded_size > size, rounded_size < size
    return ((bits_of(nearest) - grew.cast(S32)) | (grew | shrank).cast(S32)).bitcast(F32)


def _saturated(x: Value, dtype: DType) -> Value:
    k = x.kernel
    inside = k.max(k.select(x.eq(x), x, 0), dtype.min) if dtype.is_signed else k.max(x, 0)
    if dtype.bits < 32:
        return k.min(inside, dtype.max).cast(S32).cast(dtype)
    return k.select(x >= float(dtype.max + 1), dtype.max, inside.cast(dtype))  # `max` itself may not be a float


class _NarrowFormat(NamedTuple):
    """A narrow float's layout. A code is the bits of a positive number."""

    mantissa_bits: int
    least_exponent: int  # of a normal number
    sign: int
    largest: int  # finite code
    overflow: int  # the code that infinity converts to
    nan: int
    has_infinity: bool
    has_negative_zero: bool  # if not, those bits are the only NaN

    @property
    def dropped(self) -> int:
        return 23 - self.mantissa_bits

    @property
    def rebias(self) -> int:
        """What a normal code lacks of an f32's exponent."""
        return (126 + self.least_exponent) << self.mantissa_bits


@cache
def _format(dtype: DType) -> _NarrowFormat:
    info = dtype.finfo
    numbers = np.array([info.max, np.inf, np.nan, -0.0], np.float32).astype(dtype.numpy)
    largest, overflow, nan, negative_zero = numbers.view(f"u{dtype.itemsize}").tolist()
    has_infinity = float(numbers[1]) == np.inf
    sign = 1 << (dtype.bits - 1)
    return _NarrowFormat(info.nmant, info.minexp, sign, largest, overflow, nan, has_infinity, negative_zero != 0)


def _decoded(bits: Value, form: _NarrowFormat) -> Value:
    k, code = bits.kernel, bits & (form.sign - 1)
    is_negative = bits >= form.sign
    subnormal = code.cast(F32) * 2.0 ** (form.least_exponent - form.mantissa_bits)
    size = k.select(code < (1 << form.mantissa_bits), subnormal, ((code + form.rebias) << form.dropped).bitcast(F32))
    size = k.select(code > form.largest if form.has_negative_zero else bits.eq(form.nan), np.nan, size)
    if form.has_infinity:
        size = k.select(code.eq(form.overflow), np.inf, size)
    return k.select(is_negative, -size, size)


def _encoded(x: Value, form: _NarrowFormat) -> Value:
    k, size = x.kernel, abs(x)
    normal = (_plus_half(bits_of(size), form.dropped) >> form.dropped) - form.rebias
    # Adding a number whose last bit is worth one subnormal step has the hardware round.
    step = k.constant(2.0 ** (form.least_exponent + form.dropped), F32)
    subnormal = bits_of(size + step) - bits_of(step)
    code = k.select(size < 2.0**form.least_exponent, subnormal, k.min(normal, form.overflow))
    code = k.select(x.ne(x), form.nan, code)
    is_negative = bits_of(x) < 0
    if not form.has_negative_zero:
        is_negative &= (code & (form.sign - 1)).ne(0)
    return k.select(is_negative, code ^ form.sign, code)


def _nearest_exponent(x: Value) -> Value:
    """The code of the nearest power of two, with ties going up."""
    k, bits = x.kernel, x.bitcast(U32)
    # The least, 2^-127, is a subnormal f32: halfway from it to the next is 0x60_0000.
    code = k.select(bits < 0x60_0000, 0, (bits + 0x40_0000) >> 23)
    return k.select(x > 0, code, 0xFF)
