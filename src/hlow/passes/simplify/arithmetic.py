"""The algebraic simplifier's rules for elementwise ops. In XLA: AlgebraicSimplifier.

Each holds for every float: `x + 0` is not `x`, nor is `x * 0` zero.
"""

from __future__ import annotations

import math
from functools import cache

from hlow.analysis.splats import MAY_SPLAT, splat_value
from hlow.ir import DType, Node, Op, build
from hlow.ir.rewrite import Rules

rules = Rules()
_identity_of = cache(build.identity_of)


@rules.on(*(op for op in Op if op.elementwise), first=[Op.BROADCAST], last=[Op.BROADCAST])
def sink_broadcasts(node: Node) -> Node | None:
    """Run an elementwise op before a broadcast, on fewer elements.

    Before:
        b = f32[64,8] broadcast(x), dimensions={1}
        y = f32[64,8] negate(b)
    After:
        n = f32[8] negate(x)
        y = f32[64,8] broadcast(n), dimensions={1}
    """
    for x in node.operands:
        if x.op is not Op.BROADCAST:
            return None
    axes = sorted({d for x in node.operands for d in x.attrs["dimensions"]})
    dims = [node.dims[d] for d in axes]
    if len(axes) == len(node.dims) or (axes and math.prod(dims) == node.shape.size):
        return None
    smaller = [build.broadcast(x.operands[0], dims, map(axes.index, x.attrs["dimensions"])) for x in node.operands]
    return build.broadcast(Node(node.op, tuple(smaller), node.attrs, node.shape.with_dims(dims)), node.dims, axes)


@rules.on(*(op for op in Op if op.row.commutative), first=MAY_SPLAT)
def put_constant_last(node: Node) -> Node | None:
    x, y = node.operands
    return node.with_operands((y, x)) if splat_value(x) is not None and splat_value(y) is None else None


def _is(node: Node, number: float | None) -> bool:
    """Whether every element is this very number, sign of zero and all."""
    if number is None or (value := splat_value(node)) is None:
        return False
    if node.dtype.is_float:
        return float(value) == number and math.copysign(1, float(value)) == math.copysign(1, number)
    return int(value) == number


@rules.on(Op.ADD, Op.MULTIPLY, Op.AND, Op.OR, Op.XOR, Op.MAXIMUM, Op.MINIMUM, last=MAY_SPLAT)
def drop_identity(node: Node) -> Node | None:
    x, y = node.operands
    return x if _is(y, _identity_of(node.op, node.dtype)) else None


@rules.on(Op.SUBTRACT, Op.SHIFT_LEFT, Op.SHIFT_RIGHT_LOGICAL, Op.SHIFT_RIGHT_ARITHMETIC, last=MAY_SPLAT)
def drop_zero(node: Node) -> Node | None:
    return node.operands[0] if _is(node.operands[1], 0) else None


@rules.on(Op.MULTIPLY, Op.AND, Op.OR, last=MAY_SPLAT)
def absorb(node: Node) -> Node | None:
    if node.dtype.is_float:
        return None
    absorbing = _identity_of(Op.AND, node.dtype) if node.op is Op.OR else 0
    return node.operands[1] if _is(node.operands[1], absorbing) else None


@rules.on(Op.DIVIDE, last=MAY_SPLAT)
def multiply_by_exact_reciprocal(node: Node) -> Node | None:
    x, y = node.operands
    if _is(y, 1):
        return x
    if node.dtype not in (DType.F32, DType.F64) or (value := splat_value(y)) is None:
        return None
    fraction, exponent = math.frexp(float(value))
    return x * (1 / float(value)) if abs(fraction) == 0.5 and abs(exponent) < 100 else None


@rules.on(Op.POWER, last=MAY_SPLAT)
def small_power(node: Node) -> Node | None:
    x, y = node.operands
    if _is(y, 1):
        return x
    return x * x if _is(y, 2) else None


@rules.on(Op.SELECT)
def simplify_select(node: Node) -> Node | None:
    which, x, y = node.operands
    if (value := splat_value(which)) is not None:
        return x if value else y
    if which.op is Op.NOT:
        return node.with_operands((which.operands[0], y, x))
    return x if x is y else None


@rules.on(Op.COMPARE, last=MAY_SPLAT)
def drop_test_of_truth(node: Node) -> Node | None:
    x, y = node.operands
    return x if x.dtype is DType.PRED and node.attrs["direction"] == "NE" and _is(y, 0) else None


@rules.on(Op.NEGATE, Op.NOT, first=[Op.NEGATE, Op.NOT])
def cancel_twice(node: Node) -> Node | None:
    (x,) = node.operands
    return x.operands[0] if x.op is node.op and node.dtype is not DType.F8E8M0FNU else None


@rules.on(Op.CONVERT, Op.BITCAST_CONVERT)
def drop_convert(node: Node) -> Node | None:
    (x,) = node.operands
    if x.op is node.op is Op.BITCAST_CONVERT:
        return build.reinterpret(x.operands[0], node.dtype)
    return x if x.dtype is node.dtype else None
