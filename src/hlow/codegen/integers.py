"""Integer ops whose edge cases LLVM leaves undefined, or lacks, with the meaning that XLA gives them."""

from __future__ import annotations

from collections.abc import Callable

from hlow.codegen.convert import convert
from hlow.ir.dtypes import F32, F64, S32, U64, DType
from hlow.llvm.builder import kernel_of
from hlow.llvm.values import Value


def signed(x: Value) -> Value:
    return x.bitcast(DType.integer(x.dtype.bits, signed=True))


def unsigned(x: Value) -> Value:
    return x.bitcast(DType.integer(x.dtype.bits, signed=False))


def divide(x: Value, y: Value) -> Value:
    """x / 0 is -1, and MIN / -1 is MIN."""
    return x // y if _is_safe_divisor(y) else x.kernel.select(y.eq(0), -1, _quotient(x, y))


def remainder(x: Value, y: Value) -> Value:
    """x % 0 is x, and MIN % -1 is 0."""
    return x % y if _is_safe_divisor(y) else x - _quotient(x, y) * y


def _is_safe_divisor(y: Value) -> bool:
    return y.constant is not None and int(y.constant) not in (0, -1)


def _quotient(x: Value, y: Value) -> Value:
    # x86 traps where LLVM is undefined. A select computes both of its arms, so the divisor is made safe beforehand.
    dtype, traps = x.dtype, y.eq(0)
    if dtype.is_signed:
        traps |= x.eq(dtype.min) & y.eq(-1)
    y = x.kernel.select(traps, 1, y)
    if y.lanes == 1 or dtype.bits == 64:
        return x // y
    # No CPU divides vectors of integers. With 8 bits to spare, a float quotient cannot round up to a whole number.
    real, whole = (F64, dtype) if dtype.bits == 32 else (F32, S32)
    return (convert(x, real) / convert(y, real)).cast(whole).cast(dtype)


def multiply_high(x: Value, y: Value) -> Value:
    dtype = x.dtype
    if dtype.bits < 64:
        double = DType.integer(2 * dtype.bits, signed=dtype.is_signed)
        return ((x.cast(double) * y.cast(double)) >> dtype.bits).cast(dtype)
    (x_high, x_low), (y_high, y_low) = ((v.bitcast(U64) >> 32, v.bitcast(U64) & 0xFFFF_FFFF) for v in (x, y))
    first = x_high * y_low + ((x_low * y_low) >> 32)
    second = x_low * y_high + (first & 0xFFFF_FFFF)
    high = (x_high * y_high + (first >> 32) + (second >> 32)).bitcast(dtype)
    return high - ((x >> 63) & y) - ((y >> 63) & x) if dtype.is_signed else high


def power(x: Value, y: Value) -> Value:
    """By repeated squaring. Under a negative exponent only 1 and -1 give anything but 0."""
    k = kernel_of(x)
    if y.constant is not None and int(y.constant) >= 0:
        return whole_power(x, int(y.constant))
    x, y = k.unify(x, y)
    one = k.constant(1, x.dtype, x.lanes)
    if x.dtype.is_signed:
        one, y = k.select((y < 0) & abs(x).ne(1), 0, one), k.select(y < 0, y & 1, y)
    result, square, exponent = k.variable(one), k.variable(x), k.variable(y)
    with k.repeat() as leave_if:
        so_far, factor, rest = result.get(), square.get(), exponent.get()
        leave_if(~k.any(rest.ne(0)))
        result.set(k.select((rest & 1).ne(0), so_far * factor, so_far))
        square.set(factor * factor)
        exponent.set(rest >> 1)
    return result.get()


def whole_power(x: Value, n: int) -> Value:
    result = x if n else x.kernel.constant(1, x.dtype)
    for bit in f"{n:b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result


def shift_left(x: Value, y: Value) -> Value:
    return _shifted_out(x, y, lambda x, y: x << y)


def shift_right_logical(x: Value, y: Value) -> Value:
    return _shifted_out(x, y, lambda x, y: x >> y)


def shift_right_arithmetic(x: Value, y: Value) -> Value:
    most = x.dtype.bits - 1
    distance = y if _is_safe_shift(y) else x.kernel.min(unsigned(y), most)
    return (signed(x) >> signed(distance)).bitcast(x.dtype)


def _is_safe_shift(y: Value) -> bool:
    return y.constant is not None and 0 <= int(y.constant) < y.dtype.bits


def _shifted_out(x: Value, y: Value, shift: Callable[[Value, Value], Value]) -> Value:
    """An oversized shift leaves zeros."""
    shifted = shift(unsigned(x), unsigned(y)).bitcast(x.dtype)
    return shifted if _is_safe_shift(y) else x.kernel.select(unsigned(y) < x.dtype.bits, shifted, 0)


def sign(x: Value) -> Value:
    k = x.kernel
    return k.min(k.max(x, -1) if x.dtype.is_signed else x, 1)
