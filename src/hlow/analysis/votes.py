"""Recognising a vote: the `any` or `all` by which a vmapped loop's condition asks whether some member goes on."""

from __future__ import annotations

from collections.abc import Iterator

from hlow.ir import Node, Op


def votes_in(condition: Node) -> Iterator[Node]:
    """The reductions that are terms of a conjunction, negated or not."""
    pending, seen = [condition], {condition}
    while pending:
        node = pending.pop()
        if node.op is Op.AND:
            pending += [x for x in dict.fromkeys(node.operands) if x not in seen]
            seen.update(node.operands)
        elif (inner := node.operands[0] if node.op is Op.NOT else node).op is Op.REDUCE:
            yield inner
