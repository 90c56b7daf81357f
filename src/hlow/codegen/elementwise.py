"""Each real elementwise op, defined once for scalars and vectors on every target. In XLA: ElementalIrEmitter."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hlow.codegen import integers
from hlow.codegen.convert import bits_of, convert, narrow, reduce_precision, widen
from hlow.ir import DType, Node, Op
from hlow.ir.dtypes import BF16, F64, PRED, U8
from hlow.llvm.builder import Kernel
from hlow.llvm.values import Value


def emit_elementwise(k: Kernel, node: Node, operands: Sequence[Value]) -> Value:
    match node.op:
        case Op.CONVERT:
            return convert(operands[0], node.dtype)
        case Op.BITCAST_CONVERT:
            return bitcast_convert(operands[0], node.dtype)
        case Op.ARITHMETIC_FENCE:
            return operands[0]
        case Op.COMPARE:
            x, y = operands
            return compare(x, y, node.attrs["direction"], total_order=node.attrs["type"] == "TOTALORDER")
        case Op.REDUCE_PRECISION:
            return reduce_precision(operands[0], **node.attrs)
    return apply(node.op, *operands)


def apply(op: Op, *values: Value) -> Value:
    """An op that has no attributes. Scalars may be mixed with vectors."""
    dtype = values[-1].dtype
    if dtype.is_narrow_float:
        return _on_narrow_floats(op, dtype, values)
    if dtype.is_float:
        return _on_floats(op)(*values)
    return (_PREDS if dtype is PRED else _INTEGERS)[op](*values)


def _on_floats(op: Op) -> Callable[..., Value]:
    if op in _FLOATS:
        return _FLOATS[op]
    from hlow.codegen.math.functions import FUNCTIONS  # slow to import, and many programs need none

    return FUNCTIONS[op]


def compare(x: Value, y: Value, direction: str, *, total_order: bool = False) -> Value:
    key = order_key if total_order else widen
    return _DIRECTIONS[direction](key(x), key(y))


def order_key(x: Value) -> Value:
    """An integer that orders as `x` does, with -NaN < -inf < -0 < 0 < inf < NaN."""
    if not x.dtype.is_float:
        return x
    # Smaller floats spell NaN and zero in several ways.
    return ordered_bits(bits_of(x if x.dtype.bits >= 16 else widen(x)))


def ordered_bits(bits: Value) -> Value:
    """Between a float's bits and a signed integer that sorts as the float does, in either direction."""
    return bits ^ (integers.unsigned(bits >> (bits.dtype.bits - 1)) >> 1).bitcast(bits.dtype)


def bitcast_convert(x: Value, dtype: DType) -> Value:
    """Between types of one width. A float of under 8 bits is held in a byte, and an integer is not."""
    if dtype.bits >= 8 or dtype.is_float == x.dtype.is_float:
        return x.bitcast(dtype)
    return integers.unsigned(x).cast(U8).bitcast(dtype) if dtype.is_float else x.bitcast(U8).cast(dtype)


def _on_narrow_floats(op: Op, dtype: DType, values: Sequence[Value]) -> Value:
    """Compute in f32 and round. Rounding twice does no harm to + - * / and sqrt, since f32 has twice the bits."""
    if op is Op.SELECT and (dtype is not BF16 or values[0].kernel.target.is_gpu):
        return _select(*values)
    if dtype is DType.F8E8M0FNU and op is not Op.IS_FINITE:  # it has no zero, so an underflow in f32 would be NaN
        return convert(_on_floats(op)(*[convert(x, F64) for x in values]), dtype)
    result = _on_floats(op)(*map(widen, values))
    if result.dtype is PRED:
        return result
    return narrow(result, dtype, is_exact=op in _EXACT and dtype.bits == 16, has_short_nans=op in _SHORT_NANS)


def _select(which: Value, x: Value, y: Value) -> Value:
    return which.kernel.select(which, x, y)


def _intrinsic(name: str, *flags: str) -> Callable[..., Value]:
    return lambda x, *others: x.kernel.intrinsic(name, x, *others, flags=flags)


def _extreme(name: str, x: Value, y: Value) -> Value:
    """IEEE's maximum or minimum: NaN wins, and -0 < 0. On x86 that is five instructions, but for a constant."""
    k = x.kernel
    x, y = (y, x) if x.constant is not None else (x, y)
    is_maximum = name == "maximum"
    if y.constant is None and k.target.is_x86 and x.lanes == y.lanes == 1:
        # LLVM would branch on a sign. The two orders differ only for zeros and NaN, whose bits are merged.
        x, y = (-x, -y) if is_maximum else (x, y)
        least = (bits_of(k.min(x, y)) | bits_of(k.min(y, x))).bitcast(x.dtype)
        return -least if is_maximum else least
    if y.constant is None or math.isnan(y.constant) or not k.target.is_x86:
        return k.intrinsic(name, x, y)
    if y.constant == 0 and (math.copysign(1, y.constant) > 0) == is_maximum:  # this zero beats the other one
        return k.select(x <= y if is_maximum else x >= y, y, x)
    return k.max(y, x) if is_maximum else k.min(y, x)


def _float_sign(x: Value) -> Value:
    return x.kernel.select(abs(x) > 0, x.kernel.intrinsic("copysign", 1, x), x)


def _round_half_away(x: Value) -> Value:
    # With a whole half, the float just below 0.5 would round up to 1.
    k, almost_half = x.kernel, 0.5 - float(x.dtype.finfo.eps) / 4
    return k.intrinsic("trunc", x + k.intrinsic("copysign", almost_half, x))


_Table = dict[Op, Callable[..., Value]]

_DIRECTIONS: dict[str, Callable[[Value, Value], Value]] = {
    "EQ": Value.eq,
    "NE": Value.ne,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
}
_BITS: _Table = {
    Op.SELECT: _select,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.NOT: operator.invert,
}
_RING: _Table = {Op.ADD: operator.add, Op.SUBTRACT: operator.sub, Op.MULTIPLY: operator.mul, Op.NEGATE: operator.neg}
_PREDS: _Table = {
    **_BITS,
    Op.ADD: operator.or_,
    Op.MAXIMUM: operator.or_,
    Op.MULTIPLY: operator.and_,
    Op.MINIMUM: operator.and_,
}
_INTEGERS: _Table = {
    **_BITS,
    **_RING,
    Op.DIVIDE: integers.divide,
    Op.REMAINDER: integers.remainder,
    Op.MULHI: integers.multiply_high,
    Op.POWER: integers.power,
    Op.MAXIMUM: lambda x, y: x.kernel.intrinsic("smax" if x.dtype.is_signed else "umax", x, y),
    Op.MINIMUM: lambda x, y: x.kernel.intrinsic("smin" if x.dtype.is_signed else "umin", x, y),
    Op.ABS: abs,
    Op.SIGN: integers.sign,
    Op.SHIFT_LEFT: integers.shift_left,
    Op.SHIFT_RIGHT_LOGICAL: integers.shift_right_logical,
    Op.SHIFT_RIGHT_ARITHMETIC: integers.shift_right_arithmetic,
    Op.POPCNT: _intrinsic("ctpop"),
    Op.COUNT_LEADING_ZEROS: _intrinsic("ctlz", "i1 false"),
}
_FLOATS: _Table = {
    **_RING,
    Op.SELECT: _select,
    Op.DIVIDE: operator.truediv,
    Op.FMA: lambda x, y, z: x.kernel.multiply_add(x, y, z),
    Op.MAXIMUM: partial(_extreme, "maximum"),
    Op.MINIMUM: partial(_extreme, "minimum"),
    Op.ABS: abs,
    Op.SIGN: _float_sign,
    Op.FLOOR: _intrinsic("floor"),
    Op.CEIL: _intrinsic("ceil"),
    Op.ROUND_NEAREST_AFZ: _round_half_away,
    Op.ROUND_NEAREST_EVEN: _intrinsic("roundeven"),
    Op.SQRT: _intrinsic("sqrt"),
    Op.IS_FINITE: lambda x: abs(x) < np.inf,
    Op.REAL: lambda x: x,
    Op.IMAG: lambda x: x.kernel.constant(0, x.dtype),
}

# Ops whose result on 16-bit floats is one already.
_EXACT = frozenset(
    {Op.SELECT, Op.NEGATE, Op.ABS, Op.SIGN, Op.MAXIMUM, Op.MINIMUM, Op.REMAINDER, Op.REAL, Op.IMAG}
    | {Op.FLOOR, Op.CEIL, Op.ROUND_NEAREST_AFZ, Op.ROUND_NEAREST_EVEN}
)
# Ops that make a NaN only by arithmetic: see `narrow`.
_SHORT_NANS = frozenset(
    {Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE, Op.SQRT, Op.RSQRT, Op.EXPONENTIAL, Op.LOGISTIC, Op.TANH}
)
