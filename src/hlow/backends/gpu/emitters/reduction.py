"""The row reduction emitter and the column reduction emitter. In XLA: RowReductionFusion and ColumnReductionFusion.

A thread group makes each element by a warp reduction, and its first member does the epilogue. In a row reduction the
reduced elements are neighbours in memory, and so are a group's members. In a column reduction the results are, so for
coalescing the threads start out across the columns, and then transpose through shared memory into their groups.
Too few results to fill the device are each split among blocks, which meet in a second kernel or in atomics.

A result as large as the reduction's input is a side output: it is stored on the way, as the input is read.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from hlow.analysis.accesses import fresh_index, trace
from hlow.backends.gpu.dialects.thread import ALIGNMENT
from hlow.backends.gpu.emitters.atomics import combine_atomically
from hlow.backends.gpu.emitters.coalescing import bytes_along, widest_lanes
from hlow.backends.gpu.emitters.partial_reductions import accumulate, parts_in_use
from hlow.backends.gpu.emitters.strategy import Frame, Job, Phase, Strategy, below, cost_of, grid_stride, row_length
from hlow.backends.gpu.emitters.thread_groups import ThreadGroup
from hlow.backends.gpu.tuning import (
    COLUMN_TILE_WIDTH,
    LIGHT_REDUCTION_COST,
    SPLIT_REDUCTION_MAX_SPLITS,
    SPLIT_REDUCTION_MIN_SHARE,
)
from hlow.codegen.arrays import load_all, store_all
from hlow.codegen.associative import AssociativeReducer, Values
from hlow.codegen.indices import holds, lane_indices
from hlow.indexing import Index, MultiIndex, delinearize, linearize, maps
from hlow.indexing.maps import Bound, Choice
from hlow.indexing.rounding import ceil_div, power_above, power_below
from hlow.ir import Node, Shape
from hlow.ir.records import dataclass
from hlow.llvm.builder import Variables

_LONGEST_CHAIN = 1024  # elements that one thread adds up; rounding errors grow with it


@dataclass(frozen=True)
class ReductionTiling:
    by_column: bool
    group_size: int  # threads to a result, in one block
    groups: int  # to a block
    lanes: int  # neighbours to a thread: results if by column, else reduced elements
    splits: int = 1  # blocks to a result

    @property
    def threads(self) -> int:
        return self.group_size * self.groups

    @property
    def result_lanes(self) -> int:
        return self.lanes if self.by_column else 1

    @property
    def reduced_lanes(self) -> int:
        return 1 if self.by_column else self.lanes


def strategy(job: Job, node: Node, *, is_transposed: bool = False) -> Strategy:
    """If `is_transposed`, the fusion's one result is a transpose of an array that is aligned with the reduction."""
    reduction = Reduction(job, node, is_transposed)
    reducer, tiling = reduction.reducer, reduction.choose_tiling()
    name = "column reduce" if tiling.by_column else "row reduce"
    tile = tiling.threads + tiling.group_size if tiling.by_column else 0
    shared = (tile + tiling.threads // job.target.warp_size + ALIGNMENT) * reduction.itemsize * tiling.result_lanes
    if tiling.splits == 1:
        return Strategy(name, [reduction.phase(tiling)], shared_bytes=shared)
    if reduction.suits_atomics:
        start = grid_stride(
            job, reduction.count, lambda frame, i: frame.outputs[0].store(i, *reducer.initial(frame.element))
        )
        return Strategy(f"{name} with atomics", [start, reduction.phase(tiling)])
    partials = [Shape(dtype, (reduction.count, tiling.splits)) for dtype in reducer.dtypes]
    return Strategy(f"{name} in two stages", [reduction.phase(tiling), reduction.second_stage(tiling)], partials)


class Reduction:
    def __init__(self, job: Job, node: Node, is_transposed: bool = False) -> None:
        self.job, self.node, self.is_transposed = job, node, is_transposed
        self.reducer = AssociativeReducer(node)
        self.dims = next(node.type.leaves()).dims
        self.count = math.prod(self.dims)
        self.sizes = maps.reduced_sizes(node)  # of the reduced axes
        self.length = math.prod(self.sizes)
        self.itemsize = sum(dtype.itemsize for dtype in self.reducer.dtypes)

    def input_index(self, offset: Index, reduced: Index) -> MultiIndex:
        """Where in the inputs one of a result's reduced elements lies."""
        choice = maps.reduced(self.node, delinearize(offset, self.dims), delinearize(reduced, self.sizes))
        assert choice is not None
        return choice.at

    @property
    def suits_atomics(self) -> bool:
        """Whether order cannot matter, there is no epilogue, and the result cannot be overwriting an input."""
        fusion = self.job.fusion
        is_apart = all(x.shape.size != self.count for x in fusion.parameters)
        return fusion.results == (self.node,) and bool(self.reducer.ops) and not self.node.dtype.is_float and is_apart

    # Choosing a tiling.

    def choose_tiling(self) -> ReductionTiling:
        result, reduced = fresh_index((self.count, self.length))
        at = self.input_index(result, reduced)
        loads = trace(self.job.fusion, [Choice(x, at) for x in self.reducer.inputs]).loads
        tiling = self._by_column() if bytes_along(loads, result) > bytes_along(loads, reduced) else self._by_row()
        split = replace(tiling, splits=self._splits(tiling))
        return replace(tiling, splits=ceil_div(self._parts(split), tiling.group_size))

    def _splits(self, tiling: ReductionTiling) -> int:
        """Enough to fill an idle device, and to keep each thread's chain of roundings short."""
        tuning, wave = self.job.tuning, self.job.target.wave
        share = self.length // tiling.reduced_lanes // tiling.group_size
        threads = ceil_div(self.count // tiling.result_lanes, tiling.groups) * tiling.threads
        pays = share >= tuning.split_share and 4 * threads <= 3 * wave
        filling = min(tuning.split_waves * wave // threads, share // SPLIT_REDUCTION_MIN_SHARE) if pays else 1
        return min(max(filling, ceil_div(share, _LONGEST_CHAIN), 1), SPLIT_REDUCTION_MAX_SPLITS)

    def _by_row(self) -> ReductionTiling:
        target, lanes = self.job.target, widest_lanes(self.job, row_length(self.sizes))
        runs = self.length // lanes
        # A warp reads whole lines of memory; more threads are for when there are few rows, or very long ones.
        wanted = max(target.warp_size, target.wave // self.count, runs // _LONGEST_CHAIN)
        most = runs if runs <= 2 * target.warp_size else runs // 2
        group_size = power_below(min(wanted, self.job.tuning.threads, most))
        return ReductionTiling(False, group_size, self._groups_per_block(group_size), lanes)

    def _groups_per_block(self, group_size: int) -> int:
        threads = max(min(self.job.tuning.threads, power_above(self.count * group_size)), self.job.target.warp_size)
        return threads // group_size

    def _by_column(self) -> ReductionTiling:
        target = self.job.target
        lanes = min(4, power_below(self.count // COLUMN_TILE_WIDTH), widest_lanes(self.job, row_length(self.dims)))
        width = min(COLUMN_TILE_WIDTH, power_above(self.count // lanes))
        is_light = cost_of(self.job.fusion.nodes) * lanes <= LIGHT_REDUCTION_COST and self.itemsize * lanes <= 16
        is_narrow = self.count // lanes * COLUMN_TILE_WIDTH < target.wave
        threads = target.tuning.column_threads if is_light and is_narrow else target.tuning.threads
        while threads > target.warp_size and 2 * threads * lanes * self.itemsize > target.shared_bytes:
            threads //= 2
        group_size = min(threads // width, power_below(self.length // 2))
        return ReductionTiling(True, group_size, max(width, target.warp_size // group_size), lanes)

    def _parts(self, tiling: ReductionTiling) -> int:
        """How many of the threads that share a result get any elements."""
        return parts_in_use(self.reducer, self.length // tiling.reduced_lanes, tiling.group_size * tiling.splits)

    # Emitting.

    def phase(self, tiling: ReductionTiling) -> Phase:
        runs, (lane,) = self.count // tiling.result_lanes, lane_indices(tiling.result_lanes)
        grid = (ceil_div(runs, tiling.groups), tiling.splits)

        def emit(frame: Frame) -> None:
            k, group = frame.k, ThreadGroup(frame.thread, tiling.group_size)
            number, rank = group.number, group.rank
            if tiling.by_column:
                number, rank = frame.thread.id % tiling.groups, frame.thread.id // tiling.groups
            with frame.tiles(math.prod(grid)) as tile:
                row, split = delinearize(tile, grid)
                totals = Variables(k, self.reducer.initial(frame.element), tiling.result_lanes)
                with below(k, row * tiling.groups + number, runs) as run:
                    offset, part = run * tiling.result_lanes + lane, split * tiling.group_size + rank
                    self.accumulate(frame, totals, offset, part, tiling.reduced_lanes)
                values = _transposed(frame, group, totals.get(), number, rank) if tiling.by_column else totals.get()
                values = self.warp_reduce(frame, group, values, self._parts(tiling) - split * tiling.group_size)
                with (
                    k.when(holds(k, [Bound(group.rank, 0, 0)])),
                    below(k, row * tiling.groups + group.number, runs) as run,
                ):
                    self._store(frame, run * tiling.result_lanes, tiling, split, values)

        return Phase(emit, tiling.threads, self.job.blocks_for(math.prod(grid), tiling.threads))

    def accumulate(self, frame: Frame, totals: Variables, offset: Index, part: Index, lanes: int) -> None:
        def read(reduced: Index) -> Values:
            at, source = self.input_index(offset, reduced), self.reducer.inputs[0].shape
            values = self.reducer.read(frame.element, at)
            frame.store_results(linearize(at, source.dims), source.size)
            return values

        accumulate(frame.element, self.reducer, totals, read, self.length, part, lanes)

    def warp_reduce(self, frame: Frame, group: ThreadGroup, values: Values, count: Index) -> Values:
        return group.reduce(values, lambda x, y: self.reducer.combine(frame.element, x, y), count)

    def finish(self, frame: Frame, offset: Index, totals: Values) -> None:
        """Bring in the initial value, just once, and do the epilogue."""
        reducer, e = self.reducer, frame.element
        frame.element.assume(self.node, *reducer.rounded(reducer.combine(e, reducer.initial(e), totals)))
        if self.is_transposed:
            (result,) = frame.fusion.results
            at = delinearize(offset, result.operands[0].dims)
            frame.outputs[0][[at[d] for d in result.attrs["dimensions"]]] = e(result.operands[0], at)
        else:
            frame.store_results(offset, self.count)

    def _store(self, frame: Frame, first: Index, tiling: ReductionTiling, split: Index, totals: Values) -> None:
        (lane,) = lane_indices(tiling.result_lanes)
        if tiling.splits == 1:
            self.finish(frame, first + lane, totals)
        elif self.suits_atomics:
            (op,), (total,) = self.reducer.ops, totals
            for i in range(tiling.result_lanes):
                combine_atomically(frame.thread, frame.outputs[0], first + i, op, total.lane(i))
        else:
            store_all(frame.scratch, (first + lane, split), totals)

    def second_stage(self, first: ReductionTiling) -> Phase:
        has_few_results = self.count < self.job.target.multiprocessors
        size = power_below(min(first.splits, self.job.tuning.threads if has_few_results else 32))
        groups = self._groups_per_block(size)
        tiles = ceil_div(self.count, groups)

        def emit(frame: Frame) -> None:
            k, e, group = frame.k, frame.element, ThreadGroup(frame.thread, size)
            with frame.tiles(tiles) as tile:
                totals, row = Variables(k, self.reducer.initial(e)), tile * groups + group.number
                with below(k, row, self.count) as i:
                    accumulate(e, self.reducer, totals, partial(load_all, frame.scratch, i), first.splits, group.rank)
                parts = Index.of(parts_in_use(self.reducer, first.splits, size))
                values = self.warp_reduce(frame, group, totals.get(), parts)
                with k.when(holds(k, [Bound(group.rank, 0, 0)])), below(k, row, self.count) as i:
                    self.finish(frame, i, values)

        return Phase(emit, size * groups, self.job.blocks_for(tiles, size * groups))


def _transposed(frame: Frame, group: ThreadGroup, values: Values, column: Index, rank: Index) -> Values:
    """Hand each thread's totals to its rank in its column's group. A column of padding avoids bank conflicts."""
    if group.size == 1:
        return values
    lanes, columns = values[0].lanes, frame.thread.threads // group.size
    padded = columns + 1 if columns > 1 else 1
    tiles = [frame.thread.shared(Shape(x.dtype, (lanes, group.size, padded))) for x in values]
    (lane,) = lane_indices(lanes)
    store_all(tiles, (lane, rank, column), values)
    frame.thread.barrier()
    values = load_all(tiles, lane, group.rank, group.number)
    frame.thread.barrier()
    return values
