"""The reduction emitter: row reductions, column reductions and split reductions.

The lanes go along a reduced axis (a row reduction, which ends in a horizontal reduction) or along a kept one (a column
reduction), whichever loads more cheaply. When the results are too few to share among threads, or a sum is long, the
reduced axis is cut into chunks, by shape alone, and a second phase combines the chunks' partial results.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from hlow.analysis.accesses import Accesses, fresh_index, fresh_reduction_index, loop_index, results_at, trace
from hlow.analysis.reducers import monoid_ops
from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.loops import axes
from hlow.backends.cpu.emitters.loops.accumulation import ReducedLoops, TripRange
from hlow.backends.cpu.emitters.loops.nest import Nest, with_whole_rows
from hlow.backends.cpu.emitters.loops.vectorisation import even_width, has_shuffles, vectorisations
from hlow.backends.cpu.emitters.strategy import Frame, Job, Phase, Strategy
from hlow.buffers.alignment import aligned
from hlow.codegen.arrays import Buffer, Stream, load_all, store_all
from hlow.codegen.indices import as_index, counting, lanes_of
from hlow.codegen.reductions import LONGEST_CHAIN, Reducer
from hlow.indexing import Index, MultiIndex, linearize, maps
from hlow.indexing.rounding import ceil_div, power_below, round_up
from hlow.ir import Dims, DType, Node, Shape
from hlow.ir.graph import post_order
from hlow.llvm.builder import Variables
from hlow.llvm.values import Value


class Reduction:
    def __init__(self, job: Job, node: Node) -> None:
        self.job, self.node, self.lanes = job, node, axes.register_lanes(job.fusion, job.target)
        self.dims, self.reduced = next(node.type.leaves()).dims, maps.reduced_sizes(node)
        # Any other reducer is only regrouped: its operands keep their order.
        self.commutes = monoid_ops(node.attrs["to_apply"]) is not None
        anywhere = fresh_index(self.dims)
        inner = axes.refine(self.reduced, lambda at, sizes: self.survey(anywhere, self.dims, at, sizes).indices())
        kept = axes.refine(
            self.dims, lambda at, sizes: self.survey(at, sizes, fresh_reduction_index(inner), inner).indices()
        )
        self.sizes = with_whole_rows(kept, job.rows)
        self.streams: set[Node] = set()
        self.cost, self.nest, self.reduced_loops, self.is_wide = self.vectorise(inner)

    def survey(self, at: MultiIndex, sizes: Dims, inner: MultiIndex, inner_sizes: Dims) -> Accesses:
        fusion, own = self.job.fusion, maps.reshaped(inner, inner_sizes, self.reduced)
        return trace(fusion, results_at(fusion, at, sizes), counters=lambda node: own if node is self.node else None)

    def vectorise(self, sizes: Dims) -> tuple[float, Nest, ReducedLoops, bool]:
        """The cost of a result, the loops over kept and over reduced axes, and whether the input has wide rows."""
        job, lanes, at, inner = self.job, self.lanes, loop_index(self.sizes), fresh_reduction_index(sizes)
        found, stores = self.survey(at, self.sizes, inner, sizes), [linearize(at, self.sizes)] * len(job.fusion.results)
        body = sum(x.op.row.cost for x in post_order(self.node.operands)) + 1
        inputs = len(self.node.operands) // 2
        accumulators = max(1, min(tuning.REDUCE_ACCUMULATORS // inputs, tuning.REDUCE_MOST_OPS // body))
        widest = lanes * power_below(accumulators)

        kept = [x for x in vectorisations(self.sizes, at, found, stores, lanes, job) if len(x.nest.widths) < 2]
        column_cost, nest = min(kept, key=lambda x: x.cost)
        along = [
            axes.vector_cost(found, [], var, lanes) + tuning.REDUCE_HORIZONTAL_COST for var in axes.variables(inner)
        ]
        if self.commutes and (cost := min(along)) < column_cost:
            axis = along.index(cost)
            row_loops = ReducedLoops(self.reduced, sizes, axis, min(widest, power_below(sizes[axis])), lanes)
            self.streams = _streams(found, linearize((*at, *inner), self.sizes + sizes))
            # A costly epilogue is worth doing on a vector of results.
            last, epilogue = len(self.sizes) - 1, found.size - body
            in_vectors = next((x.nest for x in kept if last in x.nest.widths), None)
            if in_vectors and epilogue > max(cost / 4, tuning.REDUCE_COSTLY_EPILOGUE):
                return cost, replace(in_vectors, widths={last: min(lanes, self.sizes[last])}), row_loops, False
            return cost, self.in_memory_order(found, at, math.prod(sizes)), row_loops, False
        for d in nest.widths:
            if has_shuffles(found, axes.variables(at)[d]):
                widest = lanes
            elif body <= 4:
                widest *= 2
            nest = replace(nest, widths={d: even_width(self.sizes[d], lanes, widest)})
        size, innermost = math.prod(self.sizes) * math.prod(sizes), axes.variables(inner)[-1]
        streamed = [x.parameter for x in found.loads if x.parameter.shape.size >= size and x.offset.stride(innermost)]
        row_bytes = (self.sizes[-1] * x.dtype.itemsize for x in streamed)
        is_wide = bool(nest.widths) and any(n >= tuning.REDUCE_WIDE_ROW_BYTES for n in row_bytes)
        return column_cost, nest, ReducedLoops(self.reduced, sizes), is_wide

    def in_memory_order(self, found: Accesses, at: MultiIndex, length: int) -> Nest:
        """Loops over the results that take short rows as they lie, since the processor cannot prefetch a few lines."""
        nest, size = Nest(self.sizes, rows=self.job.rows), length * math.prod(self.sizes)
        streamed = [x for x in found.loads if x.parameter.shape.size >= size]
        strides = {tuple(abs(x.offset.stride(var) or 0) for var in axes.variables(at)) for x in streamed}
        if nest.rows or len(strides) != 1 or not all(steps := strides.pop()):
            return nest
        is_short = 2 * self.lanes <= length < tuning.REDUCE_WIDE_ROW_BYTES // streamed[0].parameter.dtype.itemsize
        return nest.interchanged(sorted(range(len(steps)), key=lambda d: -steps[d])) if is_short else nest

    def strategy(self) -> Strategy:
        name = "column reduce" if self.reduced_loops.axis is None else "row reduce"
        whole, trips = self.nest.phase(self.emit_whole, self.cost), self.reduced_loops.trips
        cost, chain = whole.cost, math.prod(trips)
        long_enough = (d for d, n in enumerate(trips) if n >= 4 * tuning.REDUCE_ENOUGH_CHUNKS or not self.commutes)
        axis = next(long_enough, trips.index(max(trips)))
        long_chunks = min(math.prod(trips[axis:]) // tuning.REDUCE_LONG_CHUNK, tuning.REDUCE_MOST_CHUNKS)
        tasks = min(max(long_chunks, tuning.REDUCE_ENOUGH_CHUNKS), int(cost / tuning.TASK_COST))
        in_passes = self.is_wide and tasks >= 1  # a narrow column of wide rows would be scattered reads
        has_few_units = 4 * whole.units < tasks * whole.multiple
        self.nest = self.nest.among(self.job.threads)  # only now, since `whole` decides the order of the sum
        if self.job.rows or not (in_passes or has_few_units or chain > LONGEST_CHAIN):
            if whole.is_shared:
                self.narrow_for_idle_threads()
            return Strategy(name, [self.nest.phase(self.emit_whole, self.cost)])
        count = max(tasks, min(long_chunks, int(cost / tuning.LEAST_TASK_COST)), ceil_div(chain, LONGEST_CHAIN))
        length = round_up(ceil_div(trips[axis], count), tuning.REDUCE_STREAMS if in_passes else 1)
        chunks = _Chunks(self, axis, length, tuning.REDUCE_STREAMS if in_passes else length)
        first = Phase(chunks.emit_partials, chunks.count * chunks.strips, cost / (chunks.count * chunks.strips))
        return Strategy(name, [first, self.nest.phase(chunks.emit_combination, chunks.count / 8)], chunks.nbytes)

    def narrow_for_idle_threads(self) -> None:
        """Give each unit of a column reduction half as many results, if most threads would have none."""
        nest, last = self.nest, len(self.sizes) - 1
        width = nest.widths.get(last, 0)
        if not width or width % (4 * self.lanes) or self.sizes[last] % width or nest.rows or nest.cuts:
            return
        if 2 * math.prod(self.sizes) // width <= self.job.threads:
            self.sizes = (*self.sizes[:last], 2 * self.sizes[last] // width, width // 2)
            self.nest = Nest(self.sizes, {last + 1: width // 2}, keeps_step=nest.keeps_step).among(self.job.threads)

    def reducer(self, frame: Frame) -> Reducer:
        for x in self.streams:
            pointer, distance = frame.inputs[x.attrs["number"]].pointer, tuning.REDUCE_PREFETCH_DISTANCE
            frame.element.sources[x] = Stream(pointer, x.shape, distance=distance // x.dtype.itemsize)
        truths = DType.integer(8 * self.job.target.vector_bytes // self.lanes, signed=False)
        return Reducer(frame.element, self.node, keyed=self.job.target.is_x86, truths=truths)

    def partial(self, reducer: Reducer, at: MultiIndex, start: list[Value], part: TripRange | None) -> list[Value]:
        return self.reduced_loops.reduce(reducer, maps.reshaped(at, self.sizes, self.dims), start, part)

    def emit_whole(self, frame: Frame) -> None:
        self.emit_results(frame, lambda reducer, at: self.partial(reducer, at, reducer.start(), None))

    def emit_results(self, frame: Frame, total: Callable[[Reducer, MultiIndex], list[Value]]) -> None:
        def body(at: MultiIndex) -> None:
            reducer = self.reducer(frame)
            values = reducer.finish(total(reducer, at))
            frame.store_results(self.node, maps.reshaped(at, self.sizes, self.dims), *values)

        self.nest.emit(frame.k, frame.limits, body, may_repeat=self.may_repeat(frame))

    def may_repeat(self, frame: Frame) -> bool:
        """Not between cuts: a piece's last partial results would land on the next piece's first."""
        return not frame.reads_outputs and not self.nest.cuts


def _streams(found: Accesses, in_order: Index) -> set[Node]:
    """The large arrays of narrow elements that a row reduction reads from end to end.

    Widening those takes so many instructions that the processor cannot run ahead of the memory by itself.
    """
    return {
        x
        for x, offset in found.loads
        if x.dtype.itemsize < 4
        and x.shape.nbytes >= tuning.REDUCE_LEAST_STREAM_BYTES
        and in_order.variables.isdisjoint((offset - in_order).variables)
    }


class _Chunks:
    """Each chunk is `length` trips of a reduced axis, and goes over all the results once for each `pass_length`.

    Where the chunks are too few for the threads, a unit of work is one chunk on one strip of the results.
    """

    def __init__(self, reduction: Reduction, axis: int, length: int, pass_length: int) -> None:
        self.reduction, self.axis, self.length, self.pass_length = reduction, axis, length, pass_length
        self.trips = reduction.reduced_loops.trips[axis]
        self.count = ceil_div(self.trips, length)
        # A last vector that steps back over the one before keeps partial results of its own, beyond the end.
        widths = reduction.nest.widths
        self.dims = (self.count, *(round_up(n, widths.get(d, 1)) for d, n in enumerate(reduction.sizes)))
        self.stride = aligned(8 * math.prod(self.dims))
        self.nbytes = self.stride * (len(reduction.node.operands) // 2)
        results, job = reduction.nest.phase(reduction.emit_whole, reduction.cost), reduction.job
        wanted = min(tuning.UNITS_PER_THREAD * (job.threads - 1), int(results.cost / tuning.LEAST_TASK_COST))
        row_bytes = math.prod(reduction.sizes) * job.target.vector_bytes // reduction.lanes
        most = row_bytes // tuning.REDUCE_LEAST_STRIP_BYTES if reduction.reduced_loops.axis is None else results.units
        self.strip = round_up(
            ceil_div(results.units, max(1, min(ceil_div(wanted, self.count), most))), results.multiple
        )
        self.results, self.strips = results.units, ceil_div(results.units, self.strip)

    def partials(self, frame: Frame, reducer: Reducer) -> list[Buffer]:
        return [Buffer(frame.shared.at(i * self.stride), Shape(x, self.dims)) for i, x in enumerate(reducer.dtypes)]

    @staticmethod
    def slot(chunk: Index, at: MultiIndex) -> MultiIndex:
        return (chunk, *(index.unclamped() for index in at))

    def emit_partials(self, frame: Frame) -> None:
        k, reduction = frame.k, self.reduction
        reducer = reduction.reducer(frame)
        buffers = self.partials(frame, reducer)
        with k.loop(frame.begin, frame.end) as unit:
            chunk, limits = unit, None
            if self.strips > 1:
                chunk, left = unit // self.strips, unit % self.strips * self.strip
                limits = left, k.min(left + self.strip, self.results)
            top = chunk * self.length
            bottom = k.min(top + self.length, self.trips)
            with k.loop(top, bottom, self.pass_length) as first:
                part = TripRange(self.axis, first, k.min(first + self.pass_length, bottom))

                def body(at: MultiIndex) -> None:
                    start, slot = reducer.start(), self.slot(as_index(chunk, 0, self.count - 1), at)
                    if self.pass_length < self.length:
                        start = [k.select(first.eq(top), x, buffer[slot]) for x, buffer in zip(start, buffers)]
                    store_all(buffers, slot, reduction.partial(reducer, at, start, part))

                reduction.nest.emit(k, limits, body, may_repeat=reduction.may_repeat(frame))

    def emit_combination(self, frame: Frame) -> None:
        def total(reducer: Reducer, at: MultiIndex) -> list[Value]:
            totals = Variables(frame.k, reducer.start(), lanes_of(*at))
            with counting(frame.k, 0, self.count) as chunk:
                taken = load_all(self.partials(frame, reducer), *self.slot(chunk, at))
                totals.set(reducer.combine(totals.get(), taken))
            return totals.get()

        self.reduction.emit_results(frame, total)
