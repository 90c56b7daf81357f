"""Row pipelines: kernels that pass values along within a row run together, a few rows at a time.

Softmax is three kernels (maximum, sum, divide), and each row of one needs only the same row of the others. As a
pipeline they share one pass over memory, and what passes between them never grows beyond a tile. With a dot at each
end, that is attention in memory linear in the sequence length.

A pipeline is a FUSION with `rows=R` that holds only FUSIONs. Every array that they make is R equal stretches, and
stretch i depends only on stretch i of the others.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from hlow.analysis import dot_fusion
from hlow.analysis.accesses import Access, fresh_index, results_at, trace
from hlow.analysis.heroes import hero_of, long_reduction_of
from hlow.indexing import linearize, maps
from hlow.ir import Computation, Node, Op, build
from hlow.llvm.target import Target
from hlow.passes.fusion.assemble import fusion_of

_LEAST_ROWS = 16  # or there is too little to share among threads
_LEAST_CPU_BYTES = 1 << 17  # a smaller value stays in cache as it is
_SMALL_GPU_BYTES = 1024  # saving a launch then matters more than having rows to share
_LONGEST_SUM = 1 << 17  # a longer one is better split among threads, and must go in blocks
_MOST_STAGES = 12


@dataclass(eq=False)
class _Pipeline:
    place: int
    rows: int
    stages: list[Node] = field(default_factory=list)  # last to first
    passed_bytes: int = 0


class _RowLimits(NamedTuple):
    """The most rows that a fusion can have as a stage."""

    whatever_it_reads: int
    by_parameter: list[int]  # if it is to read this one only within a row


def form_pipelines(computation: Computation, target: Target) -> Computation:
    return _Former(computation, target).run()


def _source(node: Node) -> Node:
    """The instruction that makes what a view looks at."""
    while node.op in (Op.RESHAPE, Op.GET_TUPLE_ELEMENT):
        node = node.operands[0]
    return node


class _Former:
    def __init__(self, computation: Computation, target: Target) -> None:
        self.computation, self.target = computation, target
        self.place = {node: i for i, node in enumerate(computation.nodes)}
        self.pipeline_of: dict[Node, _Pipeline] = {}
        self.readers: dict[Node, list[tuple[Node, int]]] = {node: [] for node in computation.nodes}
        for node in computation.nodes:
            if _source(node) is node or node is computation.root:
                for i, x in enumerate(node.operands):
                    self.readers[_source(x)].append((node, i))
        self.row_limits = cache(_row_limits)

    def run(self) -> Computation:
        for node in reversed(self.computation.nodes):
            if node.op is Op.FUSION and not self.join(node):
                self.pipeline_of[node] = _Pipeline(self.place[node], 0, [node])
        if all(len(pipeline.stages) == 1 for pipeline in self.pipeline_of.values()):
            return self.computation
        return self.rebuild()

    def runs_at(self, node: Node) -> int:
        return self.pipeline_of[node].place if node in self.pipeline_of else self.place[node]

    def join(self, node: Node) -> bool:
        """Make a fusion a stage of the pipeline that reads it first, if that is possible and worth it."""
        first = min((reader for reader, _ in self.readers[node]), key=self.runs_at, default=None)
        if first is None or (pipeline := self.pipeline_of.get(first)) is None or len(pipeline.stages) >= _MOST_STAGES:
            return False
        readers = [(reader, i) for reader, i in self.readers[node] if self.pipeline_of.get(reader) is pipeline]
        made = sum(shape.nbytes for shape in node.type.leaves())
        stages = [node, *pipeline.stages]
        read_by_both = [x for x in node.operands if any(x in stage.operands for stage in pipeline.stages)]
        shared = max([made, *(x.shape.nbytes for x in read_by_both)])
        if shared < _LEAST_CPU_BYTES and not self.target.is_gpu:
            return False
        if sum(len(stage.operands) + 1 for stage in stages) > self.target.most_operands:
            return False
        if not all(self.gains(stage, shared) for stage in (node, *(reader for reader, _ in readers))):
            return False
        rows = math.gcd(
            pipeline.rows,
            self.row_limits(node.attrs["calls"]).whatever_it_reads,
            *(shape.size for shape in node.type.leaves()),
            *(self.row_limits(reader.attrs["calls"]).by_parameter[i] for reader, i in readers),
        )
        least = 2 if self.target.is_gpu and made <= _SMALL_GPU_BYTES else _LEAST_ROWS
        if rows < least or (pipeline.passed_bytes + made) / rows > self.target.row_bytes:
            return False
        pipeline.rows, pipeline.stages = rows, [*pipeline.stages, node]
        pipeline.passed_bytes += made
        self.pipeline_of[node] = pipeline
        return True

    def gains(self, stage: Node, shared: int) -> bool:
        """A dot reads its whole right operand for each tile, so what the stages share must be well beyond that."""
        hero = hero_of(stage.attrs["calls"])
        if hero is None:
            return True
        return hero.op is Op.DOT and not self.target.is_gpu and shared >= 2 * hero.operands[1].shape.nbytes

    def rebuild(self) -> Computation:
        new: dict[Node, Node] = {}

        def rebuilt(node: Node) -> Node:
            if node not in new:
                operands = [rebuilt(x) for x in node.operands]
                if node.op is Op.GET_TUPLE_ELEMENT:
                    new[node] = build.element(operands[0], node.attrs["index"])
                else:
                    new[node] = node.with_operands(operands)
            return new[node]

        new.update({x: x for x in self.computation.parameters})
        for node in self.computation.nodes:
            pipeline = self.pipeline_of.get(node)
            if pipeline and len(pipeline.stages) > 1:
                if node is pipeline.stages[0]:
                    inner, operands, exported = self.extract(pipeline)
                    results = build.elements(fusion_of(inner, [rebuilt(x) for x in operands], pipeline.rows))
                    new.update(zip(exported, results))
            elif _source(node) is node:
                rebuilt(node)
        effects = [new[x] for x in self.computation.effects]
        return Computation(self.computation.name, self.computation.parameters, rebuilt(self.computation.root), effects)

    def extract(self, pipeline: _Pipeline) -> tuple[Computation, list[Node], list[Node]]:
        """A pipeline as a computation, the values that it takes, and those that others take from it."""
        inside: dict[Node, Node] = {}
        parameters: dict[Node, Node] = {}

        def inner(node: Node) -> Node:
            if node not in inside:
                if self.pipeline_of.get(_source(node)) is pipeline:
                    inside[node] = node.with_operands(map(inner, node.operands))
                else:
                    inside[node] = parameters[node] = build.parameter(len(parameters), node.type)
            return inside[node]

        exported: dict[Node, None] = {}
        for stage in reversed(pipeline.stages):
            inner(stage)
            for reader, i in self.readers[stage]:
                if self.pipeline_of.get(reader) is not pipeline:
                    view = reader.operands[i]
                    while view.op is Op.RESHAPE:
                        view = view.operands[0]
                    exported[view] = None
        root = build.tuple_of(map(inner, exported))
        return Computation("pipeline", list(parameters.values()), root), list(parameters), list(exported)


def _row_limits(fusion: Computation) -> _RowLimits:
    hero, reduction, dims = hero_of(fusion), long_reduction_of(fusion), fusion.results[0].dims
    most = math.prod(dims) if hero is None else dot_fusion.pipeline_rows(hero) if hero.op is Op.DOT else 1
    if reduction:
        steps, source = math.prod(maps.reduced_sizes(reduction)), reduction.operands[0]
        # Rows are made of the axes ahead of the first reduced one.
        leading = math.prod(source.dims[: min(reduction.attrs["dimensions"])])
        most = leading if steps <= _LONGEST_SUM else 1
    if most <= 1:
        return _RowLimits(1, [1] * len(fusion.parameters))
    at = fresh_index(dims)
    loads, written = trace(fusion, results_at(fusion, at, dims)).loads, linearize(at, dims)
    candidates = sorted({math.gcd(most, math.prod(dims[:d])) for d in range(len(dims) + 1)}, reverse=True)

    def stays_in_row(load: Access, rows: int) -> bool:
        size = load.parameter.shape.size
        return size % rows == 0 and load.offset // (size // rows) == written // (math.prod(dims) // rows)

    def limit(parameter: Node) -> int:
        own = [load for load in loads if load.parameter is parameter]
        return next(rows for rows in candidates if all(stays_in_row(load, rows) for load in own))

    return _RowLimits(most, [*map(limit, fusion.parameters)])
