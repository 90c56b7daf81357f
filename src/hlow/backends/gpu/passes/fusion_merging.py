"""Merging fusions: horizontal fusion and multi-output fusion. In XLA: HorizontalInputFusion and MultiOutputFusion.

Only a GPU wants these: a launch costs more than a small kernel, and there is no cache to lean on.

A fusion's level is the length of the longest chain of thunks behind it. Fusions of one level cannot depend on each
other, so merging them makes no cycle; nor does merging a fusion into the one that alone decides its level.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hlow.analysis.accesses import fresh_index, reads_only_at, trace
from hlow.analysis.arrays import HloValue, readers_of, results_of, steps_of, value_of
from hlow.analysis.heroes import long_reduction_of
from hlow.backends.gpu.emitters.select import strategy_for
from hlow.backends.gpu.emitters.slices import are_slices_of_one
from hlow.backends.gpu.emitters.stages import elements_of
from hlow.backends.gpu.targets import Gpu
from hlow.backends.gpu.tuning import FUSION_MAX_OPERANDS, MERGED_FUSIONS
from hlow.indexing import linearize
from hlow.indexing.maps import Choice
from hlow.indexing.rounding import power_below
from hlow.ir import Computation, Node, Op, build
from hlow.ir.fusions import FusionKind, fusion_of
from hlow.ir.rewrite import Rules, map_callees, rebuild, rewrite
from hlow.ir.subgraphs import VIEWS, replace_uses
from hlow.options import Options
from hlow.passes.fusion.assemble import nested, redirected

Cluster = tuple[FusionKind, Sequence[Node]]  # fusions to merge, each after those that it reads


def merge_fusions(computation: Computation, target: Gpu, options: Options) -> Computation:
    computation = rebuild(computation, lambda _, node: _unpacked(node, target, options))
    for find in (_Merger.transposed_outputs, _Merger.side_outputs, _Merger.slices, _Merger.horizontal):
        merger = _Merger(computation, target, options)
        computation = merger.merged(find(merger))
    return computation


def _unpacked(node: Node, target: Gpu, options: Options) -> Node:
    """A pipeline of a few long rows is better as kernels that each fill the device."""
    if node.op in (Op.LOOP, Op.SWITCH):
        return map_callees(node, lambda callee: merge_fusions(callee, target, options))
    if node.op is not Op.FUSION or node.attrs["kind"] is not FusionKind.ROW_PIPELINE:
        return node
    rows, longest = node.attrs["rows"], max(map(elements_of, steps_of(node.attrs["calls"])))
    return _inlined(node) if rows < target.multiprocessors and longest > rows * target.tuning.lone_row else node


def _inlined(node: Node) -> Node:
    return build.inline(node.attrs["calls"], node.operands) if node.op is Op.FUSION else node


class _Merger:
    def __init__(self, computation: Computation, target: Gpu, options: Options) -> None:
        self.computation, self.target, self.options = computation, target, options
        self.level: dict[Node, int] = {}
        self.readers = {x: [reader for reader, _ in reads] for x, reads in readers_of(computation).items()}
        last_effect = 0
        for node in computation.nodes:
            level = max([self.level[x] for x in node.operands], default=0)
            if node.has_effects:
                last_effect = level = max(level, last_effect) + 1
            elif node.op not in VIEWS and (node.operands or node.op is Op.FUSION):
                level += 1
            self.level[node] = level
        fusions = [x for x in computation.nodes if x.op is Op.FUSION]
        self.loops = [x for x in fusions if x.attrs["kind"] is FusionKind.LOOP]
        inputs = [x for x in fusions if x.attrs["kind"] is FusionKind.INPUT]
        self.reductions = {x: found for x in inputs if (found := long_reduction_of(x.attrs["calls"]))}

    def transposed_outputs(self) -> Iterator[Cluster]:
        """A reduction whose one result is only transposed."""
        loops = set(self.loops)
        for node in self.reductions:
            match self.readers[node]:
                case [reader] if reader in loops and len(reader.operands) == len(node.attrs["calls"].results) == 1:
                    moves = [x.op for x in reader.attrs["calls"].nodes if x.op is not Op.RESHAPE]
                    is_last = reader.attrs["calls"].results[0].op is Op.TRANSPOSE
                    has_one_result = len(list(reader.type.leaves())) == 1
                    if is_last and has_one_result and moves == [Op.PARAMETER, Op.TRANSPOSE, Op.TUPLE]:
                        yield FusionKind.TRANSPOSED_OUTPUT, [node, reader]

    def side_outputs(self) -> Iterator[Cluster]:
        """Multi-output fusion: a loop that makes, or also reads, an array that a reduction goes through."""
        loops = set(filter(_is_in_order, self.loops))
        for node, reduction in self.reductions.items():
            size = reduction.operands[0].shape.size
            sources = [value_of(x).node for x in node.operands if x.shape.size == size]
            siblings = [x for source in sources for x in self.readers[source][:MERGED_FUSIONS]]
            for loop in sources + siblings:
                if loop in loops and elements_of(loop) == size and self._may_join(loop, node, reduction):
                    loops.remove(loop)
                    yield FusionKind.SIDE_OUTPUTS, [loop, node]
                    break

    def _may_join(self, loop: Node, node: Node, reduction: Node) -> bool:
        fusion, inputs = node.attrs["calls"], reduction.operands[: len(reduction.operands) // 2]
        made = [p for p, x in zip(fusion.parameters, node.operands) if value_of(x).node is loop]
        behind = max((self.level[x] for x in node.operands if value_of(x).node is not loop), default=0)
        if behind >= self.level[loop] or not (made or self.level[node] == self.level[loop]):
            return False
        at = fresh_index(inputs[0].dims)
        loads = trace(fusion, [Choice(x, at) for x in inputs]).loads
        fits = len(loop.operands) + len(node.operands) <= FUSION_MAX_OPERANDS
        return fits and all(reads_only_at(loads, x, linearize(at, inputs[0].dims)) for x in made)

    def slices(self) -> Iterator[Cluster]:
        families: dict[Any, list[Node]] = defaultdict(list)
        for node in self.loops:
            if all(x.op is Op.SLICE for x in node.attrs["calls"].results):
                families[frozenset(node.operands), node.attrs["calls"].results[0].operands[0].type].append(node)
        for members in (batch for nodes in families.values() for batch in _batches(nodes, MERGED_FUSIONS)):
            if are_slices_of_one(_flattened(nested("merged", members, self._exported(members)).body)):
                yield FusionKind.SLICES, members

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
                yield FusionKind.HORIZONTAL, members

    def _exported(self, members: Sequence[Node]) -> list[HloValue]:
        """The results of the members that anything else reads."""
        return [value for x in members if not set(members).issuperset(self.readers[x]) for value in results_of(x)]

    def merged(self, clusters: Iterable[Cluster]) -> Computation:
        replacements: dict[Node, Node] = {}
        for kind, members in clusters:
            exported = self._exported(members)
            body, operands = nested("merged", members, exported)
            fusion = fusion_of(kind, body if kind is FusionKind.HORIZONTAL else _flattened(body), operands)
            replacements |= redirected(self.computation, exported, fusion)
        return replace_uses(self.computation, replacements)


def _batches(nodes: Sequence[Node], most: int) -> list[Sequence[Node]]:
    return [batch for start in range(0, len(nodes), most) if len(batch := nodes[start : start + most]) > 1]


def _is_in_order(loop: Node) -> bool:
    """Whether a loop has nothing to gain from an order of its own."""
    return all(x.op is not Op.TRANSPOSE for x in loop.attrs["calls"].nodes)


def _flattened(computation: Computation) -> Computation:
    """With the fusions inlined, and then CSE."""
    return rewrite(rebuild(computation, lambda _, node: _inlined(node)), Rules(), nested=False)
