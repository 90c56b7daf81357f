"""Elementwise ops. None looks at its node's sizes, so a computation on scalars runs as well on whole arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from hlow.interpreter import casts, complexes, floats, integers
from hlow.interpreter.casts import dtype_of, narrowed, total_order_key, widened
from hlow.ir import DType, Node, Op
from hlow.ir.trees import Array

Function = Callable[..., Array]

_DIRECTIONS = {name.upper(): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_EXTENDED = {DType.F64: np.longdouble, DType.C64: np.complex128, DType.C128: np.clongdouble}


def function_of(node: Node) -> Function:
    match node.op:
        case Op.CONVERT:
            return partial(casts.convert, dtype=node.dtype)
        case Op.BITCAST_CONVERT:
            return partial(casts.bitcast_convert, result=node.shape)
        case Op.ARITHMETIC_FENCE:
            return lambda x: x
        case op if op in _UNTYPED:
            return partial(_UNTYPED[op], **node.attrs)
    return _arithmetic(node.op, node.operands[0].dtype, node.dtype)


@cache
def _arithmetic(op: Op, source: DType, result: DType) -> Function:
    if source.kind in "psu":
        if op in integers.SIZED_FUNCTIONS:
            return lambda *xs: narrowed(integers.SIZED_FUNCTIONS[op](*map(widened, xs), source.bits), result)
        return lambda *xs: narrowed(integers.FUNCTIONS[op](*map(widened, xs)), result)
    if source.is_float and op in floats.EXACT_FUNCTIONS:
        return _computed_in(np.float64 if source.bits < 32 else source.numpy.type, floats.EXACT_FUNCTIONS[op], result)
    if source.is_float:
        return _computed_in(_EXTENDED.get(source, np.float64), floats.FUNCTIONS[op], result)
    is_by_parts = op in (Op.ADD, Op.SUBTRACT)  # rounding twice would spoil these
    return _computed_in(source.numpy.type if is_by_parts else _EXTENDED[source], complexes.FUNCTIONS[op], result)


def _computed_in(wide: type, function: Function, result: DType) -> Function:
    return lambda *xs: narrowed(function(*[x.astype(wide, copy=False) for x in xs]), result)


def _compare(x: Array, y: Array, *, direction: str, type: str) -> Array:
    holds = _DIRECTIONS[direction]
    if dtype_of(x).is_complex:
        return complexes.compare(holds, x, y)
    key = total_order_key if type == "TOTALORDER" else widened
    return np.asarray(holds(key(x), key(y)))


def _clamp(low: Array, x: Array, high: Array) -> Array:
    dtype = dtype_of(x)
    return _arithmetic(Op.MINIMUM, dtype, dtype)(_arithmetic(Op.MAXIMUM, dtype, dtype)(x, low), high)


_UNTYPED: dict[Op, Function] = {
    Op.COMPARE: _compare,
    Op.SELECT: np.where,
    Op.CLAMP: _clamp,
    Op.COMPLEX: complexes.pair,
    Op.FMA: floats.fused_multiply_add,
    Op.IS_FINITE: lambda x: np.asarray(np.isfinite(widened(x))),
    Op.REDUCE_PRECISION: casts.reduce_precision,
}
