"""Wishes: the sharding that the constraints on a value ask for, seen through tuples and into calls."""

from __future__ import annotations

from typing import Any

from hlow.ir import Computation, Node, Op, TupleShape
from hlow.ir.sharding import CONSTRAINT, WHOLE, are_independent

Wish = Any  # a `Sharding`, None, or for a tuple a list of wishes


def target_of(node: Node) -> str | None:
    return node.attrs["custom_call_target"] if node.op is Op.CUSTOM_CALL else None


def is_constraint(node: Node) -> bool:
    return target_of(node) == CONSTRAINT and node.attrs["sharding"] is not None


def _is_argument(node: Node) -> bool:
    while node.op is Op.GET_TUPLE_ELEMENT:
        node = node.operands[0]
    return node.op is Op.PARAMETER


class Wishes:
    def __init__(self) -> None:
        self._known: dict[Node, Wish] = {}

    def of(self, computation: Computation, node: Node) -> Wish:
        """An array has one only if all its users ask for the same."""
        if node not in self._known:
            self._known[node] = self._find(computation, node)
        return self._known[node]

    def is_passed_over(self, computation: Computation, constraint: Node) -> bool:
        """A constraint that would sum what the next one wants as partial sums."""
        users = computation.users[constraint]
        if len(users) != 1 or not is_constraint(users[0]) or constraint.has_effects:
            return False
        ours, theirs = constraint.attrs["sharding"], users[0].attrs["sharding"]
        is_summed = theirs.unreduced and not ours.unreduced and are_independent(theirs.unreduced, *ours.dims)
        return bool(is_summed) and constraint is not computation.root

    def _find(self, computation: Computation, node: Node) -> Wish:
        users = computation.users[node]
        if isinstance(node.type, TupleShape):
            wishes: list[Wish] = [None] * len(node.type.elements)
            for user in users:
                if user.op is Op.GET_TUPLE_ELEMENT:
                    wishes[user.attrs["index"]] = self.of(computation, user)
            return wishes
        asked = set()
        for user in dict.fromkeys(users):
            if is_constraint(user):
                if user.attrs["backend_config"] and not user.attrs["sharding"].is_split and not user.has_effects:
                    return None  # it leaves some axes open, and asks for nothing along the others
                last = computation.users[user][0] if self.is_passed_over(computation, user) else user
                sharding = last.attrs["sharding"]._replace(manual=WHOLE, device=None)
                is_undeclared = _is_argument(node) and not user.has_effects  # so no caller would give partial sums
                asked.add(sharding._replace(unreduced=WHOLE) if is_undeclared else sharding)
            elif user.op is Op.CALL:
                callee = user.attrs["to_apply"]
                asked |= {self.of(callee, inner) for x, inner in zip(user.operands, callee.parameters) if x is node}
            else:
                return None
        return asked.pop() if len(asked) == 1 and node is not computation.root else None
