"""Replacing instructions once. `ir.rewrite` would apply a rule again to a replacement that holds what it replaces."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from hlow.ir import Computation, Node, Op
from hlow.ir.rewrite import map_callees

Renewed = Callable[[Node], Node]  # from an instruction to what has taken its place
Replacements = Mapping[Node, Callable[[Renewed], Node]]

_CONTROL_FLOW = (Op.LOOP, Op.SWITCH, Op.SCAN, Op.MAP)  # the last two become loops


def replaced(old: Computation, choose: Callable[[Computation], Replacements]) -> Computation:
    """`choose` says how to build the replacements of a computation's instructions, or those of a loop or a branch."""
    chosen, new = choose(old), dict[Node, Node]()
    for node in old.nodes:
        if node in chosen:
            new[node] = chosen[node](new.__getitem__)
            new[node].origin = new[node].origin or node.origin
        else:
            operands = tuple([new[x] for x in node.operands])
            new[node] = node if operands == node.operands else node.with_operands(operands)
            if node.op in _CONTROL_FLOW:
                new[node] = map_callees(new[node], lambda callee: replaced(callee, choose))
    if all(new[x] is x for x in (old.root, *old.effects)):
        return old
    return Computation(old.name, old.parameters, new[old.root], [new[x] for x in old.effects])


def each_replaced(old: Computation, is_wanted: Callable[[Node], bool], rule: Callable[[Node], Node]) -> Computation:
    """Apply a rule to each instruction that is wanted, once it has its new operands."""

    def builder(node: Node) -> Callable[[Renewed], Node]:
        return lambda renewed: rule(node.with_operands(tuple(map(renewed, node.operands))))

    return replaced(old, lambda computation: {x: builder(x) for x in computation.nodes if is_wanted(x)})
