"""The all-reduce combiner, and asynchronous collectives. In XLA: AllReduceCombiner and AsyncCollectiveCreator.

Both passes look only at the program, so that every device comes to the same order.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import accumulate

from hlow.ir import Computation, Node, Op, Partitioning, build, make
from hlow.ir.rewrite import Rebuilder
from hlow.passes.sharding import primitives
from hlow.passes.sharding.replica_groups import device_groups

_SMALL = 1 << 16  # bytes: a collective of less takes about as long as one of nothing
_LONG_OPS = (Op.DOT, Op.RAGGED_DOT, Op.CONVOLUTION, Op.FFT, Op.SORT, Op.LIBRARY_CALL, Op.LOOP, Op.SWITCH)
_LONG_COST = 1 << 20


class _Postponing(Rebuilder):
    """Rebuilds a computation in order, but for some nodes, and those that need them, which wait until `catch_up`."""

    def __init__(self, old: Computation) -> None:
        super().__init__(old)
        self.update({x: x for x in old.parameters})
        self.order: list[Node] = []
        self.waiting: list[Node] = []

    def is_ready(self, node: Node) -> bool:
        return all(x in self for x in node.operands)

    def keep(self, node: Node) -> None:
        if self.is_ready(node):
            self.place(node, self.on_new_operands(node))
        else:
            self.waiting.append(node)

    def place(self, old: Node, new: Node) -> None:
        self[old] = new
        self.order.append(new)

    def catch_up(self) -> None:
        waiting, self.waiting = self.waiting, []
        for node in waiting:
            self.keep(node)


def combine_all_reduces(old: Computation, partitioning: Partitioning) -> Computation:
    """Make one all-reduce of the small ones that are alike and do not need one another.

    Before:
        a = f32[2] all-reduce(x), to_apply=add
        b = f32[3] all-reduce(y), to_apply=add
    After:
        c = f32[5] all-reduce(concatenate(x, y)), to_apply=add
        a, b = c[0:2], c[2:5]
    """
    graph = _Postponing(old)
    batches: dict[Hashable, list[Node]] = {}

    def send_batches() -> None:
        for batch in batches.values():
            results = iter(_all_reduced_together(batch[0], [graph[x] for node in batch for x in node.operands]))
            for node in batch:
                graph.place(node, build.tuple_unless_one([next(results) for _ in node.operands]))
        batches.clear()
        graph.catch_up()

    for node in old.nodes[len(old.parameters) :]:
        if (node.op is Op.ALL_REDUCE or node.has_effects) and not graph.is_ready(node):
            send_batches()
        if node.op is Op.ALL_REDUCE and any(map(_is_small, node.operands)):
            batches.setdefault((device_groups(node, partitioning), node.attrs["to_apply"]), []).append(node)
        else:
            graph.keep(node)
    send_batches()
    return graph.finish(graph.order)


def _is_small(x: Node) -> bool:
    return x.shape.nbytes < _SMALL


def _all_reduced_together(like: Node, arrays: Sequence[Node]) -> list[Node]:
    def all_reduced(x: Node) -> Node:
        return make(Op.ALL_REDUCE, x, origin=like.origin, **like.attrs)

    small = list(dict.fromkeys(filter(_is_small, arrays)))
    whole = all_reduced(build.concatenate([build.reshape(x, [x.shape.size]) for x in small], 0))
    ends = dict(zip(small, accumulate(x.shape.size for x in small)))
    return [
        build.reshape(build.slice_along(whole, 0, ends[x] - x.shape.size, ends[x]), x.dims)
        if x in ends
        else all_reduced(x)
        for x in arrays
    ]


def overlap_collectives(old: Computation) -> Computation:
    """Split each large collective that other work can overlap into a start, and a done that comes late.

    Before:
        y = host-call(x)      // a collective
        z = dot(a, b)
    After:
        host-call(x)          // its start
        z = dot(a, b)
        y = host-call()       // its done
    """
    if not (chosen := _worth_overlapping(old)):
        return old
    graph = _Postponing(old)
    started: list[Node] = []

    def finish_started() -> None:
        while started:
            node = started.pop()
            graph.place(node, primitives.call(primitives.DONE, [], list(node.type.leaves()), node))
        graph.catch_up()

    for node in old.nodes[len(old.parameters) :]:
        if node.has_effects and not graph.is_ready(node):
            finish_started()
        if node in chosen:
            operands = [graph[x] for x in node.operands]
            graph.order.append(primitives.call(primitives.START, operands, [], node, chosen[node].text))
            started.append(node)
        else:
            graph.keep(node)
    finish_started()
    return graph.finish(graph.order)


def _worth_overlapping(computation: Computation) -> dict[Node, primitives.Collective]:
    """The large collectives that some long instruction neither needs nor is needed by. Sets of them are bit masks."""
    found = {node: each for node in computation.nodes if (each := primitives.collective_in(node))}
    large = {node: each for node, each in found.items() if not _is_small(node.operands[0])}
    bits = {node: 1 << i for i, node in enumerate(large)}
    needs, feeds = (dict.fromkeys(computation.nodes, 0) | bits for _ in range(2))
    for node in computation.nodes:
        for x in node.operands:
            needs[node] |= needs[x]
    overlappable = 0
    for node in reversed(computation.nodes):
        for x in node.operands:
            feeds[x] |= feeds[node]
        if _is_long(node):
            overlappable |= ~(needs[node] | feeds[node])
    return {node: each for node, each in large.items() if overlappable & bits[node]}


def _is_long(node: Node) -> bool:
    if node.op is Op.HOST_CALL:
        return primitives.target_of(node) not in (primitives.COLLECTIVE, primitives.NUMBER)
    return node.op in _LONG_OPS or node.op.row.cost * sum(x.size for x in node.type.leaves()) >= _LONG_COST
