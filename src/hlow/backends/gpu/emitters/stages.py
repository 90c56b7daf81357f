"""Kernels that hold several fusions: a row pipeline's stages in turn, or a horizontal fusion's side by side."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hlow.analysis.arrays import HloValue, results_of, steps_of, value_of
from hlow.analysis.heroes import long_reduction_of
from hlow.backends.gpu.emitters.coalescing import widest_lanes
from hlow.backends.gpu.emitters.partial_reductions import parts_in_use
from hlow.backends.gpu.emitters.reduction import Reduction
from hlow.backends.gpu.emitters.strategy import Frame, Job, Phase, Strategy, below, row_length, striding
from hlow.backends.gpu.emitters.thread_groups import ThreadGroup
from hlow.backends.gpu.tuning import PIPELINE_ROW_BYTES
from hlow.codegen.arrays import Buffer
from hlow.codegen.elemental import Elemental
from hlow.codegen.indices import counting, holds, lane_indices
from hlow.indexing import Index
from hlow.indexing.maps import Bound
from hlow.indexing.rounding import ceil_div, power_above, power_below
from hlow.ir import Computation, Node, Shape, build
from hlow.ir.records import dataclass
from hlow.llvm.builder import Variables
from hlow.llvm.values import Value


def _outer_arrays(frame: Frame) -> dict[HloValue, Buffer]:
    inputs = {HloValue(x): source for x, source in frame.element.sources.items() if isinstance(source, Buffer)}
    return inputs | dict(zip(map(value_of, frame.fusion.results), frame.outputs))


def _inner_frame(frame: Frame, stage: Node, arrays: Mapping[HloValue, Buffer]) -> Frame:
    """A stage's own frame, less any results that nothing reads."""
    whole: Computation = stage.attrs["calls"]
    wanted = {x: result for x, result in zip(results_of(stage), whole.results) if x in arrays}
    fusion = Computation(whole.name, whole.parameters, build.tuple_of(wanted.values()))
    sources = {x: replace(arrays[value_of(y)], shape=x.shape) for x, y in zip(fusion.parameters, stage.operands)}
    outputs = [replace(arrays[x], shape=x.shape) for x in wanted]
    return replace(frame, fusion=fusion, element=Elemental(frame.k, sources), outputs=outputs)


def horizontal_strategy(job: Job, members: Sequence[Strategy]) -> Strategy:
    """Fusions of one phase each, with blocks of one size. `blockIdx.y` picks among them."""
    phases = [member.phases[0] for member in members]

    def emit(frame: Frame) -> None:
        k, arrays = frame.k, _outer_arrays(frame)
        for i, (stage, phase) in enumerate(zip(steps_of(job.fusion), phases)):
            with k.when(holds(k, [Bound(frame.block_y, i, i)])), below(k, frame.block, phase.blocks) as block:
                phase.emit(replace(_inner_frame(frame, stage, arrays), block=block))

    blocks = max(x.blocks for x in phases)
    return Strategy("horizontal fusion", [Phase(emit, phases[0].threads, blocks, blocks_y=len(phases))])


@dataclass(frozen=True, kw_only=True)
class _Intermediate(Buffer):
    """An array that passes between stages. Only each group's own row of it exists, in shared memory."""

    rows: Buffer
    group: Index
    copy: Buffer | None  # the whole array, if it is also a result

    def _within(self, offset: Index) -> Index:
        length = self.rows.shape.dims[1]
        return self.group * length + offset % length

    def load(self, offset: Index) -> Value:
        return self.rows.load(self._within(offset))

    def store(self, offset: Index, value: Value) -> None:
        self.rows.store(self._within(offset), value)
        if self.copy:
            self.copy.store(offset, value)


def pipeline_strategy(job: Job, rows: int) -> Strategy:
    """A thread group takes a row through every stage, so softmax and layer norm are one kernel."""
    target, stages = job.target, steps_of(job.fusion)
    read = {value_of(x) for stage in stages for x in stage.operands}
    passed = [x for stage in stages for x in results_of(stage) if x in read]
    runs = max(elements_of(stage) // _lanes(replace(job, fusion=stage.attrs["calls"])) for stage in stages) // rows
    wanted = max(target.warp_size, target.wave // rows, runs // job.tuning.pipeline_runs)
    size = power_below(min(job.tuning.threads, runs, wanted))
    room = power_below(PIPELINE_ROW_BYTES * rows // max(1, sum(x.shape.nbytes for x in passed)))
    size = max(size, target.warp_size // room)
    threads = max(target.warp_size, min(job.tuning.threads, size * min(room, power_above(rows))))
    tiles = ceil_div(rows, threads // size)

    def emit(frame: Frame) -> None:
        arrays, group = _outer_arrays(frame), ThreadGroup(frame.thread, size)
        for x in passed:
            shared = frame.thread.shared(Shape(x.shape.dtype, (threads // size, x.shape.size // rows)))
            arrays[x] = _Intermediate(shared.pointer, x.shape, rows=shared, group=group.number, copy=arrays.get(x))
        with frame.tiles(tiles) as tile:
            for stage in stages:
                inner = _inner_frame(frame, stage, arrays)
                emit_stage = _emit_reduction if long_reduction_of(inner.fusion) else _emit_loop
                row = tile * (threads // size) + group.number
                emit_stage(replace(job, fusion=inner.fusion), inner, group, row, rows)
                group.barrier()

    return Strategy("row pipeline", [Phase(emit, threads, job.blocks_for(tiles, threads))])


def elements_of(stage: Node) -> int:
    """How many elements a stage goes through."""
    reduction = long_reduction_of(stage.attrs["calls"])
    return (reduction.operands[0] if reduction else stage.attrs["calls"].results[0]).shape.size


def _lanes(stage: Job) -> int:
    return widest_lanes(stage, row_length(stage.fusion.results[0].dims))


def _emit_loop(job: Job, frame: Frame, group: ThreadGroup, row: Index, rows: int) -> None:
    size = job.fusion.results[0].shape.size
    length = size // rows
    lanes = math.gcd(_lanes(job), length, power_below(length // group.size))
    (lane,) = lane_indices(lanes)
    with below(frame.k, row, rows) as row, striding(frame.k, group.rank, length // lanes, group.size) as run:
        frame.store_results(row * length + run * lanes + lane, size)


def _emit_reduction(job: Job, frame: Frame, group: ThreadGroup, row: Index, rows: int) -> None:
    """If a row has several results, its group is cut into smaller ones."""
    k, node = frame.k, long_reduction_of(job.fusion)
    assert node is not None
    reduction = Reduction(job, node)
    tiling, count = reduction.choose_tiling(), reduction.count // rows
    least = 1 if tiling.by_column else min(group.size, tiling.group_size, job.target.warp_size)
    inner = ThreadGroup(frame.thread, max(power_below(group.size // count), least))
    subgroups, lanes = group.size // inner.size, tiling.reduced_lanes
    with counting(k, 0, ceil_div(count, subgroups)) as sweep:
        number = sweep * subgroups + group.rank // inner.size
        totals = Variables(k, reduction.reducer.initial(frame.element))
        with below(k, row, rows) as i, below(k, number, count) as j:
            reduction.accumulate(frame, totals, i * count + j, inner.rank, lanes)
        parts = parts_in_use(reduction.reducer, reduction.length // lanes, inner.size)
        values = reduction.warp_reduce(frame, inner, totals.get(), Index.of(parts))
        with below(k, inner.rank, 1), below(k, row, rows) as i, below(k, number, count) as j:
            reduction.finish(frame, i * count + j, values)
