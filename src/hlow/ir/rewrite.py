"""Changing a graph: `rewrite` applies rules to a fixed point, with CSE, and `rebuild` visits each node once.

Neither needs a pass for dead code elimination (DCE), since a `Computation` holds only what its root and effects need.
In XLA: HloCSE and HloDCE.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from hlow.ir.graph import Computation, Node, post_order
from hlow.ir.ops import Op

Rule = Callable[[Node], Node | None]

CONTROL_FLOW = frozenset({Op.LOOP, Op.SWITCH, Op.SCAN, Op.MAP})  # expanders turn the last two into loops


class Rules:
    """Rules filed by the op that they match. A rule returns a node of the same type, or None."""

    def __init__(self, *parts: Rules) -> None:
        self.by_op: dict[Op, tuple[Rule, ...]] = {}
        for part in parts:
            for op, rules in part.by_op.items():
                self.by_op[op] = self.by_op.get(op, ()) + rules

    def on(self, *ops: Op) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            for op in ops:
                self.by_op[op] = (*self.by_op.get(op, ()), rule)
            return rule

        return register


def map_callees(node: Node, transform: Callable[[Computation], Computation]) -> Node:
    """The node with each computation that it calls transformed. A host's request is not code, so it stays."""
    if node.op is Op.HOST_CALL:
        return node
    changed: dict[str, Any] = {}
    for name in node.op.callee_attrs:
        old = node.attrs[name]
        if isinstance(old, tuple):
            new = tuple(map(transform, old))
            if any(a is not b for a, b in zip(old, new)):
                changed[name] = new
        elif (callee := transform(old)) is not old:
            changed[name] = callee
    return node.with_attrs(**changed) if changed else node


class Rebuilder(dict[Node, Node]):
    """What each node of a computation has become. For a pass that `rebuild` does not suit, which fills it in itself."""

    def __init__(self, old: Computation) -> None:
        self.old = old

    def on_new_operands(self, node: Node) -> Node:
        """The node itself if none has changed. An element of a tuple instruction is taken straight from it."""
        operands = tuple([self[x] for x in node.operands])
        if node.op is Op.GET_TUPLE_ELEMENT and operands[0].op is Op.TUPLE:
            index: int = node.attrs["index"]
            return operands[0].operands[index]
        return node if operands == node.operands else node.with_operands(operands)

    def finish(self, keep: Iterable[Node] | None = None) -> Computation:
        """The old computation itself if nothing has changed. `keep` is for a pass that adds or moves side effects."""
        old = self.old
        effects = [self[x] for x in old.effects] if keep is None else [x for x in post_order(keep) if x.has_effects]
        if self[old.root] is old.root and effects == old.effects:
            return old
        return Computation(old.name, old.parameters, self[old.root], effects)


def rebuild(computation: Computation, change: Callable[[Node, Node], Node], into: Collection[Op] = ()) -> Computation:
    """Replace each node by `change(old, node)`, where `node` is `old` on its new operands; also in callees of `into`.

    Unlike a rule, `change` may ask about the users of `old`, and may return a graph that holds `node`.
    """
    new = Rebuilder(computation)
    for old in computation.nodes:
        node = new.on_new_operands(old)
        if old.op in into:
            node = map_callees(node, lambda callee: rebuild(callee, change, into))
        changed = new[old] = change(old, node)
        if changed is not node:
            changed.origin = changed.origin or old.origin
    return new.finish()


def rewrite(computation: Computation, rules: Rules, *, nested: bool = True) -> Computation:
    """Apply `rules` to every node, operands first, and to the nodes that they make; also in callees if `nested`."""
    return _Rewriter(rules, nested).computation(computation)


class _Rewriter:
    def __init__(self, rules: Rules, nested: bool) -> None:
        self.rules = rules.by_op
        self.nested = nested
        # By id, since equal computations have different origins; holding the old one keeps its id from reuse.
        self.finished: dict[int, tuple[Computation, Computation]] = {}

    def computation(self, old: Computation) -> Computation:
        if id(old) not in self.finished:
            settled = self.settle(old.nodes)
            new = old
            if any(settled[node] is not node for node in (old.root, *old.effects)):
                new = Computation(old.name, old.parameters, settled[old.root], [settled[x] for x in old.effects])
            self.finished[id(old)] = old, new
            self.finished[id(new)] = new, new
        return self.finished[id(old)][1]

    def settle(self, nodes: Sequence[Node]) -> dict[Node, Node]:
        """Map each node to its final form."""
        settled: dict[Node, Node] = {}
        unique: dict[Any, Node] = {}
        replaced: dict[Node, tuple[Any, Node]] = {}  # nodes that wait for their replacement to settle
        stack = list(reversed(nodes))
        while stack:
            old = stack.pop()
            if old in settled:
                continue
            if old in replaced:
                key, replacement = replaced.pop(old)
                settled[old] = unique[key] = settled[replacement]
                continue
            operands: tuple[Any, ...] = tuple(map(settled.get, old.operands))
            if None in operands:  # a rule made them
                waiting = [x for x in old.operands if x not in settled]
                for operand in waiting:
                    operand.origin = operand.origin or old.origin
                stack += [old, *reversed(waiting)]
                continue
            node = old if operands == old.operands else old.with_operands(operands)
            if node.op.callee_attrs and self.nested:
                node = map_callees(node, self.computation)
            key = _cse_key(node)
            if (final := unique.get(key)) is not None:  # common subexpression elimination (CSE)
                settled[old] = final
            elif (new := self.first_replacement(node)) is not None:
                replaced[old] = key, new
                stack += [old, new]
            else:
                settled[old] = settled[node] = unique[key] = node
        return settled

    def first_replacement(self, node: Node) -> Node | None:
        for rule in self.rules.get(node.op, ()):
            new = rule(node)
            if new is not None and new is not node:
                assert new.type == node.type, f"{rule.__name__} turned {node} into {new}"
                new.origin = new.origin or node.origin
                return new
        return None


def _cse_key(node: Node) -> Any:
    """Equal for nodes that make the same value. A type is slow to hash, so it is left out where the rest settles it."""
    if node.has_effects:
        return node
    is_open = node.op.row.declared or not node.operands
    return node.op, node.operands, node.attrs_key if node.attrs else (), node.type if is_open else None
