"""The decomposition of a bitcast: its layouts, spelled out as transposes."""

from __future__ import annotations

from hlow.errors import UnsupportedError
from hlow.ir import Node, Op, Shape, build, make
from hlow.ir.dtypes import PRED, U8
from hlow.ir.shapes import inverse_permutation


def bitcast(node: Node, operand: Node) -> Node:
    """A bitcast, on `operand` in place of its own: put the elements in memory order, then read them in the new one."""
    # A pred is a byte in memory, and any but 0 is true.
    old, new = (U8 if x is PRED and operand.dtype is not node.dtype else x for x in (operand.dtype, node.dtype))
    narrow, wide = sorted((old.bits, new.bits))
    if narrow < 8 and narrow != wide:  # such an element fills only part of its byte
        raise UnsupportedError(f"a bitcast between {operand.dtype} and {node.dtype} is not supported", node.span)
    stored = build.transpose(build.convert(operand, old), node.operands[0].shape.major_to_minor)
    elements = build.convert(_as_elements(stored, node.shape.with_dtype(new)), node.dtype)
    order = node.shape.major_to_minor
    return build.transpose(build.reshape(elements, [node.dims[d] for d in order]), inverse_permutation(order))


def _as_elements(x: Node, shape: Shape) -> Node:
    if shape.dtype.bits > x.dtype.bits:
        x = build.reshape(x, (shape.size, shape.dtype.bits // x.dtype.bits))
        return make(Op.BITCAST_CONVERT, x, shape=Shape(shape.dtype, (shape.size,)))
    if shape.dtype.bits < x.dtype.bits:
        dims = (*x.dims, x.dtype.bits // shape.dtype.bits)
        return make(Op.BITCAST_CONVERT, x, shape=Shape(shape.dtype, dims))
    return build.reinterpret(x, shape.dtype)
