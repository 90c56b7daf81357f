"""FMA contraction, decided once and before fusion, so that a value that is computed twice is the same twice."""

from __future__ import annotations

from collections import Counter

from hlow.indexing.maps import REDUCTIONS
from hlow.ir import Computation, DType, Node, Op, make
from hlow.ir.rewrite import CONTROL_FLOW, map_callees, rebuild

_SUMS = frozenset({Op.ADD, Op.SUBTRACT})


def contract_to_fma(computation: Computation) -> Computation:
    """Make one FMA of an add and a multiply, in f32 and f64, where the multiply has no other use.

    Before:
        p = f32[8] multiply(x, y)
        s = f32[8] add(p, z)
    After:
        s = f32[8] fma(x, y, z)
    """
    multiplies = {x for x in computation.nodes if x.op is Op.MULTIPLY and x.dtype in (DType.F32, DType.F64)}
    if not multiplies and not any(x.op in CONTROL_FLOW for x in computation.callers):
        return computation
    uses = Counter([x for node in computation.nodes for x in node.operands if x in multiplies])
    shared = {x for x, count in uses.items() if count > 1}
    contractible = multiplies - shared

    def contract(old: Node, node: Node) -> Node:
        if old.op in _SUMS and not contractible.isdisjoint(old.operands):
            return _contracted(node, is_multiply_first=old.operands[0] in contractible)
        if old.op in REDUCTIONS and not shared.isdisjoint(old.operands):  # its emitter contracts any multiply it reads
            pairs = zip(old.operands, node.operands)
            return node.with_operands(make(Op.ARITHMETIC_FENCE, new) if x in shared else new for x, new in pairs)
        return map_callees(node, contract_to_fma) if old.op in CONTROL_FLOW else node

    return rebuild(computation, contract)


def _contracted(total: Node, *, is_multiply_first: bool) -> Node:
    (left, right), subtracts = total.operands, total.op is Op.SUBTRACT
    if is_multiply_first:
        operands = (*left.operands, -right if subtracts else right)
    else:
        x, y = right.operands
        operands = (-x if subtracts else x, y, left)
    return Node(Op.FMA, operands, {}, total.type, total.origin)
