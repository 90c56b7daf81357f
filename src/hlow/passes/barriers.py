"""Optimisation barriers (opt-barrier): which to keep, and what need not pass through one.

`jax.checkpoint` rematerialises values behind a barrier that also takes the gradient so far. The barrier keeps CSE from
merging that work with its first instance, and the scheduler from starting it early, so neither's values stay in memory.
But what a barrier takes must be stored, so one that can save no memory is dropped.
"""

from __future__ import annotations

from hlow.ir import Computation, Node, Op, build
from hlow.ir.rewrite import Rules, rebuild

_LEAST_SAVED = 1 << 14  # bytes, in one of the values that follow a barrier

rules = Rules()


def barrier(arrays: list[Node]) -> Node:
    together = build.tuple_of(arrays)
    return Node(Op.OPT_BARRIER, (together,), {}, together.type)


def drop_idle_barriers(computation: Computation) -> Computation:
    """Keep a barrier only if large values follow it, and it repeats work or orders it after an earlier barrier.

    Before:
        b = (f32[9000]) opt-barrier(x)
        ROOT y = f32[9000] sine(b[0])
    After:
        ROOT y = f32[9000] sine(x)
    """
    users, largest = computation.users, _largest_ahead(computation)
    after_one: set[Node] = set()  # the kept barriers, and all that follows them

    def drop_if_idle(old: Node, node: Node) -> Node:
        if not after_one.isdisjoint(old.operands):
            after_one.add(old)
        if old.op is Op.OPT_BARRIER:
            arrays = [x for x in old.operands[0].operands if not _is_generated(x)]
            is_read_twice = any(y not in (old.operands[0], computation.root) for x in arrays for y in users[x])
            if largest[old] < _LEAST_SAVED or not (is_read_twice or old in after_one):
                return node.operands[0]
            after_one.add(old)
        return node

    return rebuild(computation, drop_if_idle)


def _largest_ahead(computation: Computation) -> dict[Node, int]:
    """For each node, the bytes of the largest array among it and those that are made from it."""
    largest: dict[Node, int] = {}
    for node in reversed(computation.nodes):
        own = [] if node.op is Op.TUPLE else [shape.nbytes for shape in node.type.leaves()]
        largest[node] = max([*own, *(largest[x] for x in computation.users[node])], default=0)
    return largest


def _is_generated(x: Node) -> bool:
    return (x.operands[0] if x.op is Op.BROADCAST else x).op in (Op.CONSTANT, Op.IOTA)


@rules.on(Op.OPT_BARRIER)
def pass_around(node: Node) -> Node | None:
    """Constants go round a barrier, and a broadcast is done after it, so that neither has to be written out."""
    arrays = node.operands[0].operands
    if not any(_is_generated(x) or x.op is Op.BROADCAST for x in arrays):
        return None
    sources = {x: x.operands[0] if x.op is Op.BROADCAST else x for x in arrays if not _is_generated(x)}
    passed = dict(zip(sources, build.elements(barrier(list(sources.values())))))
    results = {x: x.with_operands([y]) if x.op is Op.BROADCAST else y for x, y in passed.items()}
    return build.tuple_of(results.get(x, x) for x in arrays)
