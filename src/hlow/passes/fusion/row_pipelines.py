"""Row pipelines: kernels that pass values along within a row run together, a few rows at a time.

Softmax is three kernels (maximum, sum, divide), and each row of one needs only the same row of the others. As a
pipeline they share one pass over memory, and what passes between them never grows beyond a tile. With a dot at each
end, that is attention in memory linear in the sequence length.

A pipeline is a FUSION that holds only FUSIONs, its stages. Every array that they make is `rows` equal stretches, and
stretch i depends only on stretch i of the others.
"""

from __future__ import annotations

import math
from dataclasses import field
from functools import cache

from hlow.analysis import dot_fusion
from hlow.analysis.accesses import Access, loop_index, results_at, trace
from hlow.analysis.arrays import readers_of, value_of
from hlow.analysis.heroes import hero_of, long_reduction_of
from hlow.indexing import Index, linearize, maps
from hlow.ir import Computation, Node, Op
from hlow.ir.fusions import FusionKind, fusion_of
from hlow.ir.records import NamedTuple, dataclass
from hlow.ir.subgraphs import replace_uses
from hlow.passes.fusion.assemble import nested, redirected
from hlow.passes.fusion.instruction_fusion import FusionPolicy

_LEAST_ROWS = 16  # or there is too little to share among threads
_LONGEST_REDUCTION = 1 << 17  # a longer one is better split among threads, and must go in blocks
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


def form_pipelines(computation: Computation, policy: FusionPolicy) -> Computation:
    former = _Former(computation, policy)
    for node in reversed(computation.nodes):
        if node.op is Op.FUSION and not former.join(node):
            former.pipeline_of[node] = _Pipeline(former.place[node], 0, [node])
    replacements: dict[Node, Node] = {}
    for pipeline in dict.fromkeys(former.pipeline_of.values()):
        if len(pipeline.stages) > 1:
            replacements |= former.replacements_for(pipeline)
    return replace_uses(computation, replacements)


class _Former:
    def __init__(self, computation: Computation, policy: FusionPolicy) -> None:
        self.computation, self.policy = computation, policy
        self.place = {node: i for i, node in enumerate(computation.nodes)}
        self.pipeline_of: dict[Node, _Pipeline] = {}
        self.readers = readers_of(computation)
        self.row_limits = cache(_row_limits)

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
        if shared < self.policy.least_shared_bytes:
            return False
        if sum(len(stage.operands) + 1 for stage in stages) > self.policy.most_operands:
            return False
        if not all(self.gains(stage, shared) for stage in (node, *(reader for reader, _ in readers))):
            return False
        rows = math.gcd(
            pipeline.rows,
            self.row_limits(node.attrs["calls"]).whatever_it_reads,
            *(shape.size for shape in node.type.leaves()),
            *(self.row_limits(reader.attrs["calls"]).by_parameter[i] for reader, i in readers),
        )
        least = 2 if made <= self.policy.small_bytes else _LEAST_ROWS
        if rows < least or (pipeline.passed_bytes + made) / rows > self.policy.row_bytes:
            return False
        pipeline.rows = rows
        pipeline.stages.append(node)
        pipeline.passed_bytes += made
        self.pipeline_of[node] = pipeline
        return True

    def gains(self, stage: Node, shared: int) -> bool:
        """A dot reads its whole right operand for each tile, so what the stages share must be well beyond that."""
        hero = hero_of(stage.attrs["calls"])
        if hero is None:
            return True
        return hero.op is Op.DOT and self.policy.pipelines_dots and shared >= 2 * hero.operands[1].shape.nbytes

    def replacements_for(self, pipeline: _Pipeline) -> dict[Node, Node]:
        stages = pipeline.stages[::-1]
        reads = [read for stage in stages for read in self.readers[stage]]
        exported = dict.fromkeys(value_of(reader.operands[i]) for reader, i in reads if reader not in stages)
        fusion = fusion_of(FusionKind.ROW_PIPELINE, *nested("pipeline", stages, exported), pipeline.rows)
        return redirected(self.computation, exported, fusion)


def _row_limits(fusion: Computation) -> _RowLimits:
    hero, dims = hero_of(fusion), fusion.results[0].dims
    most = dot_fusion.pipeline_rows(hero) if hero else math.prod(dims)
    if reduction := long_reduction_of(fusion):
        length, source = math.prod(maps.reduced_sizes(reduction)), reduction.operands[0]
        # Rows are made of the axes ahead of the first reduced one.
        leading = math.prod(source.dims[: min(reduction.attrs["dimensions"])])
        most = leading if length <= _LONGEST_REDUCTION else 1
    if most <= 1:
        return _RowLimits(1, [1] * len(fusion.parameters))
    at = loop_index(dims)
    loads, written = trace(fusion, results_at(fusion, at, dims)).loads, linearize(at, dims)
    candidates = sorted({math.gcd(most, math.prod(dims[:d])) for d in range(len(dims) + 1)}, reverse=True)

    @cache
    def row_of(offset: Index, size: int, rows: int) -> Index:
        return offset // (size // rows)

    def stays_in_row(load: Access, rows: int) -> bool:
        size = load.parameter.shape.size
        return size % rows == 0 and row_of(load.offset, size, rows) == row_of(written, math.prod(dims), rows)

    def limit(parameter: Node) -> int:
        own = [load for load in loads if load.parameter is parameter]
        return next(rows for rows in candidates if all(stays_in_row(load, rows) for load in own))

    return _RowLimits(most, [*map(limit, fusion.parameters)])
