"""Updates in place of large arrays, and an order of instructions in which they need no copy."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from itertools import pairwise

from hlow.analysis.heroes import is_hero, updated_operands
from hlow.ir import Computation, Node, Op, Shape

_LEAST_ELEMENTS = 1024  # a pass over fewer takes about as long as a few small kernels


def is_large(node: Node) -> bool:
    return isinstance(node.type, Shape) and node.type.size >= _LEAST_ELEMENTS


def has_large_arrays(call: Node) -> bool:
    return any(is_large(node) for callee in call.callees for each in callee.call_graph() for node in each.nodes)


def unreshaped(node: Node) -> Node:
    while node.op is Op.RESHAPE:
        node = node.operands[0]
    return node


def overwritten_by(node: Node) -> list[Node]:
    """The large arrays that an instruction would like to change in place."""
    arrays: Sequence[Node]
    if node.op is Op.LOOP:
        arrays = node.operands[: len(node.attrs["body"].results)]
    elif node.op is Op.SWITCH:
        sizes = {shape.size for shape in node.type.leaves()}
        arrays = [x for x in node.operands if x.shape.size in sizes]
    elif node.op in (Op.DYNAMIC_UPDATE_SLICE, Op.SCATTER) and is_hero(node):
        arrays = updated_operands(node)
    else:
        return []
    return [unreshaped(x) for x in arrays if is_large(x)]


def readers_first(computation: Computation) -> list[Node]:
    """The instructions in their order, except that an update waits, if it can, for the other readers of its array."""
    nodes, users = computation.nodes, computation.users
    victims = {node: set(arrays) for node in nodes if (arrays := overwritten_by(node))}
    if not victims:
        return nodes
    place = {node: i for i, node in enumerate(nodes)}
    updaters: dict[Node, list[Node]] = defaultdict(list)
    for node, overwritten in victims.items():
        for x in overwritten:
            updaters[x].append(node)
    reads = _reads_of(computation, updaters)
    readers = Counter(x for arrays in reads.values() for x in arrays)  # that have yet to run
    if max(readers.values()) == 1:
        return nodes
    next_effect = {earlier: [later] for earlier, later in pairwise(computation.effects)}
    awaited = {node: len(node.operands) for node in nodes}
    for node in computation.effects[1:]:
        awaited[node] += 1
    order: dict[Node, None] = {}

    def priority(node: Node) -> tuple[int, int]:
        if node not in victims:
            return 0, place[node]
        copied = [x for x in victims[node] if readers[x] > 1 and x.op is not Op.BROADCAST]
        return sum(x.shape.nbytes for x in copied), place[node]

    ready = [priority(node) for node in nodes if not awaited[node]]
    while ready:
        if (node := nodes[heapq.heappop(ready)[1]]) in order:
            continue
        order[node] = None
        changed = users[node] + next_effect.get(node, [])
        for user in changed:
            awaited[user] -= 1
        for x in reads.get(node, ()):
            readers[x] -= 1
            changed += updaters[x] if readers[x] == 1 else ()
        for each in dict.fromkeys(changed):
            if not awaited[each]:
                heapq.heappush(ready, priority(each))
    return list(order)


def _reads_of(computation: Computation, arrays: Container[Node]) -> dict[Node, set[Node]]:
    """Which of the arrays each instruction reads, through any reshapes."""
    reads: dict[Node, set[Node]] = defaultdict(set)
    for node in computation.nodes:
        if (array := unreshaped(node)) in arrays:
            for user in computation.users[node]:
                if user.op is not Op.RESHAPE:
                    reads[user].add(array)
    return reads
