"""Merging fusions: horizontal fusion and multi-output fusion. In XLA: HorizontalInputFusion and MultiOutputFusion.

Only a GPU wants these: a launch costs more than a small kernel, and there is no cache to lean on.

A fusion's level is the length of the longest chain of thunks behind it. Fusions of one level cannot depend on each
other, so merging them makes no cycle; nor does merging a fusion into the one that alone decides its level.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hlow.analysis.accesses import fresh_index, reads_only_at, trace
from hlow.analysis.arrays import value_of
from hlow.analysis.heroes import hero_of, long_reduction_of
from hlow.backends.gpu.emitters.select import strategy_for
from hlow.backends.gpu.emitters.slices import are_slices_of_one
from hlow.backends.gpu.emitters.stages import elements_of, stages_of
from hlow.backends.gpu.emitters.strategy import MergedKind
from hlow.backends.gpu.targets import Gpu
from hlow.backends.gpu.tuning import MERGED_FUSIONS
from hlow.indexing import linearize
from hlow.indexing.maps import Choice
from hlow.indexing.rounding import power_below
from hlow.ir import Computation, Node, Op, build
from hlow.ir.rewrite import Rules, map_callees, rewrite
from hlow.options import Options

Cluster = tuple[MergedKind, Sequence[Node]]  # fusions to merge, each after those that it reads

_VIEWS = (Op.RESHAPE, Op.GET_TUPLE_ELEMENT)


def merge_fusions(computation: Computation, target: Gpu, options: Options) -> Computation:
    computation = _rebuilt(computation, lambda node: _unpacked(node, target, options))
    for find in (_Merger.transposed_outputs, _Merger.side_outputs, _Merger.slices, _Merger.horizontal):
        merger = _Merger(computation, target, options)
        computation = merger.merged(list(find(merger)))
    return computation


def _unpacked(node: Node, target: Gpu, options: Options) -> Node:
    """A pipeline of a few long rows is better as kernels that each fill the device."""
    if node.op in (Op.LOOP, Op.SWITCH):
        return map_callees(node, lambda callee: merge_fusions(callee, target, options))
    rows = node.attrs["rows"] if node.op is Op.FUSION else 0
    has_few_rows = 0 < rows < target.multiprocessors
    if has_few_rows and max(map(elements_of, stages_of(node.attrs["calls"]))) > rows * target.tuning.lone_row:
        return build.inline(node.attrs["calls"], node.operands)
    return node


def _rebuilt(computation: Computation, change: Callable[[Node], Node]) -> Computation:
    new: dict[Node, Node] = {}
    for node in computation.nodes:
        new[node] = change(_on(node, [new[x] for x in node.operands]))
    return Computation(
        computation.name, computation.parameters, new[computation.root], map(new.__getitem__, computation.effects)
    )


def _on(node: Node, operands: list[Node]) -> Node:
    if node.op is Op.GET_TUPLE_ELEMENT:
        return build.element(operands[0], node.attrs["index"])
    return node if tuple(operands) == node.operands else node.with_operands(operands)


class _Merger:
    def __init__(self, computation: Computation, target: Gpu, options: Options) -> None:
        self.computation, self.target, self.options = computation, target, options
        self.level: dict[Node, int] = {}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        last_effect = 0
        for node in computation.nodes:
            level = max([self.level[x] for x in node.operands], default=0)
            if node.has_effects:
                last_effect = level = max(level, last_effect) + 1
            elif node.op not in _VIEWS and (node.operands or node.op is Op.FUSION):
                level += 1
            self.level[node] = level
            for x in node.operands if node.op not in _VIEWS else ():
                self.readers[value_of(x).node].append(node)
        self.plain = [
            x for x in computation.nodes if x.op is Op.FUSION and not x.attrs["rows"] and not hero_of(x.attrs["calls"])
        ]
        self.reductions = {x: found for x in self.plain if (found := long_reduction_of(x.attrs["calls"]))}

    def transposed_outputs(self) -> Iterator[Cluster]:
        """A reduction whose one result is only transposed."""
        loops = set(self.plain) - self.reductions.keys()
        for node in self.reductions:
            match self.readers[node]:
                case [reader] if reader in loops and len(reader.operands) == len(node.attrs["calls"].results) == 1:
                    moves = [x.op for x in reader.attrs["calls"].nodes if x.op is not Op.RESHAPE]
                    is_last = reader.attrs["calls"].results[0].op is Op.TRANSPOSE
                    has_one_result = len(list(reader.type.leaves())) == 1
                    if is_last and has_one_result and moves == [Op.PARAMETER, Op.TRANSPOSE, Op.TUPLE]:
                        yield MergedKind.TRANSPOSED_OUTPUT, [node, reader]

    def side_outputs(self) -> Iterator[Cluster]:
        """A loop that makes, or also reads, an array that a reduction goes through."""
        loops = {x for x in self.plain if x not in self.reductions and _is_in_order(x)}
        for node, reduction in self.reductions.items():
            size = reduction.operands[0].shape.size
            sources = [value_of(x).node for x in node.operands if x.shape.size == size]
            siblings = [x for source in sources for x in self.readers[source][:MERGED_FUSIONS]]
            for loop in sources + siblings:
                if loop in loops and elements_of(loop) == size and self._may_join(loop, node, reduction):
                    loops.remove(loop)
                    yield MergedKind.SIDE_OUTPUTS, [loop, node]
                    break

    def _may_join(self, loop: Node, node: Node, reduction: Node) -> bool:
        fusion, inputs = node.attrs["calls"], reduction.operands[: len(reduction.operands) // 2]
        made = [p for p, x in zip(fusion.parameters, node.operands) if value_of(x).node is loop]
        behind = max((self.level[x] for x in node.operands if value_of(x).node is not loop), default=0)
        if behind >= self.level[loop] or not (made or self.level[node] == self.level[loop]):
            return False
        at = fresh_index(inputs[0].dims)
        loads = trace(fusion, [Choice(x, at) for x in inputs]).loads
        fits = len(loop.operands) + len(node.operands) <= self.target.most_operands
        return fits and all(reads_only_at(loads, x, linearize(at, inputs[0].dims)) for x in made)

    def slices(self) -> Iterator[Cluster]:
        families: dict[Any, list[Node]] = defaultdict(list)
        for node in self.plain:
            if node not in self.reductions and all(x.op is Op.SLICE for x in node.attrs["calls"].results):
                families[frozenset(node.operands), node.attrs["calls"].results[0].operands[0].type].append(node)
        for members in (batch for nodes in families.values() for batch in _batches(nodes, MERGED_FUSIONS)):
            if are_slices_of_one(_flattened(self._extract(members)[0])):
                yield MergedKind.SLICES, members

    def horizontal(self) -> Iterator[Cluster]:
        """Horizontal fusion: unrelated reductions, each too small to fill the device."""
        families: dict[Any, list[Node]] = defaultdict(list)
        for node in self.reductions:
            strategy = strategy_for(node, self.target, self.options)
            phase, *later = strategy.phases
            is_small = phase.threads * phase.blocks < self.target.wave and len(node.operands) <= MERGED_FUSIONS
            if is_small and not later:
                most = min(self.target.shared_bytes // strategy.shared_bytes, MERGED_FUSIONS)
                families[self.level[node], phase.threads, power_below(most)].append(node)
        for (*_, most), nodes in families.items():
            for members in _batches(nodes, most):
                yield MergedKind.HORIZONTAL, members

    def _extract(self, members: Sequence[Node]) -> tuple[Computation, list[Node], list[tuple[Node, int]]]:
        """Fusions within one computation; its operands; and which member's result each of its own results is."""
        inside: dict[Node, Node] = {}
        parameters: dict[Node, Node] = {}

        def inner(node: Node) -> Node:
            if node not in inside:
                if node in members or value_of(node).node in members:
                    inside[node] = node.with_operands(map(inner, node.operands))
                else:
                    inside[node] = parameters[node] = build.parameter(len(parameters), node.type)
            return inside[node]

        exported = [
            (x, i) for x in members if not set(members) >= set(self.readers[x]) for i, _ in enumerate(x.type.leaves())
        ]
        root = build.tuple_of(build.element(inner(x), i) for x, i in exported)
        return Computation("merged", list(parameters.values()), root), list(parameters), exported

    def merged(self, clusters: Sequence[Cluster]) -> Computation:
        if not clusters:
            return self.computation
        new: dict[Node, Node] = {}
        first = {members[0]: (kind, members) for kind, members in clusters}
        absorbed = {x for _, members in clusters for x in members}
        results: dict[tuple[Node, int], Node] = {}
        for node in sorted(self.computation.nodes, key=lambda x: (self.level[x], x.op in _VIEWS)):
            if node in first:
                kind, members = first[node]
                inner, operands, exported = self._extract(members)
                body = inner if kind is MergedKind.HORIZONTAL else _flattened(inner)
                attrs = {"kind": kind.value, "calls": body, "rows": 1}
                fusion = Node(Op.FUSION, tuple(new[x] for x in operands), attrs, inner.result_shape, node.origin)
                results.update(zip(exported, build.elements(fusion)))
            elif node.op is Op.GET_TUPLE_ELEMENT and node.operands[0] in absorbed:
                if found := results.get((node.operands[0], node.attrs["index"])):
                    new[node] = found
            elif node not in absorbed and all(x in new for x in node.operands):
                new[node] = _on(node, [new[x] for x in node.operands])
        old = self.computation
        return Computation(old.name, old.parameters, new[old.root], [new[x] for x in old.effects])


def _batches(nodes: Sequence[Node], most: int) -> list[Sequence[Node]]:
    return [batch for start in range(0, len(nodes), most) if len(batch := nodes[start : start + most]) > 1]


def _is_in_order(loop: Node) -> bool:
    """Whether a loop has nothing to gain from an order of its own."""
    return all(x.op is not Op.TRANSPOSE for x in loop.attrs["calls"].nodes)


def _flattened(computation: Computation) -> Computation:
    """With the fusions inlined, and what they have in common merged."""

    def inlined(node: Node) -> Node:
        return build.inline(node.attrs["calls"], node.operands) if node.op is Op.FUSION else node

    return rewrite(_rebuilt(computation, inlined), Rules(), nested=False)
