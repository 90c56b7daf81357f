"""Move a transpose from after a sum across devices to the dot before it, which can write either layout for nothing.

Before:
    y = transpose(all-reduce(dot(a, b)))      // how a weight's gradient comes out of JAX
After:
    y = all-reduce(transpose(dot(a, b)))
"""

from __future__ import annotations

from hlow.ir import Computation, Node, Op, build, make
from hlow.ir.rewrite import rebuild


def hoist_transposes(computation: Computation) -> Computation:
    """Not for a branch: its collective may meet another branch's, which must have its elements in the same order."""

    def change(old: Node, node: Node) -> Node:
        if old.op is Op.TRANSPOSE and _is_sum_of_dots(computation, old.operands[0]):
            return _transposed(node.operands[0], node.attrs["dimensions"])
        if old.op is Op.LOOP:
            return node.with_attrs(body=hoist_transposes(node.attrs["body"]))
        return node

    return rebuild(computation, change)


def _is_sum_of_dots(computation: Computation, x: Node) -> bool:
    """And nothing else needs any part of it. A narrow type's sum is rounded afterwards."""
    chain = [x, x.operands[0]] if x.op is Op.CONVERT else [x]
    if chain[-1].op not in (Op.ALL_REDUCE, Op.REDUCE_SCATTER):
        return False
    summed = chain[-1].operands[0]
    return summed.op is Op.DOT and all(len(computation.users[each]) == 1 for each in (*chain, summed))


def _transposed(x: Node, order: tuple[int, ...]) -> Node:
    if x.op is Op.DOT:
        return build.transpose(x, order)
    attrs = dict(x.attrs)
    if x.op is Op.REDUCE_SCATTER:
        attrs["dimensions"] = tuple(map(order.index, attrs["dimensions"]))
    shape = x.shape.with_dims([x.dims[d] for d in order])
    return make(x.op, _transposed(x.operands[0], order), shape=shape, origin=x.origin, **attrs)
