"""Where an ensemble's members lie in an array, and in the operands and the result of one instruction."""

from __future__ import annotations

import math

from hlow.analysis.factors import factors_of
from hlow.analysis.reducers import sole_op
from hlow.analysis.splats import splat_value
from hlow.ir import Dims, Node, Op, library_calls
from hlow.ir.records import NamedTuple

RESULT = -1  # in place of an operand's number


class Axis(NamedTuple):
    """Along this dimension an element's member is `index // minor % members`. A reshape may have merged others in."""

    dim: int
    minor: int = 1


class Tie(NamedTuple):
    """Each member's part of the result depends only on its part of each operand. None is an operand that all share."""

    operands: tuple[Axis | None, ...]
    result: Axis


def tie_of(node: Node, slot: int, axis: Axis, members: int) -> Tie | None:
    """Given the members' axis in one operand or in the `RESULT`, that in the others. None if the op mixes them."""
    if node.op.elementwise or node.op is Op.GET_TUPLE_ELEMENT:
        return Tie((axis,) * len(node.operands), axis)
    if node.op is Op.RESHAPE:
        dims = node.dims, node.operands[0].dims
        if (other := _reshaped(axis, members, *(dims if slot == RESULT else dims[::-1]))) is None:
            return None
        return Tie((other,), axis) if slot == RESULT else Tie((axis,), other)
    if node.op is Op.LIBRARY_CALL and node.attrs["name"] in library_calls.SIGNATURES and axis.dim == 0:
        return Tie((axis,) * len(node.operands), axis)
    for factor in factors_of(node):
        if (result := factor.results[0]) is not None and (*factor.operands, result)[slot] == axis.dim:
            operands = (None if d is None else Axis(d, axis.minor) for d in factor.operands)
            return Tie(tuple(operands), Axis(result, axis.minor))
    return None


def summed_axes(node: Node, slot: int, axis: Axis) -> tuple[Axis | None, ...] | None:
    """The members' axis in each operand, if the op adds them up. A narrow float's parts would each be rounded."""
    is_sum = node.op is Op.REDUCE and sole_op(node.attrs["to_apply"]) is Op.ADD and splat_value(node.operands[1]) == 0
    if not (is_sum or node.op is Op.DOT) or node.dtype.bits < 32:
        return None
    for factor in factors_of(node):
        if factor.is_reduced and factor.operands[slot] == axis.dim:
            return tuple(None if d is None else Axis(d, axis.minor) for d in factor.operands)
    return None


def _reshaped(axis: Axis, members: int, dims: Dims, new_dims: Dims) -> Axis | None:
    stride = axis.minor * math.prod(dims[axis.dim + 1 :])
    for d, size in enumerate(new_dims):
        minor, rest = divmod(stride, math.prod(new_dims[d + 1 :]))
        if not rest and size % (minor * members) == 0:
            return Axis(d, minor)
    return None
