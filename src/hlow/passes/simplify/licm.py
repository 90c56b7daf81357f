"""Loop-invariant code motion (LICM): which of a body's values to hoist. In XLA: WhileLoopInvariantCodeMotion.

`control_flow` does the hoisting.
"""

from __future__ import annotations

from collections.abc import Container

from hlow.ir import Computation, Node, Op, Shape

_FREE = (Op.PARAMETER, Op.CONSTANT, Op.IOTA, Op.BROADCAST, Op.RESHAPE)
_NEVER_MOVED = (Op.PARAMETER, Op.TUPLE, Op.LOOP, Op.SWITCH, Op.HOST_CALL)  # the last three may not return
_ALWAYS_AFFORDABLE = 4096  # elements


def hoistable(body: Computation, invariant: Container[Node]) -> list[Node]:
    """The outermost values that depend only on the `invariant` parameters.

    A value that is free to fuse stays inside, and so does one that is much larger than what it is made from: storing
    it would cost more than making it again.
    """
    made_from: dict[Node, int] = {}  # for each invariant value, how many stored elements it comes from
    for node in body.nodes:
        if node.operands and node.operands[0] not in made_from:  # as most are
            continue
        if node in invariant or node.op is Op.CONSTANT:
            made_from[node] = node.shape.size
        elif node.op not in _NEVER_MOVED and not node.op.row.effect and all(x in made_from for x in node.operands):
            if node.op.elementwise or node.op in _FREE:
                made_from[node] = max([made_from[x] for x in node.operands], default=0)
            else:
                made_from[node] = sum(shape.size for shape in node.type.leaves())
    if all(node.op in _FREE for node in made_from):
        return []

    wanted = {x for node in body.nodes if node not in made_from for x in node.operands if x in made_from}
    hoisted = []
    for node in reversed(made_from):
        if node in wanted:
            if node.op not in _FREE and _is_worth_storing(node, made_from[node]):
                hoisted.append(node)
            else:
                wanted.update(node.operands)
    return hoisted[::-1]


def _is_worth_storing(node: Node, source_size: int) -> bool:
    return isinstance(node.type, Shape) and node.type.size <= max(2 * source_size, _ALWAYS_AFFORDABLE)
