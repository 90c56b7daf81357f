"""Changing a graph: `rewrite` applies rules to a fixed point, with CSE, and `rebuild` visits each node once.

Neither needs a pass for dead code elimination (DCE), since a `Computation` holds only what its root and effects need.
In XLA: HloCSE and HloDCE.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from hlow.ir.graph import Computation, Node, effects_needed_by
from hlow.ir.ops import Op
from hlow.ir.shapes import Shape

Rule = Callable[[Node], Node | None]

CONTROL_FLOW = frozenset({Op.LOOP, Op.SWITCH, Op.SCAN, Op.MAP})  # expanders turn the last two into loops


_Guarded = tuple[Rule, Collection[Op], Collection[Op]]
_Pattern = tuple[Op, Op | None, Op | None]  # the ops of a node and of its first and last operands


class Rules:
    """Rules filed by the ops that they match. A rule returns a node of the same type, or None."""

    def __init__(self, *parts: Rules) -> None:
        self.by_op: dict[Op, tuple[_Guarded, ...]] = {}
        self._by_pattern: dict[_Pattern, list[Rule]] = {}
        for part in parts:
            for op, rules in part.by_op.items():
                self.by_op[op] = self.by_op.get(op, ()) + rules

    def on(self, *ops: Op, first: Collection[Op] = (), last: Collection[Op] = ()) -> Callable[[Rule], Rule]:
        """`first` and `last` name the ops that may make those operands. They spare most nodes most rules."""

        def register(rule: Rule) -> Rule:
            for op in ops:
                self.by_op[op] = (*self.by_op.get(op, ()), (rule, first, last))
            self._by_pattern.clear()
            return rule

        return register

    def first_replacement(self, node: Node) -> Node | None:
        operands = node.operands
        pattern = (node.op, operands[0].op, operands[-1].op) if operands else (node.op, None, None)
        if (rules := self._by_pattern.get(pattern)) is None:
            rules = self._by_pattern[pattern] = self._matching(*pattern)
        for rule in rules:
            new = rule(node)
            if new is not None and new is not node:
                assert new.type is node.type or new.type == node.type, f"{rule.__name__} turned {node} into {new}"
                return new
        return None

    def _matching(self, op: Op, x: Op | None, y: Op | None) -> list[Rule]:
        guarded = self.by_op.get(op, ())
        return [rule for rule, first, last in guarded if (not first or x in first) and (not last or y in last)]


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
        if node.op is Op.GET_TUPLE_ELEMENT and (source := self[node.operands[0]]).op is Op.TUPLE:
            index: int = node.attrs["index"]
            return source.operands[index]
        return node.with_operands_from(self)

    def finish(self, keep: Iterable[Node] | None = None) -> Computation:
        """The old computation itself if nothing has changed. `keep` is for a pass that adds or moves side effects."""
        old = self.old
        effects = [self[x] for x in old.effects] if keep is None else effects_needed_by(keep)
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


def rewrite(
    computation: Computation,
    rules: Rules,
    *,
    nested: bool = True,
    skips: Callable[[Computation], bool] = lambda _: False,
) -> Computation:
    """Apply `rules` to every node, operands first, and to the nodes that they make; also in callees if `nested`.

    A computation that it `skips` stays as it is, with its callees.
    """
    return _NestedRewriter(rules, nested, skips).computation(computation)


class _NestedRewriter:
    def __init__(self, rules: Rules, nested: bool, skips: Callable[[Computation], bool]) -> None:
        self.rules, self.nested, self.skips = rules, nested, skips
        # By id, since equal computations have different origins; holding the old one keeps its id from reuse.
        self.finished: dict[int, tuple[Computation, Computation]] = {}

    def computation(self, old: Computation) -> Computation:
        if id(old) not in self.finished:
            new = old if self.skips(old) else self.rewritten(old)
            self.finished[id(old)] = old, new
            self.finished[id(new)] = new, new
        return self.finished[id(old)][1]

    def rewritten(self, old: Computation) -> Computation:
        rewriter = Rewriter(self.rules, self.computation if self.nested else None)
        rewriter.settle(old.nodes)
        root, *effects = [rewriter.settled[node] for node in (old.root, *old.effects)]
        if root is old.root and effects == old.effects:
            return old
        return Computation(old.name, old.parameters, root, effects)


class Rewriter:
    """The rewrite of one computation's nodes. For a pass that `rewrite` does not suit, which steps in between them."""

    def __init__(self, rules: Rules, on_callee: Callable[[Computation], Computation] | None) -> None:
        self.rules, self.on_callee = rules, on_callee
        self.settled: dict[Node, Node] = {}  # each node's final form
        self._unique: dict[Any, Node] = {}

    def final(self, node: Node) -> Node:
        self.settle([node])
        return self.settled[node]

    def settle(self, nodes: Sequence[Node]) -> None:
        """It is quickest if they are in post-order."""
        settled, unique, first_replacement = self.settled, self._unique, self.rules.first_replacement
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
            try:
                node = old.with_operands_from(settled)
            except KeyError:  # a rule made its operands
                waiting = [x for x in old.operands if x not in settled]
                for operand in waiting:
                    operand.origin = operand.origin or old.origin
                stack += [old, *reversed(waiting)]
                continue
            if node.op.callee_attrs and self.on_callee:
                node = map_callees(node, self.on_callee)
            key = _cse_key(node)
            if (final := unique.get(key)) is not None:  # common subexpression elimination (CSE)
                settled[old] = final
            elif (new := first_replacement(node)) is None:
                settled[old] = settled[node] = unique[key] = node
            else:
                new.origin = new.origin or node.origin
                replaced[old] = key, new
                stack += [old, new]


def _cse_key(node: Node) -> Any:
    """Equal for nodes that make the same value. A type is slow to hash, so it is left out where the rest settles it."""
    op, operands = node.op, node.operands
    if op.may_have_effects:
        return node if node.has_effects else (op, operands, _Unhashed((node.type, *node.attrs.values())))
    if not operands or op.row.declared:
        shape = node.type
        return op, operands, node.attrs_key, (shape.dtype, shape.dims) if isinstance(shape, Shape) else shape
    return (op, operands, *node.attrs.values()) if node.attrs else (op, operands)


class _Unhashed(tuple[Any, ...]):
    """To hash a callee takes a pass over it. They need comparing only where two nodes have the same operands."""

    def __hash__(self) -> int:
        return 0
