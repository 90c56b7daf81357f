"""Recognising a vote: the `any` or `all` by which a vmapped loop's condition asks whether some member goes on."""

from __future__ import annotations

from collections.abc import Iterator

from hlow.analysis.reducers import sole_op
from hlow.ir import Computation, Node, Op


def terms_of(conjunction: Node) -> Iterator[Node]:
    pending, seen = [conjunction], {conjunction}
    while pending:
        if (node := pending.pop()).op is Op.AND:
            pending += [x for x in dict.fromkeys(node.operands) if x not in seen]
            seen.update(node.operands)
        else:
            yield node


def votes_in(condition: Node) -> Iterator[Node]:
    """The reductions that are terms of a conjunction, negated or not."""
    terms = (x.operands[0] if x.op is Op.NOT else x for x in terms_of(condition))
    return (x for x in terms if x.op is Op.REDUCE)


def going_on(condition: Computation, vote: Node) -> bool | None:
    """The value that a member votes to keep a loop going: true in `any(p)`, false in `not all(p)`. Else None."""
    users = condition.users[vote]
    is_negated = any(x.op is Op.NOT for x in users)
    is_fit = sole_op(vote.attrs["to_apply"]) in ((Op.AND, Op.MINIMUM) if is_negated else (Op.OR, Op.MAXIMUM))
    return not is_negated if is_fit and len(users) < 2 else None
