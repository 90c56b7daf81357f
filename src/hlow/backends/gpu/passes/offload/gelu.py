"""Pattern matching for the tanh form of GELU, in whatever order its factors and terms are written."""

from __future__ import annotations

import math
from itertools import permutations
from typing import Any

from hlow.analysis.splats import splat_value
from hlow.decompositions.custom_calls.epilogues import GELU_CUBIC
from hlow.ir import Computation, Node, Op

_X = "x"
_INNER = (Op.MULTIPLY, math.sqrt(2 / math.pi), (Op.ADD, _X, (Op.MULTIPLY, GELU_CUBIC, _X, _X, _X)))
_GELU = (Op.MULTIPLY, _X, 0.5, (Op.ADD, 1.0, (Op.TANH, _INNER)))


def gelu_of(x: Node, within: Computation) -> list[Node]:
    """The instructions that make GELU of `x`, the result last; or none, unless nothing else uses `x` or a part."""
    products = [user for user in within.users[x] if user.op is Op.MULTIPLY]
    for end in [*products, *[user for product in products for user in within.users[product]]]:
        if parts := _matched(_GELU, end, x):
            inside = set(parts)
            if all(inside.issuperset(within.users[each]) for each in (x, *parts[:-1])):
                return parts
    return []


def _matched(pattern: Any, node: Node, x: Node) -> list[Node] | None:
    """The instructions that a pattern covers, `node` last, or None if it does not match."""
    if pattern is _X:
        return [] if node is x else None
    if isinstance(pattern, float):
        return [] if splat_value(node) == node.dtype.numpy.type(pattern) else None
    op, *wanted = pattern
    if node.op is not op or node is x:
        return None
    operands, interior = _flattened(node, x, len(wanted))
    for order in permutations(operands) if len(operands) == len(wanted) else ():
        found = [_matched(each, operand, x) for each, operand in zip(wanted, order)]
        if None not in found:
            return [part for parts in found for part in parts or ()] + interior[::-1]
    return None


def _flattened(node: Node, x: Node, most: int) -> tuple[list[Node], list[Node]]:
    """The operands of a tree of one op, and the tree's own instructions, root first. It stops at `most` operands."""
    operands, interior = list(node.operands), [node]
    while len(operands) < most and (inner := next((y for y in operands if y.op is node.op and y is not x), None)):
        operands.remove(inner)
        operands += inner.operands
        interior.append(inner)
    return operands, interior
